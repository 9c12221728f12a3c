"""What every mode shares: devices, precision, the plan, and the proof of placement."""

import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax

from meshrun import console, storage
from meshrun.config.run_config import MICROBATCH_TOKENS
from meshrun.data.vocabulary import Vocabularies
from meshrun.devices import hardware, runtime
from meshrun.errors import MeshrunError, PlacementError, UsageError
from meshrun.layout import mesh as mesh_layout
from meshrun.layout.plan import Demand, Plan
from meshrun.layout.precision import DTYPES, Precision, choose_dtype
from meshrun.layout.tensors import Dims
from meshrun.modes.session import Session
from meshrun.program import stablehlo
from meshrun.program.device_mesh import DeviceMesh
from meshrun.program.model import Model
from meshrun.reports import placement, trace

Result = TypeVar("Result")
PLACEMENT_FILE = "placement.json"
_HLO_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%?([\w.-]+) = .*? ([\w-]+)\(", re.MULTILINE)


class Job:
    def __init__(self, session: Session, mode: str) -> None:
        self.session, self.mode = session, mode
        self._config, self._bindings = session.config, session.bindings
        self._ignored: list[str] = []
        self.devices = self._select_devices()
        self._mesh_shape = None if mode == "export" else self._bound_mesh_shape()
        self._microbatch_tokens = None
        if mode == "train" and self._binds(MICROBATCH_TOKENS):
            self._microbatch_tokens = self._config.count(MICROBATCH_TOKENS, 0, least=0)
        if self._ignored:
            console.notice(
                f"Chosen for another machine, so left unbound: {', '.join(self._ignored)}."
            )
        self.precision = self._precision()

    def model(self, vocabularies: Vocabularies) -> Model:
        sizes = (vocabularies.inputs.vocab_size, vocabularies.targets.vocab_size)
        return Model(self._config.model_type, *sizes, self.precision)

    def demand(self, batch: tuple[str, int], lengths: Mapping[str, int], **rest: Any) -> Demand:
        return Demand(
            device_count=len(self.devices.usable),
            rules=mesh_layout.parse_rules(self._config.layout_rules),
            mesh_shape=self._mesh_shape,
            batch=batch,
            longest=max(lengths.values()),
            batch_is_exact=self._bindings.origin("run.batch_size").is_users,
            tokens_per_microbatch=self._microbatch_tokens,
            memory_budget=self.devices.memory,
            **rest,
        )

    def device_mesh(self, plan: Plan) -> DeviceMesh:
        return DeviceMesh(plan.mesh, self.devices.usable[: plan.mesh.size])

    def show_plan(self, plan: Plan, rows: Mapping[str, str]) -> None:
        kind = self.devices.usable[0].device_kind
        origin = self._bindings.origin("run.mesh_shape") if self._mesh_shape else plan.reason
        precision = self.precision
        console.say("Plan:")
        console.table(
            {
                "mesh": f"{plan.mesh} on {plan.mesh.size} x {kind} ({origin})",
                **rows,
                "precision": f"{precision.activations} activations, {precision.weights} weights",
            }.items()
        )

    def prove(
        self,
        plan: Plan,
        program: Any,
        work: Callable[[], Result],
        weights_of: Callable[[Result], Mapping[str, jax.Array]],
    ) -> tuple[Result, dict[str, Any]]:
        """Does `work`, one run of `program`, under the profiler, and judges where it ran."""
        is_split = plan.mesh.size > 1
        costs = (program.compiled.cost_analysis() or {}) if is_split else {}
        result, activity = trace.traced(work, self.devices.platform)
        weights = weights_of(result)
        report = {"mode": self.mode, "mesh_shape": str(plan.mesh)} | placement.judge(
            placement.Evidence(
                coordinates=_coordinates(plan, self.devices),
                found=self.devices.found,
                weights=weights,
                outputs=result,
                activity=activity,
                flops_per_device=costs.get("flops"),
                total_flops=stablehlo.flops_before_partitioning(program.lowered)
                if is_split
                else None,
            )
        )
        if self.session.options.log_device_placement:
            report |= _details(program, weights, plan)
        placement.show(report)
        self._save(report)
        if not report["ok"] and self.session.options.placement == "strict":
            raise PlacementError(report["verdict"])
        return result, report

    def _save(self, report: dict[str, Any]) -> None:
        if self.session.directory:
            try:
                storage.write_json(self.session.directory.file(PLACEMENT_FILE), report)
            except MeshrunError:  # People predict from other people's directories.
                console.notice(
                    f"The model directory is read-only, so {PLACEMENT_FILE} is not saved."
                )

    def _select_devices(self) -> runtime.Devices:
        options = self.session.options
        is_strict = options.placement == "strict"
        if self.mode == "export":  # It only rewrites weights, whatever mesh trained them.
            self._bindings.mark_read("run.mesh_shape", "run.mesh_devices")
            return runtime.select("cpu", None, None, is_strict)
        wanted = options.device
        if options.tpu and wanted == "auto" and not options.cpu_devices:
            wanted = "tpu"
            if options.tpu != "local" and is_strict and not hardware.inspect_host().tpu_chips:
                raise PlacementError(_remote_tpu_advice(self.session))
        elif options.tpu and wanted != "tpu":
            console.notice(f"Not using --tpu={options.tpu}, because other devices were asked for.")
        names = self._config.mesh_devices if self._binds("run.mesh_devices") else None
        return runtime.select(wanted, options.cpu_devices, names, is_strict)

    def _binds(self, name: str) -> bool:
        """Whether a mesh, device or microbatch value was chosen for this machine."""
        origin = self._bindings.origin(name)
        self._bindings.mark_read(name)
        if origin.is_inherited and self._bindings.peek(name) is not None:
            self._ignored.append(f"{name.rpartition('.')[2]} ({origin})")
        return not origin.is_inherited

    def _bound_mesh_shape(self) -> Dims | None:
        if self._config.has_tpu_mesh:
            return self._tpu_mesh_shape()
        text = self._config.mesh_shape if self._binds("run.mesh_shape") else None
        if text is None:
            return None
        shape = mesh_layout.parse_shape(text)
        size, count = mesh_layout.MeshLayout(shape, ()).size, len(self.devices.usable)
        if size > count or (size < count and self.devices.are_named):
            if self.devices.are_named:
                has = f"mesh_devices ({self._bindings.origin('run.mesh_devices')}) names {count}"
                fix = "Name as many, or bind utils.run.mesh_devices = None."
            else:
                has = f"the runtime has {count}"
                fix = f"Use a mesh of {count}, or rehearse it with --cpu_devices={size}."
            raise UsageError(f"mesh_shape '{text}' needs {size} devices, but {has}. {fix}")
        return shape

    def _tpu_mesh_shape(self) -> Dims | None:
        names = [f"tpu_mesh_shape.{name}" for name in ("tpu_topology", "model_parallelism")]
        self._bindings.mark_read("run.mesh_shape", *names)
        origin = max(map(self._bindings.origin, ["run.mesh_shape", *names]), key=lambda o: o.source)
        self._ignored.append(f"the TPU mesh ({origin})")
        return None

    def _precision(self) -> Precision:
        def dtype(role: str) -> tuple[str | None, Any]:
            name = f"get_variable_dtype.{role}_dtype"
            expected = f"one of {DTYPES}"
            value = self._config.value(
                name, None, lambda v: getattr(v, "name", v) in DTYPES, expected
            )
            return getattr(value, "name", value), self._bindings.origin(name)

        (asked, origin), (in_memory, memory_origin) = dtype("activation"), dtype("slice")
        fast = self.devices.has_bfloat16
        activations = choose_dtype(asked, origin, fast)
        # Small updates vanish in bfloat16 weights, so a file cannot ask that of training.
        weights = choose_dtype(in_memory or "float32", memory_origin, fast and self.mode != "train")
        if asked not in (None, activations):
            console.notice(
                f"Using float32, not bfloat16 ({origin}): this {self.devices.platform.upper()} "
                "is not built for it. --precision=bfloat16 insists."
            )
        elif in_memory not in (None, weights):
            console.notice(f"Keeping weights in float32, not bfloat16 ({memory_origin}).")
        return Precision(activations, weights, dtype("master")[0] or "float32")


def _remote_tpu_advice(session: Session) -> str:
    options = session.options
    place = {"zone": options.tpu_zone, "project": options.gcp_project}
    command = [
        *("gcloud", "compute", "tpus", "tpu-vm", "ssh", str(options.tpu), "--worker=all"),
        *(f"--{flag}={value}" for flag, value in place.items() if value),
        f"--command={shlex.join(session.request.command or ['python', 'your_script.py'])}",
    ]
    return (
        f"This host has no TPU, and meshrun runs on the TPU VM itself. With meshrun installed "
        f"on {options.tpu}, run: {shlex.join(command)}"
    )


def _coordinates(plan: Plan, devices: runtime.Devices) -> dict[Any, dict[str, int]]:
    """From the plan, not from the program, which is the thing being checked."""
    return DeviceMesh(plan.mesh, devices.usable[: plan.mesh.size]).coordinates()


def _details(program: Any, weights: Mapping[str, jax.Array], plan: Plan) -> dict[str, Any]:
    shards = placement.shards(weights)
    ops = _HLO_INSTRUCTION.findall(program.compiled.as_text() or "")
    console.say("Variables:")
    console.table((name, "  ".join(map("".join, held.items()))) for name, held in shards.items())
    console.say(f"Compiled ops, each run by all of the mesh {plan.mesh}:")
    console.table(ops)
    return {"variables": shards, "ops": [{"name": name, "op": op} for name, op in ops]}
