"""What every mode shares: the devices, the precision, and what the planner must respect."""

import functools
import shlex
from collections.abc import Mapping
from typing import Any

from meshrun import console, hosts, storage
from meshrun.data.vocabulary import Vocabularies
from meshrun.devices import hardware, runtime
from meshrun.devices.specs import Target
from meshrun.errors import MeshrunError, PlacementError, UsageError
from meshrun.layout.mesh import parse_rules
from meshrun.layout.plan import Demand, Plan
from meshrun.layout.precision import Precision
from meshrun.modes.machine_settings import MachineSettings
from meshrun.modes.session import Session
from meshrun.program.device_mesh import DeviceMesh
from meshrun.program.model import Model
from meshrun.reports import placement

_HEADROOM = 0.9  # Of a device's memory, for the error of the estimate.
_SWITCH = {"auto": None, "yes": True, "no": False}


class Job:
    def __init__(
        self,
        session: Session,
        mode: str,
        target: Target | None = None,
        default_microbatch_tokens: int | None = None,
    ) -> None:
        """Given a `target`, it plans for that and starts no runtime."""
        self.session, self.mode = session, mode
        settings = MachineSettings(session.config)
        self._names = settings.device_names()
        self.target = target or self.devices.as_target()
        self.mesh_shape = None
        if mode == "export":  # It only rewrites weights, whatever mesh trained them.
            session.bindings.mark_read("run.mesh_shape")
        else:
            are_named = self.devices.are_named if target is None else False
            self.mesh_shape = settings.mesh_shape(self.target, are_named)
        self._microbatch_tokens = settings.microbatch_tokens() if mode == "train" else None
        if self._microbatch_tokens is None:
            self._microbatch_tokens = default_microbatch_tokens
        settings.report_ignored()
        self.precision = Precision()  # What is exported may be served on a CPU.
        if mode != "export":
            self.precision = settings.precision(self.target, is_training=mode == "train")

    @functools.cached_property
    def devices(self) -> runtime.Devices:
        options = self.session.options
        is_strict = options.placement == "strict"
        if self.mode == "export":
            return runtime.select("cpu", None, None, is_strict)
        wanted = options.device
        if options.tpu and wanted == "auto" and not options.cpu_devices:
            wanted = "tpu"
            if options.tpu != "local" and is_strict and not hardware.inspect_host().tpu_chips:
                raise PlacementError(_remote_tpu_advice(self.session))
        elif options.tpu and wanted != "tpu":
            console.notice(f"Not using --tpu={options.tpu}, because other devices were asked for.")
        cluster = (options.coordinator_address, options.num_processes, options.process_id)
        return runtime.select(wanted, options.cpu_devices, self._names, is_strict, cluster)

    @property
    def memory(self) -> int | None:
        """Bytes that each device has for the run."""
        return self.session.options.memory_bytes or self.target.memory

    def model(self, vocabularies: Vocabularies) -> Model:
        sizes = (vocabularies.inputs.vocab_size, vocabularies.targets.vocab_size)
        return Model(self.session.config.model_type, *sizes, self.precision)

    def demand(self, batch: tuple[str, int], lengths: Mapping[str, int], **rest: Any) -> Demand:
        options, bindings = self.session.options, self.session.bindings
        bound_in_gin = any(
            bindings.peek(f"{scope}LayerStack.recompute_grads")
            for scope in ("", "encoder/", "decoder/")
        )
        return Demand(
            device_count=self.target.count,
            rules=parse_rules(self.session.config.layout_rules),
            mesh_shape=self.mesh_shape,
            batch=batch,
            longest=max(lengths.values()),
            batch_is_exact=bindings.origin("run.batch_size").is_users,
            tokens_per_microbatch=self._microbatch_tokens,
            platform=self.target.platform,
            memory_budget=self.memory and int(self.memory * _HEADROOM),
            # Between hosts, GPUs are too slow for the traffic of a split model.
            max_model_parallelism=self.target.per_host if self.target.platform == "gpu" else None,
            recompute=(bound_in_gin or _SWITCH[options.recompute])
            if self.mode == "train"
            else False,
            shard_state=_SWITCH[options.shard_state],
            **rest,
        )

    def planned_mesh(self, plan: Plan) -> DeviceMesh:
        devices = self.devices.usable[: plan.mesh.size]
        if len({device.process_index for device in devices}) < hosts.share().count:
            raise UsageError(f"The mesh '{plan.mesh}' leaves a whole host idle. Unbind mesh_shape.")
        by_topology = len(devices) == len(self.devices.found) and not self.devices.are_named
        return DeviceMesh(plan.mesh, devices, by_topology)

    def device_mesh(self, plan: Plan) -> DeviceMesh:
        """The mesh that programs are compiled for."""
        return self.planned_mesh(plan)

    def show_plan(self, plan: Plan, rows: Mapping[str, str]) -> dict[str, str]:
        hosts_used = f" on {hosts.share().count} hosts" if hosts.share().count > 1 else ""
        measures = ["weights sharded over the batch axis"] * plan.mesh.shard_state
        measures += ["activations recomputed"] * plan.recompute
        precision = self.precision
        mesh = f"{plan.mesh} on {plan.mesh.size} x {self.target.kind}{hosts_used}"
        table = {
            "mesh": "; ".join([mesh, *measures]),
            "why": plan.reason,
            **rows,
            "precision": f"{precision.activations} activations, {precision.weights} weights",
        }
        console.say("Plan:")
        console.table(table.items())
        return table

    def conclude(self, plan: Plan, report: dict[str, Any]) -> dict[str, Any]:
        """Shows and saves a placement report, and stops the run if it says so."""
        report = {"mode": self.mode, "mesh_shape": str(plan.mesh)} | report
        placement.show(report)
        if self.session.directory:
            try:
                storage.write_json(self.session.directory.file(placement.FILE), report)
            except MeshrunError:  # People predict from other people's directories.
                console.notice(
                    f"The model directory is read-only, so {placement.FILE} is not saved."
                )
        if not report["ok"] and self.session.options.placement == "strict":
            raise PlacementError(report["verdict"])
        return report


def _remote_tpu_advice(session: Session) -> str:
    options = session.options
    place = {"zone": options.tpu_zone, "project": options.gcp_project}
    command = [
        *("gcloud", "compute", "tpus", "tpu-vm", "ssh", str(options.tpu), "--worker=all"),
        *(f"--{flag}={value}" for flag, value in place.items() if value),
        f"--command={shlex.join(session.request.command or ['python', 'your_script.py'])}",
    ]
    return (
        "This host has no TPU, and meshrun runs on the TPU VM itself (a TPU node needs "
        f"--engine=estimator). With meshrun installed on {options.tpu}, run: {shlex.join(command)}"
    )
