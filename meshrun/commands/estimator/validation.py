"""The default engine's validation, with its programs run in TensorFlow sessions."""

import dataclasses
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from meshrun.checkpoints import Weights
from meshrun.data.tokenizers import Vocabularies
from meshrun.errors import not_finite
from meshrun.graph import inference
from meshrun.graph.computation import Computation, shape_of
from meshrun.graph.model import Model
from meshrun.inference.decoding import search_rules
from meshrun.inference.runner import Runner
from meshrun.inference.text_model import TextModel
from meshrun.job import Job, ProgramKind, ProgramRequest
from meshrun.libraries.compat import mtf, tf1
from meshrun.prepare import task_examples
from meshrun.prepare.configure import Config
from meshrun.runtime.xla.placed_job import PlacedJob
from meshrun.runtime.xla.programs import Tensors
from meshrun.training.held_out import HeldOut
from meshrun.training.train_run import TrainRun
from meshrun.training.validation import Validation


class SessionValidation(Validation):
    def __init__(
        self,
        config: Config,
        run: TrainRun,
        vocabularies: Vocabularies,
        devices: list[str],
        session_config: Any,
    ) -> None:
        given = run.training.validation
        assert given is not None
        # meshrun's decoding loop needs a newer jax than TensorFlow 2.15 allows.
        spec = dataclasses.replace(given, unsupported_reason="the estimator engine")
        training = dataclasses.replace(run.training, validation=spec)
        job = dataclasses.replace(run.job, training=training)
        if given.own_loop:  # Otherwise preparing has checked Mesh-TF's.
            search_rules.check(spec, job.model)
        builder: Any = _Builder(config, vocabularies)
        placed = PlacedJob(job, cast(Any, None), builder, run.directory.path)
        super().__init__(dataclasses.replace(run, job=job), placed)
        self._model.runner = _SessionRunner(placed, config, devices, session_config)


@dataclasses.dataclass(frozen=True)
class _Builder:
    """The part of a `Builder` that validation uses."""

    config: Config
    chosen: Vocabularies

    def vocabularies(self, _job: Job) -> Vocabularies:
        return self.chosen

    def held_out(self, _job: Job, model: TextModel) -> HeldOut:
        return task_examples.held_out(self.config, model)

    def release(self) -> None:
        """Does nothing, since this engine has no child process to end."""


class _Program:
    """A computation in a graph of its own, lowered as Mesh-TF lowers training off TPU."""

    def __init__(self, computation: Computation, job: Job, devices: list[str]) -> None:
        layout = job.plan.mesh
        self.graph = tf1.Graph()
        with self.graph.as_default():
            tf1.set_random_seed(job.settings.run.seed)
            mesh = mtf.Mesh(mtf.Graph(), "mesh")
            specs = computation.inputs
            self.inputs = {n: tf1.placeholder(spec.dtype, spec.shape) for n, spec in specs.items()}
            imported = {
                name: mtf.import_tf_tensor(mesh, self.inputs[name], shape_of(spec.dims))
                for name, spec in specs.items()
            }
            outputs = computation.build(mesh, imported)
            self._masters = {v.name: v.get_master() for v in mesh.graph.all_variables}
            placement = mtf.placement_mesh_impl.PlacementMeshImpl(
                shape_of(layout.axes), mtf.LayoutRules(layout.rules), devices
            )
            lowering = mtf.Lowering(mesh.graph, {mesh: placement}, autostack=False)
            self.outputs = {n: lowering.export_to_tf_tensor(x) for n, x in outputs.items()}
            self._to_slices = lowering.copy_masters_to_slices()

    def load(self, session: Any, weights: Tensors) -> None:
        fed = {v.initializer.inputs[1]: weights[name] for name, v in self._masters.items()}
        session.run([v.initializer for v in self._masters.values()], fed)
        session.run(self._to_slices)


class _SessionRunner(Runner):
    """Runs programs in sessions. Each holds a copy of the weights, so only one is open at once."""

    def __init__(
        self, placed: PlacedJob, config: Config, devices: list[str], session_config: Any
    ) -> None:
        super().__init__(placed, is_proved=True)
        self._config = config
        self._devices = devices
        self._session_config = session_config
        self._built: dict[ProgramRequest, _Program] = {}
        self._weights: Tensors = {}
        self._session: Any = None

    def use(self, weights: Weights | Tensors) -> None:
        assert isinstance(weights, dict)
        self._close()
        self._weights = weights

    def at_hand(self, kind: ProgramKind) -> list[ProgramRequest]:
        return [request for request in self._built if request.kind == kind]

    def _run(self, kind: ProgramKind, features: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        lengths = tuple((name, features[name].shape[1]) for name in kind.features)
        rows = len(features[kind.features[0]])
        program = self._program(ProgramRequest(kind, self.job.plan.mesh, rows, lengths))
        if self._session is None or self._session.graph is not program.graph:
            self._close()
            self._session = tf1.Session(graph=program.graph, config=self._session_config)
            program.load(self._session, self._weights)
        fed = {x: features[name].reshape(x.shape.as_list()) for name, x in program.inputs.items()}
        found = dict(self._session.run(program.outputs, fed))
        if not all(np.isfinite(value).all() for value in found.values()):
            raise not_finite(self.job.model.precision.activations)
        return found

    def _program(self, request: ProgramRequest) -> _Program:
        if request not in self._built:
            model = Model.of(self.job.model, request.mesh)
            predict_fn = self._config.values.function("run.predict_fn")
            shapes = (request.rows, dict(request.lengths))
            computation = inference.of_kind(request.kind, model, *shapes, predict_fn)
            with self._config.bindings.overridden({"LayerStack.recompute_grads": False}):
                self._built[request] = _Program(computation, self.job, self._devices)
        return self._built[request]

    def _close(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.close()
