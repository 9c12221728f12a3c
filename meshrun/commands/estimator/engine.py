"""Runs a config through Mesh-TF's `utils.run`, with meshrun's plan and checks around it."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from meshrun.checkpoints.restore import VariableSources
from meshrun.commands.estimator import hooks, step_statistics, tpu_name
from meshrun.commands.estimator.between_steps import BetweenSteps
from meshrun.commands.estimator.validation import SessionValidation
from meshrun.data.batches import Batch
from meshrun.errors import PlacementError, StoppedError, UsageError, blame_input
from meshrun.graph.tasks.seqio_vocabulary import for_mesh_tf
from meshrun.io import buckets, console
from meshrun.job.spec import Job, plan_bindings
from meshrun.launch import inputs, route
from meshrun.launch.site import Site
from meshrun.layout import Plan, Target
from meshrun.libraries import compat
from meshrun.libraries.compat import mtf, mtf_utils, tf, tf1
from meshrun.prepare import row_lengths, steps, training_data, training_job
from meshrun.prepare.configure import Config
from meshrun.prepare.machine_settings import MachineSettings, plan_request, settle_machine
from meshrun.prepare.situation import Look
from meshrun.prepare.vocabulary_choice import choose_vocabularies, model_spec
from meshrun.runtime.devices import runtime
from meshrun.settings import FIELDS, PREFIX, Request, fields
from meshrun.telemetry import run_record
from meshrun.telemetry.placement import proof
from meshrun.training import memory, run_files
from meshrun.training.own_code import OwnCode
from meshrun.training.train_run import TrainRun

_RECIPE = ("optimizer", "adapters", "distillation")  # Groups of settings.


def run(request: Request, mode: str) -> None:
    trains = mode == "train"
    request = dataclasses.replace(request, mode="train" if trains else "predict")
    with Site(request) as site:
        config = route.live_config(site)
        _refuse_what_it_would_drop(config)
        devices = _devices(config)
        if config.settings.launch.tpu:
            tpu_name.check(config.settings)
        platform, count = devices[0].partition(":")[0], len(devices)
        target = Target(platform, platform, count, None, platform == "tpu", count)
        (_train if trains else _use_model)(config, site, lambda *_: site.look_with(target), devices)


def _refuse_what_it_would_drop(config: Config) -> None:
    settings, trains, run = config.settings, config.request.trains, config.settings.run

    def names_in(*groups: str) -> list[str]:
        # --dropout has become gin's own bindings by now.
        return [name for name, f in FIELDS.items() if f.group in groups and name != "dropout"]

    given = {name for name in FIELDS if config.bindings.origin(PREFIX + name).is_users}
    changed = {name for name, field in FIELDS.items() if settings[name] != field.default}
    asked = [name for name in names_in("profiling", *_RECIPE) if name in given]
    if trains:  # A saved recipe cannot be left out, as a profile can.
        asked += [name for name in names_in(*_RECIPE) if name in changed]
    else:
        asked += [f"{name} outside training" for name in names_in("validation") if name in given]
    on_tpu = trains and settings.launch.tpu
    if on_tpu:  # It takes many steps in one call, and its workers read the files whole.
        wanted = [n for n in names_in("validation") if n in changed & (given | {"hold_out"})]
        asked += [f"{name} on a TPU" for name in [*wanted, *(given & {"save_every_minutes"})]]
    if buckets.kind_of(config.request.model_dir or "") == "s3":  # TensorFlow reads it too.
        asked.append("model_dir on s3://")
    asked += ["lora_rank"] if run.lora_rank else []
    asked += ["report_to"] if fields.parse_trackers(settings.launch.report_to) else []
    asked += ["callbacks"] if config.request.callbacks else []
    asked += ["metrics on a TPU"] if on_tpu and config.request.metrics else []
    asked += ["target_file on a TPU"] if on_tpu and run.target_file else []
    asked += ["checkpoint_format=orbax"] if settings.launch.checkpoint_format == "orbax" else []
    if asked:
        raise UsageError(
            f"The estimator engine has no --{asked[0]}. Drop it, or use the default engine."
        )
    if on_tpu and (run.keep_best or run.early_stopping):
        raise UsageError(
            "This engine cannot validate on a TPU, so an earlier step would stay the best. Give "
            "--keep_best=false --gin_param='meshrun/early_stopping = None', or use the default "
            "engine."
        )
    if on_tpu and run.validates:
        console.notice("The saved config asks for validation, which this engine skips on a TPU.")


def _use_model(config: Config, site: Site, look: Look, devices: list[str]) -> None:
    machine = settle_machine(config, look)
    lengths = training_data.training_lengths(config)
    mesh = plan_request(config, machine, config.values.batch_size, lengths).meshes()[0]
    vocabularies = choose_vocabularies(config, None, None)
    model = model_spec(config, vocabularies, machine.precision)
    plan, target = Plan(mesh, 0, 1, False, 0), machine.situation.target
    job = Job("predict", config.settings, None, target, model, None, plan, False, "", False)
    settings = {"run.mesh_shape": str(mesh), "run.vocabulary": for_mesh_tf(vocabularies)}
    with _bound(config, job, devices, settings | {row_lengths.LENGTHS: lengths}):
        _call(config, site, job, devices, [], None)


def _devices(config: Config) -> list[str]:
    options = config.settings.launch
    if options.tpu:  # A remote TPU cannot be asked before connecting, so its topology is bound.
        with blame_input("Cannot size the TPU's mesh", "Bind tpu_mesh_shape.tpu_topology."):
            size = mtf.convert_to_shape(config.bindings.get("run.mesh_shape")).size
        return [f"tpu:{index}" for index in range(size)]
    names = MachineSettings(config).device_names()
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


def _train(config: Config, site: Site, look: Look, devices: list[str]) -> None:
    job, data = training_job.prepare_training(config, look)
    assert data.opened is not None
    job = inputs.complete(job)
    job = dataclasses.replace(job, settings=job.settings.updated(checkpoint_format="bundle"))
    run = TrainRun(
        job,
        site.directory,
        site.lock,
        site.resumed,
        data.opened,
        site.request.command,
        OwnCode.of(site.request),
    )
    training, options, directory = run.training, job.settings.launch, site.directory
    if run.report_if_finished():
        return
    run.report_changes()
    memory.check_estimate(job)
    if job.plan.mesh.shard_state:
        raise UsageError("The estimator engine cannot shard state. Drop --shard_state.")
    if run.resumed and directory.is_orbax(run.start):
        raise UsageError(
            f"Estimator cannot read {directory.prefix(run.start)}.orbax. "
            "`meshrun export --format=bundle` makes a directory that it can resume."
        )
    data_facts = run.data.describe()
    devices = devices[: job.plan.mesh.size]
    validation = None
    if training.validation and not options.tpu:
        validation = SessionValidation(config, run, data.vocabularies, devices, _session(devices))
        if reason := validation.reason_to_stop:
            run.report_stopped_early(reason)
            return
    sources = run.variable_sources()
    plan_rows = run.show_plan({"validation": validation.description} if validation else {})
    sources.report(training.variables, training.weight_names)
    run_files.save_run(run)
    run_files.save_facts(run, plan_rows, data_facts)
    if not run.resumed:  # Estimator resumes from this, so it needs no loading rules of its own.
        _save_start(run, sources)
    settings = {
        **data.resolved,
        **plan_bindings(job.plan, training.lengths),
        "run.mode": "train",
        "run.train_steps": training.last_step,
        "run.vocabulary": for_mesh_tf(data.vocabularies),
        "run.init_checkpoint": None,
        "get_variable_dtype.master_dtype": job.model.precision.stored,
        "LayerStack.recompute_grads": job.plan.recompute,
    }
    if training.decay_offset:
        settings[steps.DECAY_OFFSET] = training.decay_offset
    between = BetweenSteps(run, validation)
    if training.files and not options.tpu:  # A generator runs only on this host.
        settings[training_data.DATASET_FN] = lambda **_: _rows(run, between.batches())
        settings["run.skip_seen_data"] = False  # The batches begin at the saved position.
    if options.tpu and directory.best_step() is not None:
        console.notice("No checkpoint will be pruned, since TensorFlow would not spare the best.")
        settings["run.keep_checkpoint_max"] = None
    with _bound(config, job, devices, settings), contextlib.ExitStack() as scope:
        signals = hooks.SignalHook(scope)
        last = _take_steps(config, site, run, devices, between, signals)
        between.close()
    if signals.received and last < training.last_step:
        raise StoppedError(signals.received, last)
    run_record.update(directory.path, ended_at=last)
    run.report_end(last, validation)


def _save_start(run: TrainRun, sources: VariableSources) -> None:
    variables = run.training.variables
    values = sources.values(variables, run.training.initializers, run.job.settings.run.seed)
    arrays = {
        name: np.asarray(value, tf.as_dtype(variables[name].stored_dtype).as_numpy_dtype)
        for name, value in values
    }
    run.directory.save_bundle(run.start, arrays, run.checkpoint_record)


def _take_steps(
    config: Config,
    site: Site,
    run: TrainRun,
    devices: list[str],
    between: BetweenSteps,
    signals: hooks.SignalHook,
) -> int:
    """Returns the step that the run ended at."""
    job, training = run.job, run.training
    if between.before_first_step():
        return run.start
    stride = config.values.count("run.iterations_per_loop", 100) if job.settings.launch.tpu else 1
    logging = hooks.MetricsHook(
        run.directory.path, run.start, training.last_step, job.settings.run.log_every, stride
    )
    between.logs.append(logging.file)
    held = sum(map(job.plan.mesh.shard_bytes, training.weights.values()))
    if job.settings.launch.tpu:  # Its workers write the checkpoints, which need not fit this host.
        # TensorFlow's saver writes one when the loop ends, whatever ended it.
        _call(config, site, job, devices, [logging, signals], held)
        return logging.step if signals.received else training.last_step
    saving = hooks.StateHook(
        run.start,
        lambda step, read: between.after_step(step, read, bool(signals.received)),
        logging.progress,
    )
    with compat.estimator_saves_nothing(saving.listeners), compat.reads_before_writes():
        _call(config, site, job, devices, [logging, signals, saving], held)
    if saving.step < training.last_step and not saving.has_stopped:  # Estimator just returns.
        raise UsageError(
            f"The training data ran out after step {saving.step:,}. Check its files and filters."
        )
    return saving.step


def _rows(run: TrainRun, batches: Iterator[Batch]) -> Any:
    lengths = run.data.lengths
    signature = {
        n: tf.TensorSpec([None, lengths[n.split("_")[0]]], tf.int32) for n in run.data.features
    }
    return tf.data.Dataset.from_generator(
        lambda: (batch.features for batch in batches), output_signature=signature
    ).unbatch()


def _session(devices: list[str]) -> Any:
    cpus = 1 + max((int(name[4:]) for name in devices if name.startswith("cpu")), default=0)
    return tf1.ConfigProto(device_count={"CPU": cpus}, allow_soft_placement=True)


@contextlib.contextmanager
def _bound(
    config: Config, job: Job, devices: list[str], settings: dict[str, Any]
) -> Iterator[None]:
    """Sets TensorFlow and gin up for Mesh-TF."""
    settings = settings | {
        "run.mesh_devices": None if job.settings.launch.tpu else devices[: job.plan.mesh.size],
        "get_variable_dtype.activation_dtype": job.model.precision.activations,
        "get_variable_dtype.slice_dtype": job.model.precision.weights,
    }
    tf1.disable_v2_behavior()
    tf1.enable_resource_variables()  # The older kind is updated while backprop still reads it.
    with (
        config.bindings.overridden(settings),
        compat.gin_config_not_saved(),
        blame_input("The estimator engine failed", "--verbose shows TensorFlow's log."),
    ):
        yield


def _call(
    config: Config,
    site: Site,
    job: Job,
    devices: list[str],
    more_hooks: list[Any],
    held: int | None,
) -> None:
    options, plan = job.settings.launch, job.plan
    devices = devices[: plan.mesh.size]

    def judge(statistics: Sequence[Any], ops: dict[str, str]) -> None:
        proof.conclude(
            job,
            site.request.model_dir,
            step_statistics.judge(statistics, ops, plan.mesh, devices, held),
        )

    session = None if options.tpu else _session(devices)
    with compat.estimators_with([hooks.TraceHook(judge), *more_hooks], session):
        mtf_utils.run(
            tpu_job_name=config.request.tpu_job_name,
            tpu=options.tpu,
            gcp_project=options.gcp_project,
            tpu_zone=options.tpu_zone,
            model_dir=site.directory.path,
        )
