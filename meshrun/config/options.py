"""meshrun's own settings. Each is a flag, `--seed=1`, and a gin macro, `meshrun/seed = 1`.

They are macros because the original ignores those, and so still reads our operative configs.
"""

import codecs
import dataclasses
import re
from typing import Any

from meshrun.errors import UsageError

PREFIX = "meshrun/"
_AUTO = ("auto", "yes", "no")


def _option(default: Any, kind: type, group: str, text: str, **rules: Any) -> Any:
    """Rules: `choices`, `least`, `most`, and `saved=False` for what belongs to one launch."""
    metadata = {"kind": kind, "group": group, "help": text, "saved": True, **rules}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Options:
    seed: int = _option(
        0, int, "run", "for weights, data order, dropout and sampling", least=0, most=2**31 - 1
    )
    vocabulary: str | None = _option(
        None, str, "run", "a SentencePiece file, a folder or hub name, or 'bytes'", saved=False
    )
    extra_ids: int | None = _option(
        None, int, "run", "sentinel ids to add to --vocabulary (default: 100)", least=0, saved=False
    )
    fitted_lengths: bool = _option(False, bool, "internal", "the lengths were fitted to a file")

    device: str = _option(
        "auto", str, "devices", "where to run", choices=("auto", "cpu", "gpu", "tpu"), saved=False
    )
    cpu_devices: int | None = _option(
        None, int, "devices", "split the CPU into N devices", least=1, most=1024, saved=False
    )
    placement: str = _option(
        "strict",
        str,
        "devices",
        "whether a placement problem stops the run",
        choices=("strict", "warn"),
        saved=False,
    )
    log_device_placement: bool = _option(
        False, bool, "devices", "list every variable's shards and every compiled op", saved=False
    )

    memory_limit: str | None = _option(
        None, str, "devices", "a budget for each device, such as 12GiB", saved=False
    )
    recompute: str = _option(
        "auto", str, "devices", "recompute activations to save memory", choices=_AUTO, saved=False
    )
    shard_state: str = _option(
        "auto",
        str,
        "devices",
        "split weights and slots over the batch axis",
        choices=_AUTO,
        saved=False,
    )
    engine: str = _option(
        "xla",
        str,
        "devices",
        "'estimator' needs TensorFlow 2.15",
        choices=("xla", "estimator"),
        saved=False,
    )
    coordinator_address: str | None = _option(
        None, str, "devices", "HOST:PORT of process 0, for several hosts", saved=False
    )
    num_processes: int | None = _option(
        None, int, "devices", "the number of hosts", least=1, saved=False
    )
    process_id: int | None = _option(
        None, int, "devices", "this host, from 0", least=0, saved=False
    )
    tpu: str | None = _option(None, str, "devices", "'local', or this TPU VM's name", saved=False)
    tpu_zone: str | None = _option(None, str, "devices", "the TPU's zone", saved=False)
    gcp_project: str | None = _option(None, str, "devices", "the TPU's project", saved=False)

    log_probs: bool = _option(
        False, bool, "predictions", "add each prediction's log-probability", saved=False
    )
    n_best: int = _option(1, int, "predictions", "keep this many beams", least=1, saved=False)
    num_samples: int = _option(
        1, int, "predictions", "samples for each input", least=1, saved=False
    )

    steps: int | None = _option(
        None, int, "training", "steps, counted from the pretrained checkpoint", least=1, saved=False
    )
    epochs: int | None = _option(None, int, "training", "passes over --train_file", least=1)
    log_every: int = _option(10, int, "training", "steps between lines of metrics", least=1)
    stall_seconds: float = _option(
        300.0,
        float,
        "training",
        "say what a run waits for after this long",
        least=0.01,
        saved=False,
    )
    objective: str | None = _option(
        None,
        str,
        "training",
        "what to learn from --train_file; all but 'pairs' read plain text",
        choices=("pairs", "span_corruption", "lm"),
    )
    noise_density: float = _option(
        0.15, float, "training", "share of tokens in corrupted spans", least=0.01, most=0.9
    )
    mean_noise_span_length: float = _option(3.0, float, "training", "in tokens", least=1)

    eval_file: str | None = _option(None, str, "validation", "held-out examples, like --train_file")
    validation_split: str = _option(
        "validation", str, "validation", "the task's split, if there is no --eval_file"
    )
    eval_every: int | None = _option(
        None, int, "validation", "steps between validations (default: a fifth of the run)", least=1
    )
    eval_examples: int = _option(1000, int, "validation", "the most to validate on", least=1)
    eval_metric: str = _option(
        "loss", str, "validation", "what counts as best: the lowest loss, or the highest of another"
    )
    keep_best: bool = _option(False, bool, "validation", "save and keep the best checkpoint")
    early_stopping: int | None = _option(
        None, int, "validation", "stop after this many validations with no improvement", least=1
    )
    profile_steps: str | None = _option(
        None, str, "profiling", "A:B traces the run's steps A to B", saved=False
    )

    input_column: str | None = _option(None, str, "files", "a name, or a number from 1")
    target_column: str | None = _option(None, str, "files", "a name, or a number from 1")
    header: str = _option("auto", str, "files", "whether a row names the columns", choices=_AUTO)
    quoting: str = _option(
        "auto", str, "files", "whether cells are quoted as in CSV", choices=_AUTO
    )
    encoding: str | None = _option(None, str, "files", "if not UTF-8, UTF-16 or Windows-1252")
    skip_bad_rows: bool = _option(False, bool, "files", "skip and count rows that cannot be read")

    @property
    def memory_bytes(self) -> int | None:
        return _bytes(self.memory_limit) if self.memory_limit else None

    @property
    def profile_range(self) -> tuple[int, int] | None:
        return _range(self.profile_steps) if self.profile_steps else None


FIELDS = {field.name: field for field in dataclasses.fields(Options)}


def checked(name: str, value: Any, where: object) -> Any:
    field = FIELDS[name]
    kind, rules = field.metadata["kind"], field.metadata
    if value is None and field.default is None:
        return None
    if type(value) is int and (kind is float or name.endswith(("_column", "_limit"))):
        value = kind(value)
    expected = None
    if type(value) is not kind:
        expected = {int: "a whole number", float: "a number", bool: "True or False"}.get(
            kind, "text"
        )
    elif value not in rules.get("choices", [value]):
        expected = f"one of {', '.join(rules['choices'])}"
    elif "least" in rules and not value >= rules["least"]:
        expected = f"at least {rules['least']}"
    elif "most" in rules and value > rules["most"]:
        expected = f"at most {rules['most']}"
    elif name == "encoding" and not _is_encoding(value):
        expected = "an encoding that Python knows, such as cp1251"
    elif name == "memory_limit" and not _bytes(value):
        expected = "a size such as 12GiB, 500MB or a number of bytes"
    elif name == "profile_steps" and not _range(value):
        expected = "a first and a last step, such as 5:7"
    if expected:
        raise UsageError(f"{where}: {name} must be {expected}, not {value!r}.")
    return value


def _bytes(text: Any) -> int | None:
    match = re.fullmatch(r"(\d+(?:\.\d*)?(?:e\d+)?) ?(?:([KMGT])(i?))?B?", text, re.IGNORECASE)
    if not match:
        return None
    power = " KMGT".index((match[2] or " ").upper())
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def _range(text: Any) -> tuple[int, int] | None:
    match = re.fullmatch(r"(\d+):(\d+)", text)
    return (int(match[1]), int(match[2])) if match and int(match[1]) <= int(match[2]) else None


def _is_encoding(name: Any) -> bool:
    try:
        return bool(codecs.lookup(name)._is_text_encoding)
    except LookupError:
        return False
