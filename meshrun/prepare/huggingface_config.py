"""Finds the Transformers config that is the same model as gin's."""

import dataclasses
from typing import Any

from meshrun.config import gin_files
from meshrun.data.tokenizers import Vocabularies
from meshrun.graph import inference
from meshrun.graph.model import Model
from meshrun.graph.summary import GraphSummary, summarize_graph
from meshrun.job.spec import ExportSpec, ModelSpec
from meshrun.job.special_ids import T5_IDS, SpecialIds
from meshrun.layout import Precision
from meshrun.models import huggingface, huggingface_export
from meshrun.models.family import MESH_TFS_MAX_DISTANCE
from meshrun.models.token_config import TokenIds
from meshrun.prepare.configure import Config
from meshrun.settings import CHOSEN, Assignment, Macro


def describe(config: Config, model: ModelSpec, vocabularies: Vocabularies) -> ExportSpec:
    model = dataclasses.replace(model, precision=Precision(), new_token_ids=())
    graph = _logits(model)
    is_t5 = vocabularies.is_shared and all(map(huggingface_export.key_of, graph.variables))
    ids = vocabularies.targets.spec.special_ids if vocabularies.targets.spec else T5_IDS
    return ExportSpec(graph.variables, _equal_config(config, model, graph, ids) if is_t5 else None)


def _equal_config(
    config: Config, model: ModelSpec, graph: GraphSummary, ids: SpecialIds
) -> dict[str, Any] | None:
    """Returns the config whose graph is this one. Equal variables alone would not prove that."""
    peek = config.bindings.peek
    epsilon = peek("encoder/sublayer_rms_norm.epsilon") or peek("sublayer_rms_norm.epsilon") or 1e-6
    stated = {
        "dropout_rate": peek("dropout_rate") or 0.0,
        "layer_norm_epsilon": epsilon,
        "relative_attention_max_distance": peek(huggingface.MAX_DISTANCE) or MESH_TFS_MAX_DISTANCE,
        **TokenIds(ids, *ids.to_own([peek(huggingface.START_ID) or 0])).as_config,
    }
    for candidate in huggingface_export.configs_for(graph.variables, stated):
        plain = huggingface.bindings_for(candidate, Macro).items()
        with gin_files.scratch_config(Assignment(name, value, CHOSEN) for name, value in plain):
            if _logits(model).fingerprint() == graph.fingerprint():
                return candidate
    return None


def _logits(model: ModelSpec) -> GraphSummary:
    lengths = {"targets": 2} if model.model_type == "lm" else {"inputs": 2, "targets": 2}
    return summarize_graph(inference.logits(Model.of(model), 1, lengths))
