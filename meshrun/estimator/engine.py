"""Runs a config through Mesh-TF's `utils.run`, with meshrun's plan and checks around it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from meshrun import compat, console, storage
from meshrun.checkpoints.directory import OPERATIVE_CONFIG
from meshrun.compat import mtf, mtf_utils, tf, tf1
from meshrun.config.origin import CHOSEN
from meshrun.data.file_data import FileData
from meshrun.devices import runtime
from meshrun.devices.specs import Target
from meshrun.errors import PlacementError, UsageError, blame_input
from meshrun.estimator import hooks, step_statistics
from meshrun.layout.plan import Plan
from meshrun.modes import run_files, train_setup, training_data
from meshrun.modes.job import Job
from meshrun.modes.machine_settings import MachineSettings
from meshrun.modes.preflight import Preflight, preflight
from meshrun.modes.session import Session
from meshrun.modes.vocabulary_choice import choose_vocabularies
from meshrun.program.survey import survey
from meshrun.program.training import gradient_specs


def run(session: Session, mode: str) -> None:
    devices = _devices(session)
    platform = devices[0].partition(":")[0]
    # Nothing tells us these devices' memory, so the original's 2,048 tokens stand in for it.
    target = Target(platform, platform, len(devices), None, platform == "tpu", len(devices))
    job = Job(
        session, "train" if mode == "train" else "predict", target, default_microbatch_tokens=2048
    )
    if mode == "train":
        _train(preflight(job), devices)
        return
    lengths = training_data.training_lengths(session)
    mesh = job.demand(session.config.batch_size, lengths).meshes()[0]
    vocabularies = choose_vocabularies(session, None, None)
    session.bindings.bind("run.vocabulary", vocabularies.for_mesh_tf, CHOSEN)
    _call(job, Plan(mesh, 0, 1, False, 0), devices, {"run.mesh_shape": str(mesh)}, [], None)


def _devices(session: Session) -> list[str]:
    options = session.options
    if (
        options.tpu
    ):  # A remote TPU cannot be asked before connecting, so its topology must be bound.
        with blame_input("Cannot size the TPU's mesh", "Bind tpu_mesh_shape.tpu_topology."):
            size = mtf.convert_to_shape(session.bindings.get("run.mesh_shape")).size
        return [f"tpu:{index}" for index in range(size)]
    names = MachineSettings(session.config).device_names()
    kind, indices = runtime.parse_names(names) if names else (options.device, [])
    gpus = len(tf.config.list_physical_devices("GPU"))
    if kind == "auto":
        kind = "gpu" if gpus and not options.cpu_devices else "cpu"
    if kind == "tpu":
        raise UsageError("The estimator engine needs the TPU's name. Give --tpu.")
    if "gpu" in (kind, options.device) and gpus <= max(indices, default=0):
        raise PlacementError(
            f"A GPU was asked for, and TensorFlow sees {gpus}. "
            "Install tensorflow[and-cuda]==2.15.1."
        )
    count = gpus if kind == "gpu" else options.cpu_devices or 1
    return [f"{kind}:{index}" for index in indices or range(count)]


def _train(run: Preflight, devices: list[str]) -> None:
    if run.report_if_finished():
        return
    session, setup = run.job.session, run.setup
    if setup.plan.mesh.shard_state:
        raise UsageError("The estimator engine cannot shard state. Drop --shard_state.")
    gradients = survey(setup.training.gradients(setup.training.outer_batch, 1))
    weights = gradients.variables
    variables = survey(setup.training.update(gradients)).variables | weights
    sources = run.variable_sources(variables, weights)
    data_facts = run.data.describe()
    plan_rows = run.show_plan(train_setup.describe(setup, weights, len(gradient_specs(gradients))))
    sources.report(variables, weights)
    run_files.save_run(run, variables)
    run_files.save_facts(run, weights, plan_rows, data_facts)
    if not run.resumed:  # Estimator resumes from this, so it needs no loading rules of its own.
        values = sources.values(variables, session.options.seed)
        arrays = {
            n: np.asarray(v, tf.as_dtype(variables[n].stored_dtype).as_numpy_dtype)
            for n, v in values
        }
        session.model_directory.save(run.start, arrays, run.checkpoint_record())
    text = run.config_text()
    settings = run.resolved_bindings() | {
        "run.vocabulary": run.vocabularies.for_mesh_tf,
        "run.init_checkpoint": None,
        "LayerStack.recompute_grads": setup.plan.recompute,
    }
    if isinstance(run.data, FileData) and not session.options.tpu:  # A generator runs only here.
        settings[training_data.DATASET_FN] = lambda **_: _rows(run)
    stride = session.config.count("run.iterations_per_loop", 100) if session.options.tpu else 1
    path = session.model_directory.path
    logging = hooks.MetricsHook(path, run.start, setup.last_step, session.options.log_every, stride)
    held = sum(map(setup.plan.mesh.shard_bytes, weights.values()))
    try:
        _call(run.job, setup.plan, devices, settings, [logging], held)
    finally:  # Mesh-TF has written its own over ours.
        storage.write(session.model_directory.file(OPERATIVE_CONFIG), text)
    console.say(f"Finished at step {setup.last_step:,}. The model is in {path}.")


def _rows(run: Preflight) -> Any:
    lengths = run.data.lengths
    signature = {
        n: tf.TensorSpec([None, lengths[n.split("_")[0]]], tf.int32) for n in run.data.features
    }
    batches = tf.data.Dataset.from_generator(
        lambda: (b.features for b in run.batches()), output_signature=signature
    )
    return batches.unbatch()


def _call(
    job: Job,
    plan: Plan,
    devices: list[str],
    settings: dict[str, Any],
    more_hooks: list[Any],
    held: int | None,
) -> None:
    session, options = job.session, job.session.options
    devices = devices[: plan.mesh.size]
    settings = settings | {
        "run.mesh_devices": None if options.tpu else devices,
        "get_variable_dtype.activation_dtype": job.precision.activations,
        "get_variable_dtype.slice_dtype": job.precision.weights,
    }
    for name, value in settings.items():
        session.bindings.bind(name, value, CHOSEN)

    def judge(statistics: Sequence[Any], ops: dict[str, str]) -> None:
        job.conclude(plan, step_statistics.judge(statistics, ops, plan.mesh, devices, held))

    tf1.disable_v2_behavior()
    tf1.enable_resource_variables()  # The older kind is updated while backprop still reads it.
    cpus = 1 + max((int(name[4:]) for name in devices if name.startswith("cpu")), default=0)
    with (
        compat.estimators_with(
            [hooks.TraceHook(judge), *more_hooks], None if options.tpu else cpus
        ),
        blame_input("The estimator engine failed", "--verbose shows TensorFlow's log."),
    ):
        mtf_utils.run(
            tpu_job_name=session.request.tpu_job_name,
            tpu=options.tpu,
            gcp_project=options.gcp_project,
            tpu_zone=options.tpu_zone,
            model_dir=session.model_directory.path,
        )
