"""Has Mesh-TF's Adafactor update matrices through `kernels/adafactor.py`."""

from typing import Any

from meshrun.graph.rewrites.kernel_call import KernelCall, like
from meshrun.libraries.compat import mtf, tf, tf1


def is_mesh_tfs_own(optimizer: Any) -> bool:
    """Returns whether this is Mesh-TF's Adafactor, with no rule that depends on names."""
    is_adafactor = type(optimizer).apply_grad is mtf.optimize.AdafactorOptimizer.apply_grad
    is_plain = type(optimizer).__module__ == mtf.optimize.__name__
    return is_adafactor and is_plain and not optimizer._exclude_from_parameter_scale


def covers(optimizer: Any, variable: Any) -> bool:
    """Returns whether the variable is a factored matrix, and the optimizer has no momentum."""
    if not is_mesh_tfs_own(optimizer) or optimizer._beta1 or variable.shape.ndims != 2:
        return False
    return bool(optimizer._factored_dims(variable.shape))


def apply(optimizer: Any, gradient: Any, variable: Any) -> None:
    """Adds the update to the graph, with the slots that Mesh-TF would make."""
    mesh, (rows, columns) = variable.mesh, variable.shape.dims
    longer, shorter = optimizer._factored_dims(variable.shape)
    as_slot = {"initializer": tf1.zeros_initializer(), "trainable": False}
    slots = {
        dim: mtf.get_variable(mesh, variable.name + suffix, [dim], **as_slot)
        for dim, suffix in ((shorter, "_slot_vr"), (longer, "_slot_vc"))
    }

    def scalar(value: Any) -> Any:
        return mtf.import_tf_tensor(mesh, tf.cast(value, tf.float32), [])

    operands = {
        "weights": variable.value,
        "gradient": gradient,
        "by_row": slots[rows],
        "by_column": slots[columns],
        "decay": scalar(optimizer._decay_rate),
        "rate": scalar(optimizer._learning_rate),
    }
    options = {
        "epsilon": optimizer._epsilon1,
        "least_scale": optimizer._epsilon2 if optimizer._multiply_by_parameter_scale else None,
        "clipping_threshold": optimizer._clipping_threshold,
    }
    shapes = {"change": gradient, "by_row": slots[rows], "by_column": slots[columns]}
    results = {name: like(tensor) for name, tensor in shapes.items()}
    change, by_row, by_column = KernelCall("adafactor_update", operands, results, options).outputs
    mtf.assign(slots[rows], by_row)
    mtf.assign(slots[columns], by_column)
    mtf.assign_sub(variable, change)
