"""LoRA adapters in PEFT's format, read and written."""

import hashlib
import math
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import safetensors

from meshrun.checkpoints import Weights, adapters, digests
from meshrun.checkpoints.adapters import DOWN, ROW_GAIN, ROWS, UP, Adapted, AdapterRecord
from meshrun.data.tokenizers.token_ids import check_id
from meshrun.errors import UsageError, blame_input
from meshrun.io import console, storage
from meshrun.job.special_ids import SpecialIds
from meshrun.models import hub, huggingface, huggingface_weights
from meshrun.models.huggingface import EMBEDDING, LOGITS
from meshrun.models.huggingface_export import NOT_A_T5, key_of

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
_BASE_RECORD = "meshrun_base.json"  # Its own file, as PEFT warns of unknown keys.
_KEY = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_PREFIX = "base_model.model."
_TOKENS = "trainable_token_indices"
_ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"
# The modules that can hold new tokens' rows. Transformers 4 ties none of a T5 1.1's.
_TABLES = {
    "shared": EMBEDDING,
    "encoder.embed_tokens": EMBEDDING,
    "decoder.embed_tokens": EMBEDDING,
    "lm_head": LOGITS,
}
# These are applied here, or leave an adapter's result as it is. PEFT goes on gaining variants, so
# any other setting that is switched on is refused.
_KNOWN_SETTINGS = (
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "bias", "init_lora_weights", "peft_type"),
    *("base_model_name_or_path", "revision", _TOKENS, "target_modules", "exclude_modules"),
    *("layers_to_transform", "layers_pattern", "task_type", "inference_mode", "auto_mapping"),
    *("peft_version", "runtime_config", "megatron_core", "qalora_group_size", "eva_config"),
    *("fan_in_fan_out", "merge_weights", "ensure_weight_tying"),
)
# Other initializations change the base too, and the folder does not hold the changed base.
_SUPPORTED_INITS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_ADVICE = "Merge it in PEFT with merge_and_unload, and give the merged model to meshrun."


class PeftAdapters:
    step = 0

    def __init__(self, folder: str, name: str) -> None:
        self.folder = folder
        self.name = name
        self._config = storage.read_json(os.path.join(folder, CONFIG))
        self._check_variant()
        path = os.path.join(folder, WEIGHTS)
        if not storage.is_file(path):
            raise UsageError(f"{name} has no {WEIGHTS}. Load it in PEFT, and save it again.")
        content = storage.read_bytes(path)
        self.identity = hashlib.sha256(content).hexdigest()
        with blame_input(f"Cannot read the adapters of {name}", "Download or copy it again."):
            tensors = safetensors.deserialize(content)
        arrays = {key: _as_array(tensor) for key, tensor in tensors}
        with blame_input(f"{name} has {_TOKENS} that meshrun cannot apply", _ADVICE):
            self._token_ids, rows = _take_rows(arrays, self._config.get(_TOKENS) or {})
        self._arrays = {self._variable(key): array.T for key, array in arrays.items()} | rows
        self.shapes = {variable: array.shape for variable, array in self._arrays.items()}

    def read(self, variable: str) -> np.ndarray:
        return self._arrays[variable]

    @property
    def record(self) -> AdapterRecord:
        with blame_input(f"{self.name} lacks a setting in its {CONFIG}"):
            rank, alpha = int(self._config["r"]), float(self._config["lora_alpha"])
        if self._config.get("use_rslora"):  # It scales by alpha over the root of the rank.
            alpha *= math.sqrt(rank)
        path = os.path.join(self.folder, _BASE_RECORD)
        identity = storage.read_json(path).get("identity") if storage.is_file(path) else None
        base, dropout = map(self._config.get, ("base_model_name_or_path", "lora_dropout"))
        if base and (revision := self._config.get("revision")) and not storage.exists(base):
            base = f"{base}@{revision}"
        return AdapterRecord(base, identity, rank, alpha, dropout or 0.0, self._token_ids)

    @property
    def settings(self) -> dict[str, Any]:
        """The settings with which to go on training these adapters."""
        modules = sorted(m.removesuffix("/kernel") for m in adapters.adapted_matrices(self.shapes))
        named = self._config.get("target_modules")
        skips_some = any(map(self._config.get, ("layers_to_transform", "exclude_modules")))
        ends = {module.rpartition("/")[2] for module in modules}
        if isinstance(named, list) and set(named) == ends and not skips_some:
            modules = sorted(ends)
        return {
            "lora_rank": self.record.rank,
            "lora_alpha": self.record.alpha,
            "lora_targets": ",".join(modules),
            "lora_dropout": self.record.dropout,
        }

    def _check_variant(self) -> None:
        config = self._config
        used = [name for name, value in config.items() if value and name not in _KNOWN_SETTINGS]
        used += ["bias"] if config.get("bias", "none") != "none" else []
        start = config.get("init_lora_weights", True)
        used += [] if str(start).lower() in _SUPPORTED_INITS else [f"the start {start}"]
        if config.get("peft_type", "LORA") != "LORA":
            used = [str(config["peft_type"])]
        if used:
            raise UsageError(
                f"{self.name} uses {console.listed(used)}, and meshrun reads plain LoRA. {_ADVICE}"
            )

    def _variable(self, key: str) -> str:
        match = _KEY.fullmatch(key)
        matrix = match and huggingface.variable_name(f"{match[1]}.weight")
        if not (match and matrix):
            raise UsageError(f"{self.name} holds {key}, which is no T5 matrix's adapter. {_ADVICE}")
        return f"{matrix}/{DOWN if match[2] == 'A' else UP}"


def _take_rows(
    arrays: dict[str, np.ndarray], indices: Any
) -> tuple[list[int], dict[str, np.ndarray]]:
    """Takes trained tokens' rows out of `arrays`. Returns their ids, and each table's variable."""
    if not indices:
        return [], {}
    indices = indices if isinstance(indices, dict) else {"shared": indices}
    ids = sorted(indices.get("shared", ()))
    if not indices.keys() <= _TABLES.keys() or any(sorted(one) != ids for one in indices.values()):
        raise ValueError("they are not the same tokens in the shared embedding and elsewhere")
    for number in (ids[0], ids[-1]):
        check_id("a trained token", number)
    stored = {name: arrays.pop(f"{_PREFIX}{name}{_ROWS_SUFFIX}", None) for name in _TABLES}
    found: dict[str, np.ndarray] = {}
    for module, rows in stored.items():
        if rows is not None and module in indices:  # PEFT stores none for a module that it tied.
            rows = rows[np.argsort(indices[module])] / np.float32(ROW_GAIN)
            if not np.array_equal(found.setdefault(f"{_TABLES[module]}/{ROWS}", rows), rows):
                raise ValueError("the encoder's rows are not the decoder's")
    if f"{EMBEDDING}/{ROWS}" not in found:
        raise ValueError("the embedding's rows are absent")
    return ids, found


def _token_indices(model: Adapted, special: SpecialIds) -> dict[str, list[int]]:
    """Returns the ids that each module has trained rows for. PEFT ties the rest to `shared`."""
    ids = sorted(model.record.token_ids)
    if not (ids and LOGITS in model.shapes):
        return {"shared": ids} if ids else {}
    # Transformers 5 calls every T5 tied, and PEFT then keeps the output layer apart only if its
    # list differs. So that one is reversed, and a lone token is joined by an untrained row.
    ids = ids if len(ids) > 1 else [min(set(range(ids[0])) - special.moves.keys()), *ids]
    return dict.fromkeys(_TABLES, ids) | {"lm_head": ids[::-1]}


def check_numbering(ids: SpecialIds, variables: Iterable[str], token_ids: Iterable[int]) -> None:
    """Refuses adapters that have rows for the special tokens which meshrun numbers otherwise."""
    if ids.moves and (f"{LOGITS}/{UP}" in variables or ids.moves.keys() & token_ids):
        raise UsageError(
            "With this model's special ids, adapters of lm_head or of those tokens cannot pass "
            "between PEFT and meshrun. Merge them, and use the whole model."
        )


def check_head(base: Weights, variables: Iterable[str]) -> None:
    """Refuses adapters for a head that loading rescaled, since PEFT's are in other units."""
    is_rescaled = isinstance(base, huggingface.HuggingFaceModel) and base.rescales_head
    if is_rescaled and any(name.startswith(LOGITS) for name in variables):
        raise UsageError(
            f"{base.name} calls its lm_head tied though it differs, so adapters of that layer "
            "cannot pass between PEFT and meshrun. Merge them, and use the whole model."
        )


def _as_array(tensor: Mapping[str, Any]) -> np.ndarray:
    import ml_dtypes  # safetensors reads bfloat16 from a file, but not from bytes.

    dtype = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F64": np.float64}
    values = np.frombuffer(tensor["data"], dtype.get(tensor["dtype"], np.float32))
    return values.astype(np.float32).reshape(tensor["shape"])


def write(folder: str, model: Adapted, special: SpecialIds) -> None:
    """Writes the model's adapters as a folder that PEFT loads."""
    modules = {}
    for matrix in adapters.adapted_matrices(model.adapters.shapes):
        if model.record.token_ids and matrix == LOGITS:
            raise UsageError(
                "PEFT cannot hold both an adapter and new tokens' rows for the output layer. "
                "Export with --format=huggingface."
            )
        if (key := key_of(matrix)) is None:
            raise UsageError(NOT_A_T5)
        modules[matrix] = key.removesuffix(".weight")
    tensors = {
        f"{_PREFIX}{module}.lora_{letter}.weight": model.adapters.read(f"{matrix}/{half}").T
        for matrix, module in modules.items()
        for letter, half in (("A", DOWN), ("B", UP))
    }
    check_head(model.base, model.adapters.shapes)
    check_numbering(special, model.adapters.shapes, model.record.token_ids)
    indices = _token_indices(model, special)
    for module, ids in indices.items():
        table = model.read(_TABLES[module])
        rows = (table if _TABLES[module] == EMBEDDING else table.T)[ids]
        tensors[f"{_PREFIX}{module}{_ROWS_SUFFIX}"] = rows
    huggingface_weights.write(os.path.join(folder, WEIGHTS), tensors)
    is_huggingface = isinstance(model.base, huggingface.HuggingFaceModel)
    if is_huggingface:
        storage.write_json(os.path.join(folder, _BASE_RECORD), {"identity": digests.of(model.base)})
    else:
        console.notice(
            f"PEFT cannot read the base, {model.base.name}. Export that with --format=huggingface."
        )
    ends = {module.rpartition(".")[2] for module in modules.values()}
    others = (key_of(name) or "" for name in model.shapes.keys() - modules.keys())
    ends_suffice = not any(key.endswith(tuple(f".{e}.weight" for e in ends)) for key in others)
    # An export is for sharing, so it names a base on the hub and never a path.
    base = model.record.base or ""
    is_on_hub = is_huggingface and storage.is_local(base) and not os.path.isabs(base)
    repository, revision = hub.split_revision(base if is_on_hub else "")
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM",
        "base_model_name_or_path": repository or None,
        "revision": revision,
        "r": model.record.rank,
        "lora_alpha": model.record.alpha,
        "lora_dropout": model.record.dropout,
        "target_modules": sorted(ends if ends_suffice else modules.values()),
        "inference_mode": True,
        _TOKENS: indices or None,
    }
    storage.write_json(os.path.join(folder, CONFIG), config)
