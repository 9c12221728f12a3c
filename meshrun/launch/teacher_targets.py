"""Has the teacher write a target for each training input that lacks one, before the run begins.

The texts go into the model directory a part at a time, so a resumed run has the same data, and an
interrupted launch loses one part at most.
"""

import contextlib
import dataclasses
import gc
import hashlib
import itertools
import json
import os
import shlex
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from meshrun.checkpoints import Weights
from meshrun.checkpoints.directory import DATA_FOLDER
from meshrun.cluster import hosts
from meshrun.config.resolve import Resolved
from meshrun.data.batches.row_shapes import USUAL_LIMIT
from meshrun.data.objectives import objectives
from meshrun.data.readers import ReadOptions, first_look, parallel, text_lines
from meshrun.data.readers.pairs import ExampleReader
from meshrun.data.readers.record import NO_TARGET
from meshrun.data.tokenizers import EOS
from meshrun.errors import UsageError
from meshrun.inference.progress import Progress
from meshrun.io import cache, console, storage
from meshrun.layout import gpu_options
from meshrun.libraries import versions
from meshrun.models import locate, teachers, vocabulary_files
from meshrun.settings import CHOSEN, FIELDS, PREFIX, Assignment, Request, Settings
from meshrun.settings.statements import is_plain, last_assignment, last_value

if TYPE_CHECKING:
    from meshrun.inference.text_model import TextModel
    from meshrun.inference.trained_model import TrainedModel

OpenModel = Callable[[Request], contextlib.AbstractContextManager["TrainedModel"]]
PART_INPUTS = 4096
_OF_TRAINING_ALONE = ("recompute", "shard_state", "engine")


class _File(NamedTuple):
    path: str
    gaps: int  # How many of its inputs lack a target.
    folder: str

    @property
    def parts_written(self) -> int:
        return len(parallel.parts_in(self.folder))

    @property
    def gaps_left(self) -> int:
        return max(0, self.gaps - self.parts_written * PART_INPUTS)


def complete(resolved: Resolved, open_model: OpenModel) -> Resolved:
    """Writes the targets that are still missing, and returns a request that says where they are."""
    request, settings = resolved.request, resolved.settings
    model_type = last_value(resolved.statements, "run.model_type")
    if not (request.trains and settings.run.teacher and resolved.trains_on_files):
        return resolved
    is_at_hand = request.needs_weights or all(map(storage.exists, settings.run.train_file))
    if not is_at_hand or objectives.chosen(settings, model_type).reads_text:
        return resolved
    with console.muted():
        settings = first_look.with_known_templates(settings.run.train_file, settings)
        paths = text_lines.expand(settings.run.train_file)
    options = ReadOptions.of(settings)
    counts = [_count_gaps(path, options) for path in paths]
    if not any(counts):
        return resolved
    if request.runs_later:
        raise _write_them_first(next(itertools.compress(paths, counts)), str(settings.run.teacher))
    with teachers.blame(str(settings.run.teacher)):
        weights = teachers.open_weights(str(settings.run.teacher))
    files = [
        _File(path, count, _folder(str(request.model_dir), path, settings, weights))
        for path, count in zip(paths, counts, strict=True)
    ]
    if any(file.gaps_left for file in files):
        _write(files, resolved, settings, weights, open_model)
        gc.collect()  # Its weights leave the devices before training's arrive.
    folders = [file.folder for file in files]
    return dataclasses.replace(
        resolved,
        settings=resolved.settings.updated(teacher_targets=tuple(folders)),
        statements=[*resolved.statements, Assignment(f"{PREFIX}teacher_targets", folders, CHOSEN)],
    )


def _inputs_without_targets(path: str, options: ReadOptions) -> Iterator[str]:
    return (one.input for one in ExampleReader(options).with_gaps(path) if one.target is NO_TARGET)


def _count_gaps(path: str, options: ReadOptions) -> int:
    def count() -> bytes:
        return b"%d" % sum(1 for _ in _inputs_without_targets(path, options))

    key = [versions.code_digest(), path, parallel.content_id([path], options), options]
    return int(cache.get_or_make("gaps", ascii(key), count))


def _folder(model_dir: str, path: str, settings: Settings, teacher: Weights) -> str:
    """Returns a folder that is named for the file's content, how it is read, and the teacher."""
    options = ReadOptions.of(settings)
    stated = (field.name for field in dataclasses.fields(options) if field.repr)
    reading = {name: settings[name] for name in stated if settings[name] != FIELDS[name].default}
    recipe = [parallel.content_id([path], options), reading, teacher.identity]
    digest = hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()[:16]
    return storage.absolute(os.path.join(model_dir, DATA_FOLDER, f"teacher-{digest}"))


def _write(
    files: list[_File],
    resolved: Resolved,
    settings: Settings,
    teacher: Weights,
    open_model: OpenModel,
) -> None:
    request = _request_to_predict(resolved, settings, teacher)
    with console.muted():  # Mistakes show before the slow part.
        first_look.check_files(settings.run.eval_file, settings, are_pairs=True)
    storage.check_writable(str(resolved.request.model_dir))
    total, dropped = sum(file.gaps_left for file in files), 0
    console.say(f"Writing the teacher's targets for {console.counted(total, 'input')}.")
    # The runtime starts here, and training goes on with it.
    with (
        gpu_options.whole_cards(),
        open_model(request) as trained,
        Progress("target", total) as progress,
    ):
        trained.model.runner.use(next(trained.checkpoints).weights)
        console.say(f"Decoding: {trained.model.search}")
        for file in files:
            first = hosts.from_first(file.parts_written)
            inputs = _inputs_without_targets(file.path, ReadOptions.of(settings))
            inputs = itertools.islice(inputs, first * PART_INPUTS, None)
            for number in range(first, -(-file.gaps // PART_INPUTS)):
                texts = list(itertools.islice(inputs, PART_INPUTS))
                written = _targets(trained.model, texts, progress)
                dropped += written.count(None)
                if hosts.is_first():
                    part = os.path.join(file.folder, f"{number:08d}{parallel.PART_SUFFIX}")
                    storage.write_json(part, written)
        hosts.gather(None)  # No host may read before the last part is there.
    if dropped:
        console.notice(
            f"Leaving out {console.counted(dropped, 'input')} for which the teacher wrote an "
            f"unknown token, or did not end within {trained.model.search.max_length} tokens."
        )


def _request_to_predict(resolved: Resolved, settings: Settings, teacher: Weights) -> Request:
    """Returns a request for the teacher on the run's devices, once its vocabulary is checked."""
    of_devices = [name for name, field in FIELDS.items() if field.group == "devices"]
    given = {name: settings[name] for name in of_devices if name not in _OF_TRAINING_ALONE}
    given |= {
        "input_sequence_length": settings.run.input_sequence_length,
        "max_decode_length": max(settings.run.target_sequence_length or 0, USUAL_LIMIT),
        "seed": settings.run.seed,
    }
    named, start = settings.launch.vocabulary, resolved.request.pretrained
    with console.muted():
        student = locate.open_weights(start, False, settings.launch.lora_base) if start else None
        own = vocabulary_files.of_weights(teacher)
        students = vocabulary_files.of_weights(student) if student and not named else None
        if named:
            students = vocabulary_files.named(named, settings.launch.extra_ids, student)
    if own and students:
        teachers.require_same_vocabulary(teacher.name, own, students)
    elif not own:
        given["vocabulary"] = named or (student and student.folder)
        given["extra_ids"] = settings.launch.extra_ids
    given = {name: value for name, value in given.items() if value != FIELDS[name].default}
    request = teachers.request_to_use(resolved.request, teacher.name, "predict")
    devices = last_assignment(resolved.statements, "run.mesh_devices")
    bindings = [devices] if devices and devices.origin.is_users and is_plain(devices.value) else []
    return dataclasses.replace(request, settings=given, bindings=bindings)


def _targets(model: "TextModel", texts: list[str], progress: Progress) -> list[str | None]:
    """Returns the predictions, with None for each that is not fit to learn from."""
    words, inputs = model.vocabularies.targets, model.encode("inputs", texts)
    found = (beams[0].ids for beams in model.decode(inputs, on_end=progress.add))
    return [
        words.decode(ids).strip() if EOS in ids and words.unk_id not in ids else None
        for ids in found
    ]


def _write_them_first(path: str, teacher: str) -> UsageError:
    command = ["meshrun", "predict", f"--pretrained={teacher}", f"--input_file={path}"]
    return UsageError(
        f"{path} has inputs without targets, and the rows' lengths depend on those. Write them "
        f"first, with `{shlex.join(command)} --output_file=targets.txt` and any --input_template, "
        "and give that file as --target_file."
    )
