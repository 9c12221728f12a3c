"""The settings that depend on the machine: mesh, devices, microbatches and precision."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from meshrun.config.run_config import is_count
from meshrun.errors import UsageError
from meshrun.io import console
from meshrun.job.spec import MICROBATCH_TOKENS
from meshrun.layout import Dims, PlanRequest, Target
from meshrun.layout.forms import MESH_TFS_OWN, Forms, choose_forms
from meshrun.layout.memory import HEADROOM
from meshrun.layout.mesh import MeshLayout, divisors, parse_rules, parse_shape
from meshrun.layout.precision import DTYPES, INT8, UINT8, Precision, choose_dtype
from meshrun.libraries.compat import mtf
from meshrun.prepare.configure import Config
from meshrun.prepare.situation import Look, Situation
from meshrun.settings import Origin, Source

_SWITCH = {"auto": None, "yes": True, "no": False}
TOPOLOGY, MODEL_PARALLELISM, ENSEMBLE_PARALLELISM = (
    f"tpu_mesh_shape.{name}"
    for name in ("tpu_topology", "model_parallelism", "ensemble_parallelism")
)


@dataclasses.dataclass(frozen=True)
class Machine:
    """The devices, and what the config says of them."""

    situation: Situation
    mesh_devices: tuple[str, ...] | None
    mesh_shape: Dims | None
    microbatch_tokens: int | None
    precision: Precision


def settle_machine(config: Config, look: Look) -> Machine:
    reader = MachineSettings(config)
    _check_int8(config)
    names = reader.device_names()
    situation = look(config.settings, names)
    if config.request.mode == "export":  # It only rewrites weights, which a CPU may then serve.
        config.bindings.mark_read("run.mesh_shape")
        return Machine(situation, None, None, None, Precision())
    shape = reader.mesh_shape(situation.target, situation.devices_are_named)
    tokens = reader.microbatch_tokens() if config.request.trains else None
    reader.report_ignored()
    precision = reader.precision(situation.target, config.request.trains)
    return Machine(situation, names, shape, tokens, precision)


def _check_int8(config: Config) -> None:
    if config.settings.model.precision != INT8:
        return
    if config.request.trains:
        raise UsageError(
            "--precision=int8 is for predict, score and eval. Train without it, and give it there."
        )
    if config.request.mode == "export":
        raise UsageError(
            "--precision does not quantize an export. Give --format=ctranslate2 "
            "--quantization=int8."
        )
    if config.settings.launch.engine == "estimator":
        raise UsageError("The estimator engine has no int8. Drop --engine, or --precision.")


def plan_request(
    config: Config,
    machine: Machine,
    batch: tuple[str, int],
    lengths: Mapping[str, int],
    outer_batch: int = 1,
) -> PlanRequest:
    settings, bindings, target = config.settings, config.bindings, machine.situation.target
    scopes = ("", "encoder/", "decoder/")
    is_bound_in_gin = any(bindings.peek(f"{scope}LayerStack.recompute_grads") for scope in scopes)
    memory = settings.launch.memory_bytes or target.memory
    tokens = machine.microbatch_tokens
    if tokens is None and settings.launch.engine == "estimator":
        tokens = 2048  # Nothing tells us its devices' memory, so the original's default stands in.
    return PlanRequest(
        device_count=target.count,
        rules=parse_rules(config.values.layout_rules),
        mesh_shape=machine.mesh_shape,
        batch=batch,
        longest=max(lengths.values()),
        batch_is_exact=bindings.origin("run.batch_size").is_users,
        tokens_per_microbatch=tokens,
        outer_batch=outer_batch,
        platform=target.platform,
        memory_budget=memory and int(memory * HEADROOM),
        # Between hosts, GPUs are too slow for the traffic of a split model.
        max_model_parallelism=target.per_host if target.platform == "gpu" else None,
        recompute=config.request.trains and (is_bound_in_gin or _SWITCH[settings.launch.recompute]),
        shard_state=_SWITCH[settings.launch.shard_state],
        forms=forms_for(config, target) if config.request.trains else MESH_TFS_OWN,
    )


def forms_for(config: Config, target: Target) -> Forms:
    settings = config.settings
    rewrites = settings.launch.rewrites == "yes" and settings.launch.engine == "xla"
    if settings.launch.attention == "fused" and not rewrites:
        other = "--rewrites=no" if settings.launch.engine == "xla" else "--engine=estimator"
        raise UsageError(f"{other} runs Mesh-TF's own attention. Drop it, or --attention=fused.")
    return choose_forms(settings.launch.attention, rewrites, target.platform, target.has_bfloat16)


class MachineSettings:
    """Each answer is None where the value was not chosen for this machine."""

    def __init__(self, config: Config) -> None:
        self._config = config.values
        self._bindings = config.bindings
        self._is_routine = config.is_routine
        self._is_lora = bool(config.settings.run.lora_rank)
        self._ignored: list[str] = []

    def device_names(self) -> tuple[str, ...] | None:
        names = self._config.mesh_devices if self._binds("run.mesh_devices") else None
        return tuple(names) if names else None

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

    def _ignore(self, what: str, origin: Origin) -> None:
        if not self._is_routine(origin):
            self._ignored.append(f"{what} ({origin})")

    def precision(self, target: Target, is_training: bool) -> Precision:
        asked, origin = self._dtype("activation", INT8)
        if asked == INT8:
            floats = choose_dtype(None, False, target.has_bfloat16)
            integers = UINT8 if target.has_vnni else INT8
            return Precision(floats, floats, self._dtype("master")[0] or "float32", integers)
        in_memory, memory_origin = self._dtype("slice")
        activations = choose_dtype(asked, origin.source == Source.COMMAND, target.has_bfloat16)
        # Small updates vanish in bfloat16 weights, so a file cannot ask that of training.
        weights = choose_dtype(
            in_memory or "float32",
            memory_origin.source == Source.COMMAND,
            target.has_bfloat16 and not is_training,
        )
        if asked not in (None, activations) and not origin.is_inherited:
            console.notice(
                f"Using float32, not bfloat16 ({origin}): this {target.platform.upper()} "
                "is not built for it. --precision=bfloat16 insists."
            )
        elif in_memory not in (None, weights):
            console.say(f"Keeping weights in float32, not bfloat16 ({memory_origin}).")
        if (self._is_lora or not is_training) and activations == "bfloat16":
            weights = activations  # They are frozen, and the layers would cast them anyway.
        return Precision(activations, weights, self._dtype("master")[0] or "float32")

    def _dtype(self, role: str, *others: str) -> tuple[Any, Origin]:
        name, known = f"get_variable_dtype.{role}_dtype", (*DTYPES, *others)
        value = self._config.value(
            name, None, lambda v: getattr(v, "name", v) in known, f"one of {known}"
        )
        return getattr(value, "name", value), self._bindings.origin(name)

    def _binds(self, name: str) -> bool:
        origin = self._bindings.origin(name)
        self._bindings.mark_read(name)
        if origin.is_inherited and self._bindings.peek(name) is not None:
            self._ignore(name.rpartition(".")[2], origin)
        return not origin.is_inherited

    def _tpu_mesh_shape(self, target: Target) -> Dims | None:
        """Returns `tpu_mesh_shape`'s mesh, with the hardware in place of its topology."""
        bindings, count = self._bindings, target.count
        names = ["run.mesh_shape", TOPOLOGY, MODEL_PARALLELISM, ENSEMBLE_PARALLELISM]
        bindings.mark_read(*names)
        if target.platform != "tpu":
            origin = max(map(bindings.origin, names), key=lambda origin: origin.source)
            self._ignore("the TPU mesh", origin)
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
                self._ignore("model_parallelism", bindings.origin(MODEL_PARALLELISM))
                return None
            raise UsageError(
                f"model_parallelism {model!r} does not divide {target}. "
                f"Use one of {console.listed(divisors(max(1, count // ensemble)), 12)}, "
                "or leave it unbound."
            )
        members = (("ensemble", ensemble),) if ensemble > 1 else ()
        return (*members, ("batch", count // model // ensemble), ("model", model))
