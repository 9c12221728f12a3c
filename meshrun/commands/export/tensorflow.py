"""Writes the formats that need TensorFlow: a SavedModel, and the original's model directory."""

import numpy as np

from meshrun.checkpoints import OPERATIVE_CONFIG, STEP, Adapted, ModelDirectory, stores
from meshrun.commands.export.command import Export
from meshrun.commands.export.comparison import NotComparedError, Source
from meshrun.graph import inference
from meshrun.graph.model import Model
from meshrun.graph.serving import saved_model
from meshrun.graph.summary import summarize_graph
from meshrun.graph.tasks.seqio_vocabulary import for_serving
from meshrun.inference import program_kinds
from meshrun.io import console, storage
from meshrun.libraries.compat import tf
from meshrun.models import vocabulary_files
from meshrun.models.huggingface import HuggingFaceModel
from meshrun.prepare.configure import Config
from meshrun.prepare.vocabulary_choice import TRIMMED_TABLE
from meshrun.settings import saved_config

_DEFAULT_ROWS = 8


def bundle(export: Export) -> None:
    """Writes a model directory as the original does, with the optimizer's slots."""
    stored, directory = export.checkpoint.weights, ModelDirectory(export.folder)
    exported = export.weights
    arrays = {name: exported.read(name) for name in exported.shapes if name != STEP}
    if isinstance(stored, HuggingFaceModel | Adapted):
        arrays = {name: np.asarray(value, np.float32) for name, value in arrays.items()}
    directory.save_bundle(export.checkpoint.step, arrays, record=None)
    # The original takes bfloat16 for the stored type unless it is told.
    dtype = {"get_variable_dtype.master_dtype": next(a.dtype.name for a in arrays.values())}
    text = ModelDirectory(stored.folder).config_text(stores.step_of(stored.name))
    text = text or saved_config.with_values(
        export.job.config_text, dtype, ["run.export_checkpoint_step"]
    )
    if isinstance(stored, Adapted):
        text = saved_config.with_values(text, {"meshrun/lora_rank": 0, **dtype})
    if export.job.model.kept_token_ids:
        text = saved_config.with_values(text, TRIMMED_TABLE)
    storage.write(directory.file(OPERATIVE_CONFIG), saved_config.without_paths(text))
    if export.job.vocabularies:
        vocabulary_files.save(export.job.vocabularies, export.folder)


def saved(export: Export) -> None:
    """Writes a SavedModel that predicts or, if the job has no search, one that scores."""
    job, folder, preparer = export.job, export.folder, export.site.builder.preparer
    config, model, spec = preparer.config_of(job), job.model, job.inference
    assert spec is not None
    kind, cuts = program_kinds.scoring(model, spec.has_predict_fn), spec.cuts
    if spec.search:
        kind = program_kinds.decoding(model, spec)
        cuts += ("outputs",) if spec.search.cuts_at_limit else ()
        console.say(f"Decoding: {spec.search}")
    predict_fn = config.values.function("run.predict_fn")
    graph = summarize_graph(
        inference.of_kind(kind, Model.of(model), _rows(config), spec.lengths, predict_fn)
    )
    weights = export.values(graph.variables)
    words = {name: for_serving(one) for name, one in preparer.vocabularies(job)._asdict().items()}
    with storage.staged_folder(folder) as local:  # TensorFlow has no s3://.
        saved_model.save(local, graph, weights, words, model.model_type != "lm", cuts)


def compare_saved(export: Export, source: Source) -> str:
    search = export.job.inference and export.job.inference.search
    if search and search.temperature:
        raise NotComparedError("it samples")
    if not search and export.job.model.model_type == "lm":
        raise NotComparedError("it scores whole texts, and meshrun what follows an input")
    loaded = tf.saved_model.load(export.folder)
    serve = loaded.signatures["serving_default"]
    found = serve(**dict.fromkeys(serve.structured_input_signature[1], tf.constant(source.texts)))
    if not search:
        return source.against_scores("TensorFlow", found["scores"].numpy())
    texts = [text.decode(errors="ignore") for text in found["outputs"].numpy()]
    return source.against_texts("TensorFlow", texts)


def compare_bundle(export: Export, source: Source) -> str:
    """The original needs an older TensorFlow, so meshrun reads the bundle back."""
    written = ModelDirectory(export.folder).checkpoint(export.checkpoint.step)
    return source.against_scores("meshrun", source.scores(written))


def _rows(config: Config) -> int:
    method, amount = config.values.batch_size
    is_users = config.bindings.origin("run.batch_size").is_users
    return amount if is_users and method.startswith("sequences") else _DEFAULT_ROWS
