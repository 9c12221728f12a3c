"""Mesh, batch, microbatch and precision choices. Pure: no TensorFlow, no jax."""

from meshrun.layout.forms import Forms
from meshrun.layout.mesh import MeshLayout
from meshrun.layout.plan import Plan, PlanRequest
from meshrun.layout.precision import Precision
from meshrun.layout.row_cost import RowCost, RowUse
from meshrun.layout.specs import Target
from meshrun.layout.tensors import Dims, Footprint, TensorSpec
