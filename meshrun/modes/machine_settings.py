"""The settings that depend on the machine: mesh, devices, microbatches and precision."""

from typing import Any

from meshrun import console
from meshrun.compat import mtf
from meshrun.config.origin import Origin
from meshrun.config.run_config import MICROBATCH_TOKENS, RunConfig, is_count
from meshrun.devices.specs import Target
from meshrun.errors import UsageError
from meshrun.layout.mesh import MeshLayout, divisors, parse_shape
from meshrun.layout.precision import DTYPES, Precision, choose_dtype
from meshrun.layout.tensors import Dims

TOPOLOGY, MODEL_PARALLELISM, ENSEMBLE_PARALLELISM = (
    f"tpu_mesh_shape.{name}"
    for name in ("tpu_topology", "model_parallelism", "ensemble_parallelism")
)


class MachineSettings:
    """Each answer is None where the value was not chosen for this machine."""

    def __init__(self, config: RunConfig) -> None:
        self._config, self._bindings = config, config.bindings
        self._ignored: list[str] = []

    def device_names(self) -> list[str] | None:
        return self._config.mesh_devices if self._binds("run.mesh_devices") else None

    def microbatch_tokens(self) -> int | None:
        return (
            self._config.count(MICROBATCH_TOKENS, 0, least=0)
            if self._binds(MICROBATCH_TOKENS)
            else None
        )

    def mesh_shape(self, target: Target, are_named: bool) -> Dims | None:
        is_inherited = self._bindings.origin("run.mesh_shape").is_inherited
        if self._config.has_tpu_mesh or (
            is_inherited and self._bindings.origin(MODEL_PARALLELISM).is_users
        ):
            return self._tpu_mesh_shape(target)
        text = self._config.mesh_shape if self._binds("run.mesh_shape") else None
        if text is None:
            return None
        shape = parse_shape(text)
        size = MeshLayout(shape, ()).size
        if size > target.count or (size < target.count and are_named):
            if are_named:
                has = (
                    f"mesh_devices ({self._bindings.origin('run.mesh_devices')}) "
                    f"names {target.count}"
                )
                fix = "Name as many, or bind utils.run.mesh_devices = None."
            else:
                has = f"there are {target}"
                fix = f"Use a mesh of {target.count}, or rehearse it with --cpu_devices={size}."
            raise UsageError(f"mesh_shape '{text}' needs {size} devices, but {has}. {fix}")
        return shape

    def report_ignored(self) -> None:
        if self._ignored:
            console.notice(
                f"Chosen for another machine, so left unbound: {', '.join(self._ignored)}."
            )

    def precision(self, target: Target, is_training: bool) -> Precision:
        (asked, origin), (in_memory, memory_origin) = (
            self._dtype("activation"),
            self._dtype("slice"),
        )
        activations = choose_dtype(asked, origin, target.has_bfloat16)
        # Small updates vanish in bfloat16 weights, so a file cannot ask that of training.
        weights = choose_dtype(
            in_memory or "float32", memory_origin, target.has_bfloat16 and not is_training
        )
        if asked not in (None, activations):
            console.notice(
                f"Using float32, not bfloat16 ({origin}): this {target.platform.upper()} "
                "is not built for it. --precision=bfloat16 insists."
            )
        elif in_memory not in (None, weights):
            console.notice(f"Keeping weights in float32, not bfloat16 ({memory_origin}).")
        return Precision(activations, weights, self._dtype("master")[0] or "float32")

    def _dtype(self, role: str) -> tuple[Any, Origin]:
        name = f"get_variable_dtype.{role}_dtype"
        value = self._config.value(
            name, None, lambda v: getattr(v, "name", v) in DTYPES, f"one of {DTYPES}"
        )
        return getattr(value, "name", value), self._bindings.origin(name)

    def _binds(self, name: str) -> bool:
        origin = self._bindings.origin(name)
        self._bindings.mark_read(name)
        if origin.is_inherited and self._bindings.peek(name) is not None:
            self._ignored.append(f"{name.rpartition('.')[2]} ({origin})")
        return not origin.is_inherited

    def _tpu_mesh_shape(self, target: Target) -> Dims | None:
        """`tpu_mesh_shape`, with the hardware in place of its topology."""
        bindings, count = self._bindings, target.count
        names = ["run.mesh_shape", TOPOLOGY, MODEL_PARALLELISM, ENSEMBLE_PARALLELISM]
        bindings.mark_read(*names)
        if target.platform != "tpu":
            origin = max(map(bindings.origin, names), key=lambda origin: origin.source)
            self._ignored.append(f"the TPU mesh ({origin})")
            return None
        if topology := bindings.get(TOPOLOGY):
            console.notice(f"The hardware, {target}, takes the place of tpu_topology {topology!r}.")
        model = bindings.get(MODEL_PARALLELISM, 1) if self._binds(MODEL_PARALLELISM) else None
        ensemble = (
            self._config.count(ENSEMBLE_PARALLELISM, 1) if self._binds(ENSEMBLE_PARALLELISM) else 1
        )
        if isinstance(model, list):
            shape = mtf.simd_mesh_impl.HierarchicalTiling.spec_to_mesh_shape(model, count)
            return tuple((dim.name, dim.size) for dim in shape.dims)
        if model is None and ensemble == 1:
            return None
        model = 1 if model is None else model
        if not is_count(model) or count % (model * ensemble):
            if not bindings.origin(MODEL_PARALLELISM).is_users and ensemble == 1:
                self._ignored.append(f"model_parallelism ({bindings.origin(MODEL_PARALLELISM)})")
                return None
            raise UsageError(
                f"model_parallelism {model!r} does not divide {target}. "
                f"Use one of {console.listed(divisors(max(1, count // ensemble)), 12)}, "
                "or leave it unbound."
            )
        members = (("ensemble", ensemble),) if ensemble > 1 else ()
        return (*members, ("batch", count // model // ensemble), ("model", model))
