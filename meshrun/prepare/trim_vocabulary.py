"""--trim_vocabulary: reads which tokens some files use, and drops the others."""

import itertools
from collections.abc import Iterator

from meshrun.config.inheritance import paths_in
from meshrun.data.objectives import objectives
from meshrun.data.readers import ReadOptions, first_look, parallel, text_lines
from meshrun.data.readers.columns import cells
from meshrun.data.readers.columns.templates import parse_labels
from meshrun.data.readers.formats.formats import has_table_name
from meshrun.data.readers.pairs import ExampleReader
from meshrun.data.tokenizers import Vocabularies, trimming
from meshrun.errors import UsageError
from meshrun.inference.windows import chunks
from meshrun.io import console
from meshrun.models import huggingface, huggingface_tokenizer
from meshrun.prepare.configure import Config
from meshrun.settings import TRAIN_FILE, fields

_TEXTS_AT_ONCE = 1024


def trim(config: Config, whole: Vocabularies, task: object, resumes: bool) -> Vocabularies:
    """Returns vocabularies for the named files and, in training, for the run's own too."""
    _check(config, whole, task)
    start = config.bindings.peek(huggingface.START_ID) or 0
    words, used = whole.targets, set(range(start + 1))  # So that it keeps its id.
    for texts in chunks(_texts(config), _TEXTS_AT_ONCE):
        used.update(itertools.chain.from_iterable(words.encode(texts)))
    kept = trimming.trimmed(words, used)
    if resumes:  # Tokens that it added since may leave it a little larger.
        if words.size - kept.size >= trimming.MULTIPLE:
            raise UsageError(
                f"{config.request.model_dir} holds a run whose vocabulary was not trimmed to these "
                "files. Leave out --trim_vocabulary to go on with it, or use a new --model_dir."
            )
        return whole
    console.say(f"Trimming the vocabulary from {words.size:,} tokens to {kept.size:,}.")
    return Vocabularies.shared(kept)


def rows_in(whole: Vocabularies, trimmed: Vocabularies) -> tuple[int, ...]:
    """Returns each trimmed token's id in the whole vocabulary, up to the first that was added."""
    before, after = (
        huggingface_tokenizer.token_names(one.spec, one.size) if one.spec else []
        for one in (whole.targets, trimmed.targets)
    )
    rest = enumerate(before)
    ids = (next((number for number, name in rest if name == wanted), -1) for wanted in after)
    return tuple(itertools.takewhile(lambda number: number >= 0, ids))


def _check(config: Config, whole: Vocabularies, task: object) -> None:
    if task:
        raise UsageError("--trim_vocabulary cannot change how a task tokenizes. Train on files.")
    if config.request.export_format == "peft" or (
        config.request.trains and config.settings.run.lora_rank
    ):
        raise UsageError(
            "LoRA's adapters need their base as it is stored. First export that with "
            "--trim_vocabulary and --format=huggingface, and then adapt the result."
        )
    if config.settings.launch.engine == "estimator" or config.has_teacher or not whole.is_shared:
        raise UsageError(
            "--trim_vocabulary needs the XLA engine, and a model with one vocabulary and no "
            "teacher. Leave the flag out."
        )
    trimming.check(whole.targets)


def _texts(config: Config) -> Iterator[str]:
    """Yields all that the model reads or writes of the files."""
    settings = config.settings
    named = [one for one in settings.launch.trim_vocabulary if one.lower() != fields.OWN_FILES]
    own = []
    if config.request.trains or len(named) < len(settings.launch.trim_vocabulary):
        own = [*paths_in(config.bindings.peek(TRAIN_FILE)), *settings.run.eval_file]
    if not (named or own):
        raise UsageError("--trim_vocabulary has no files to go by. Name one after the flag.")
    own_paths, paths = text_lines.expand(own), text_lines.expand([*own, *named])
    parallel.content_id(paths, ReadOptions.of(settings))  # So that a cached job sees changes.
    reads_text = objectives.chosen(settings, config.values.model_type).reads_text
    if not reads_text:
        settings = first_look.with_known_templates(list(filter(has_table_name, paths)), settings)
    options = ReadOptions.of(settings)
    reader, template = ExampleReader(options), options.template("input")
    for path in dict.fromkeys(paths):
        if reads_text:
            yield from (text for (text,) in reader.texts(path))
        elif path in own_paths or has_table_name(path):
            for text, target in reader.pairs(path):
                yield from (text, *cells.references(target))
        else:  # Its lines may be inputs or targets.
            for line in reader.lines(path):
                text = line.text.strip()
                yield text
                yield template.fill(dict.fromkeys(template.fields, text)) if template else ""
    yield from parse_labels(options.labels).values() if options.labels else ()
