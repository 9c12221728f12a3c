"""LoRA adapters in PEFT's format, read and written."""

import hashlib
import math
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from meshrun import console, storage
from meshrun.checkpoints import adapters, digests, huggingface
from meshrun.checkpoints.adapters import DOWN, UP, Adapted, AdapterRecord
from meshrun.checkpoints.huggingface_export import NOT_A_T5, key_of
from meshrun.errors import UsageError, blame_input

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
_BASE_RECORD = "meshrun_base.json"  # Apart, since PEFT warns of keys that it does not know.
_KEY = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_PREFIX = "base_model.model."
# Each of these makes an adapter compute something else than `x @ down @ up`.
_VARIANTS = (
    *("use_dora", "use_qalora", "lora_bias", "rank_pattern", "alpha_pattern", "modules_to_save"),
    *("layer_replication", "trainable_token_indices", "alora_invocation_tokens", "arrow_config"),
    "target_parameters",
)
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
        self._arrays = {self._variable(key): _as_array(tensor).T for key, tensor in tensors}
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
        return AdapterRecord(base, identity, rank, alpha, dropout or 0.0)

    @property
    def settings(self) -> dict[str, Any]:
        """Those that go on training these adapters."""
        modules = sorted(_modules(self.shapes))
        named = self._config.get("target_modules")
        is_narrowed = any(self._config.get(n) for n in ("layers_to_transform", "exclude_modules"))
        ends = {module.rpartition("/")[2] for module in modules}
        if isinstance(named, list) and set(named) == ends and not is_narrowed:
            modules = sorted(ends)
        return {
            "lora_rank": self.record.rank,
            "lora_alpha": self.record.alpha,
            "lora_targets": ",".join(modules),
            "lora_dropout": self.record.dropout,
        }

    def _check_variant(self) -> None:
        config = self._config
        used = [name for name in _VARIANTS if config.get(name)]
        used += ["bias"] if config.get("bias", "none") != "none" else []
        # These start from a changed base, which the folder does not hold.
        start = str(config.get("init_lora_weights"))
        used += [start] if start.startswith(("pissa", "olora", "corda", "loftq")) else []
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


def _as_array(tensor: Mapping[str, Any]) -> np.ndarray:
    import ml_dtypes  # safetensors reads bfloat16 from a file, but not from bytes.

    dtype = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F64": np.float64}
    values = np.frombuffer(tensor["data"], dtype.get(tensor["dtype"], np.float32))
    return values.astype(np.float32).reshape(tensor["shape"])


def _modules(variables: Mapping[str, Any]) -> list[str]:
    return [name.removesuffix("/kernel") for name in adapters.adapted_matrices(variables)]


def write(folder: str, model: Adapted) -> None:
    modules = {}
    for matrix in adapters.adapted_matrices(model.adapters.shapes):
        if (key := key_of(matrix)) is None:
            raise UsageError(NOT_A_T5)
        modules[matrix] = key.removesuffix(".weight")
    tensors = {
        f"{_PREFIX}{module}.lora_{letter}.weight": np.ascontiguousarray(
            model.adapters.read(f"{matrix}/{half}").T, np.float32
        )
        for matrix, module in modules.items()
        for letter, half in (("A", DOWN), ("B", UP))
    }
    content = safetensors.numpy.save(tensors, metadata={"format": "pt"})
    storage.write(os.path.join(folder, WEIGHTS), content)
    is_huggingface = isinstance(model.base, huggingface.HuggingFaceModel)
    if is_huggingface:
        storage.write_json(os.path.join(folder, _BASE_RECORD), {"identity": digests.of(model.base)})
    else:
        console.notice(
            f"PEFT cannot read the base, {model.base.name}. Export that with --format=huggingface."
        )
    ends = {module.rpartition(".")[2] for module in modules.values()}
    others = (key_of(name) or "" for name in model.shapes.keys() - modules.keys())
    ends_say_it = not any(key.endswith(tuple(f".{e}.weight" for e in ends)) for key in others)
    # An export is for sharing, so it names a base on the hub and never a path.
    base = model.record.base or ""
    is_on_hub = is_huggingface and storage.is_local(base) and not os.path.isabs(base)
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM",
        "base_model_name_or_path": base if is_on_hub and base else None,
        "r": model.record.rank,
        "lora_alpha": model.record.alpha,
        "lora_dropout": model.record.dropout,
        "target_modules": sorted(ends if ends_say_it else modules.values()),
        "inference_mode": True,
    }
    storage.write_json(os.path.join(folder, CONFIG), config)
