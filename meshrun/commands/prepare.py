"""`meshrun prepare`: writes a job with every program that it will need."""

import dataclasses
from collections.abc import Iterator

from meshrun.commands import requests
from meshrun.data.objectives import objectives
from meshrun.errors import UsageError
from meshrun.inference import program_kinds
from meshrun.inference.decoding import shapes
from meshrun.io import console
from meshrun.job import job_files
from meshrun.job.spec import InferenceSpec, Job, Program, ProgramKind, ProgramRequest
from meshrun.launch import route
from meshrun.launch.builder import LazyBuilder
from meshrun.layout.batching import USUAL_LENGTH, round_up, rows_at
from meshrun.layout.tensors import feature_lengths
from meshrun.settings import Request


def run(flags: requests.Flags) -> None:
    folder = flags.job_dir
    job_files.check_destination(folder)
    with route.launch(dataclasses.replace(requests.training(flags), runs_later=True)) as site:
        job = _with_programs(route.get_job(site), site.builder, site.request)
    job_files.save(job, folder)
    size = sum(len(program.module.content) for program in job.programs)
    console.say(
        f"Wrote the job to {folder}: {console.counted(len(job.programs), 'program')}, "
        f"{console.size(size)}. To run it: meshrun train --job {folder} --model_dir DIR"
    )
    if job.needs_tensorflow:
        console.notice(f"Running it needs all of meshrun, since {job.needs_tensorflow}.")


def _with_programs(job: Job, builder: LazyBuilder, request: Request) -> Job:
    from meshrun.runtime.xla.placed_job import find_program
    from meshrun.telemetry import plan_table
    from meshrun.training import memory, plain_fallback

    assert job.inference is not None
    if job.settings.launch.engine == "estimator":
        raise UsageError("A job runs on the XLA engine. Drop --engine=estimator.")
    memory.check_estimate(job)
    steps = f"{job.training_spec.first_step:,} to {job.training_spec.last_step:,}"
    plan_table.show(job, plan_table.training_rows(job) | {"steps": steps})
    console.say("Building the programs...")
    programs: dict[ProgramRequest, Program] = {}
    fallbacks = [plain_fallback.with_plain_attention(job)] if job.plan.forms.fused_attention else []
    for each in [job, *fallbacks]:
        for needed in [each.train_request(), *_for_validation(each)]:
            programs[needed] = programs.get(needed) or find_program(job, needed, builder)
    try:
        for each in [] if job.needs_tensorflow else [job, job.with_unfused_inference()]:
            for wanted in _for_texts(each, job.inference):
                programs[wanted] = programs.get(wanted) or find_program(job, wanted, builder)
    except UsageError as error:
        console.warn(f"The job will train, but cannot predict or score. {error}")
    # The hosts of this launch are not those of the next. Rehearsed CPU devices are part of the job.
    settings = job.settings.updated(coordinator_address=None, num_processes=None, process_id=None)
    if request.target and job.target.platform == "cpu":
        settings = settings.updated(cpu_devices=job.target.count)
    return dataclasses.replace(
        job,
        settings=settings,
        programs=tuple(programs.values()),
        command=tuple(request.command),
    )


def _for_validation(job: Job) -> Iterator[ProgramRequest]:
    training = job.training_spec
    if objectives.named(training.objective).reads_text:  # `meshrun eval` uses this too.
        yield _request(job, program_kinds.perplexity(training.features), training.lengths)
    elif training.validation and not job.needs_tensorflow:
        yield from _for_texts(job, training.validation, validates=True)


def _for_texts(job: Job, spec: InferenceSpec, validates: bool = False) -> Iterator[ProgramRequest]:
    """Yields programs for training's lengths, which are quickest, usual ones, and the limits."""
    assert spec.search is not None
    limits, plan = spec.lengths, job.plan
    trained = {name: min(n, job.training_spec.lengths.get(name, n)) for name, n in limits.items()}
    usual = {name: min(n, max(trained[name], USUAL_LENGTH)) for name, n in limits.items()}
    decoding = program_kinds.decoding(job.model, spec)
    kinds = [
        *([] if spec.own_loop else [decoding, program_kinds.first_try(decoding, spec.search)]),
        program_kinds.scoring(job.model),
        program_kinds.scoring(job.model, spec.has_predict_fn and not validates),
    ]
    for kind in filter(None, kinds):
        if not kind.rows_are_independent or job.has_experts:
            yield _request(job, kind, limits)
            continue
        for lengths in (trained, usual, limits):
            length = max(lengths[name] for name in kind.features)
            rows = rows_at(length, plan.microbatch_size, plan.mesh.replicas, 2)
            yield dataclasses.replace(_request(job, kind, lengths), rows=rows)
    if spec.own_loop:
        yield from _for_own_loop(job, spec, trained["inputs"], usual["inputs"], not validates)


def _for_own_loop(
    job: Job, spec: InferenceSpec, trained: int, usual: int, with_wide_step: bool
) -> Iterator[ProgramRequest]:
    """Yields encoders and steps. The wide step lets a host with jax alone choose its beams."""
    assert spec.search is not None
    most, beams = spec.search.max_length, spec.search.beam_size
    short = most if most <= 2 * shapes.SMALLEST_CACHE else shapes.SMALLEST_CACHE
    smallest = shapes.room(trained, spec.lengths["inputs"]), short
    larger = [(usual, most), (spec.lengths["inputs"], most)]
    widths = {beams: [smallest, *larger]}
    if with_wide_step and beams < shapes.WIDE_BEAMS:
        widths[shapes.WIDE_BEAMS] = larger
    for width, rooms in widths.items():
        for inputs, outputs in rooms:
            # A wider step has fewer slots, so that its caches take about the same memory.
            slots = max(1, shapes.most_slots(job, inputs) * beams // width)
            shape = shapes.Shape(inputs, outputs, round_up(slots, job.plan.mesh.replicas), width)
            yield shape.encoder(job)
            yield shape.step(job)


def _request(job: Job, kind: ProgramKind, lengths: dict[str, int]) -> ProgramRequest:
    dims = tuple(feature_lengths(kind.features, lengths).items())
    return job.request(kind, job.plan.microbatch_size, dims)
