"""meshrun's own settings. Each is a flag, `--seed=1`, and a gin macro, `meshrun/seed = 1`.

They are macros because the original ignores those, and so still reads our operative configs.
"""

import codecs
import dataclasses
import re
from typing import Any

from meshrun.errors import UsageError
from meshrun.settings.gin_names import Kind

PREFIX = "meshrun/"
TAB_SPELLINGS = ("tab", r"\t")
_AUTO = ("auto", "yes", "no")
MOST_BEAMS, MOST_ROWS, MOST_TOKENS = 1024, 2**20, 2**20  # In a search, a batch and a row.
MOST_STEPS = 10**9  # A run's are added to its checkpoint's, and the sum is an int32.
_LARGEST = 10**15  # Of a number that states no limit. A float holds it exactly.
_SEVERAL = tuple  # The type of a setting that takes one text, or a list of them.
_SHARE = {"least": 0, "most": 0.999999}


def _setting(
    kind: Kind, default: Any, value_type: type, group: str, text: str, **rules: Any
) -> Any:
    """Rules: `choices`, `least` and `most`. `group` is the flag's heading in --help."""
    metadata = {"kind": kind, "type": value_type, "group": group, "help": text, **rules}
    return dataclasses.field(default=default, metadata=metadata)


def _run(*arguments: Any, **rules: Any) -> Any:
    return _setting(Kind.RUN, *arguments, **rules)


def _data(*arguments: Any, **rules: Any) -> Any:
    return _setting(Kind.DATA, *arguments, **rules)


def _model(*arguments: Any, **rules: Any) -> Any:
    return _setting(Kind.MODEL, *arguments, **rules)


def _launch(*arguments: Any, **rules: Any) -> Any:
    return _setting(Kind.LAUNCH, *arguments, **rules)


@dataclasses.dataclass(frozen=True)
class Settings:
    seed: int = _run(
        0, int, "run", "for weights, data order, dropout and sampling", least=0, most=2**31 - 1
    )
    # The vocabulary is the model's, and is saved as a copy. These two only say where to get it.
    vocabulary: str | None = _launch(
        None, str, "run", "a SentencePiece file, a folder or hub name, or 'bytes'"
    )
    extra_ids: int | None = _launch(
        None, int, "run", "sentinel ids to add to --vocabulary (default: 100)", least=0, most=10_000
    )
    lora_base: str | None = _launch(
        None, str, "run", "the model that LoRA adapters were trained on, if it has moved"
    )
    fitted_lengths: bool = _run(False, bool, "internal", "the lengths were fitted to a file")
    # Their rows are packed tightly, and must not cut other data.
    shaped_lengths: tuple[str, ...] = _run(
        (), _SEVERAL, "internal", "the features whose lengths were chosen to fill together"
    )
    cut_inputs_at: int | None = _model(None, int, "internal", "if training cut any", least=1)
    cut_targets_at: int | None = _model(None, int, "internal", "if training cut any", least=1)
    generation_config: str | None = _model(
        None, str, "run", "JSON in place of the model's generation_config.json, such as '{}'"
    )
    # For the original's command line, and for a run that began before the reader stopped at doubts.
    lenient_reading: bool = _launch(False, bool, "internal", "take a file's likeliest reading")
    recorded_epoch: str | None = _launch(None, str, "internal", "the size of such a run's epoch")
    tfds_data_dir: str | None = _run(None, str, "internal", "--t5_tfds_data_dir")
    task_cache_dirs: tuple[str, ...] = _run(
        (), _SEVERAL, "internal", "--additional_task_cache_dirs"
    )

    device: str = _launch(
        "auto", str, "devices", "where to run", choices=("auto", "cpu", "gpu", "tpu")
    )
    cpu_devices: int | None = _launch(
        None, int, "devices", "split the CPU into N devices", least=1, most=1024
    )
    placement: str = _launch(
        "strict",
        str,
        "devices",
        "whether a placement problem stops the run",
        choices=("strict", "warn"),
    )
    log_device_placement: bool = _launch(
        False, bool, "devices", "list every variable's shards and every compiled op"
    )
    memory_limit: str | None = _launch(
        None, str, "devices", "a budget for each device, such as 12GiB"
    )
    recompute: str = _launch(
        "auto",
        str,
        "devices",
        "recompute activations to save memory (gradient checkpointing)",
        choices=_AUTO,
    )
    shard_state: str = _launch(
        "auto", str, "devices", "split weights and slots over the batch axis (FSDP)", choices=_AUTO
    )
    attention: str = _launch(
        "auto",
        str,
        "devices",
        "'auto' trains with fused (flash) attention on GPUs where it passes its check",
        choices=("auto", "fused", "plain"),
    )
    rewrites: str = _launch(
        "yes",
        str,
        "devices",
        "'no' trains with Mesh-TF's own ops for attention, the loss, norms, GELU and Adafactor",
        choices=("yes", "no"),
    )
    engine: str = _launch(
        "xla", str, "devices", "'estimator' needs TensorFlow 2.15", choices=("xla", "estimator")
    )
    coordinator_address: str | None = _launch(
        None, str, "devices", "HOST:PORT of process 0, for several hosts"
    )
    num_processes: int | None = _launch(
        None, int, "devices", "the number of hosts", least=1, most=2**16
    )
    process_id: int | None = _launch(None, int, "devices", "this host, from 0", least=0)
    tpu: str | None = _launch(None, str, "devices", "'local', or this TPU VM's name")
    tpu_zone: str | None = _launch(None, str, "devices", "the TPU's zone")
    gcp_project: str | None = _launch(None, str, "devices", "the TPU's project")

    top_p: float = _launch(
        1.0,
        float,
        "controls",
        "sample from the likeliest tokens up to this sum",
        least=1e-6,
        most=1,
    )
    repetition_penalty: float = _launch(
        1.0,
        float,
        "controls",
        "above 1, tokens already written are less likely",
        least=0.01,
        most=100,
    )
    no_repeat_ngram_size: int = _launch(
        0, int, "controls", "no run of this many tokens is written twice", least=0, most=1024
    )
    min_decode_length: int = _launch(
        0, int, "controls", "the fewest tokens before a prediction may end", least=0
    )
    length_penalty: float | None = _launch(
        None,
        float,
        "controls",
        "rank beams as Transformers does, by log-probability / length ** this",
        least=-10,
        most=10,
    )

    log_probs: bool = _launch(False, bool, "predictions", "add each prediction's log-probability")
    n_best: int = _launch(1, int, "predictions", "keep this many beams", least=1, most=MOST_BEAMS)
    num_samples: int = _launch(1, int, "predictions", "samples for each input", least=1, most=1024)

    # This is saved as the absolute run.train_steps, which the original reads too.
    steps: int | None = _launch(
        None,
        int,
        "training",
        "steps, counted from the pretrained checkpoint",
        least=1,
        most=MOST_STEPS,
    )
    epochs: int | None = _run(None, int, "training", "passes over --train_file", least=1)
    keep_optimizer_state: bool = _run(
        False, bool, "training", "go on with the optimizer of a --pretrained checkpoint"
    )
    checkpoint_format: str = _launch(
        "auto",
        str,
        "training",
        "'bundle' is the original's; with 'orbax' each host writes its own shards",
        choices=("auto", "bundle", "orbax"),
    )
    save_every_minutes: float = _run(
        30.0, float, "training", "also save by the clock, keeping the newest; 0 never", least=0
    )
    log_every: int = _run(10, int, "training", "steps between lines of metrics", least=1)
    stall_seconds: float = _launch(
        300.0, float, "training", "say what a run waits for after this long", least=0.01, most=1e9
    )

    optimizer: str | None = _run(
        None,
        str,
        "optimizer",
        "default: adafactor, and adamw with LoRA",
        choices=("adafactor", "adamw"),
    )
    schedule: str | None = _run(
        None,
        str,
        "optimizer",
        "how the rate falls from --learning_rate after the warm-up",
        choices=("constant", "linear", "cosine", "rsqrt"),
    )
    warmup_steps: int = _run(
        0, int, "optimizer", "counted from this run's start", least=0, most=MOST_STEPS
    )
    weight_decay: float = _run(
        0.0, float, "optimizer", "decoupled; norms and biases are spared", least=0, most=1e6
    )
    max_grad_norm: float = _run(
        0.0, float, "optimizer", "clip the gradients to this global norm", least=0, most=1e30
    )
    label_smoothing: float | None = _run(None, float, "optimizer", "such as 0.1", least=0, most=1)
    # This is saved as `dropout_rate`, which the original reads too.
    dropout: float | None = _launch(
        None, float, "optimizer", "the rate in every layer (default: the model's)", **_SHARE
    )
    adam_beta1: float = _run(0.9, float, "optimizer", "AdamW's decay of the mean", **_SHARE)
    adam_beta2: float = _run(0.999, float, "optimizer", "and of the mean square", **_SHARE)
    adam_epsilon: float = _run(1e-8, float, "optimizer", "AdamW's epsilon", least=1e-30, most=1)

    lora_rank: int = _run(
        0, int, "adapters", "train LoRA adapters of this rank, and nothing else", least=0, most=4096
    )
    lora_alpha: float | None = _run(
        None,
        float,
        "adapters",
        "adapters are scaled by this over the rank (default: twice the rank)",
        least=1e-6,
        most=1e6,
    )
    lora_dropout: float = _run(0.0, float, "adapters", "on the adapters' inputs", **_SHARE)
    lora_targets: str = _run("q,v", str, "adapters", "the matrices to adapt, or 'all'")
    freeze: tuple[str, ...] = _run(
        (), _SEVERAL, "adapters", "leave 'encoder', 'embeddings' or a regex's weights as they are"
    )

    objective: str | None = _run(
        None,
        str,
        "objective",
        "what to learn from the file; all but 'pairs' read plain text",
        choices=("pairs", "span_corruption", "lm"),
    )
    noise_density: float = _run(
        0.15, float, "objective", "share of tokens in corrupted spans", least=0.01, most=0.9
    )
    mean_noise_span_length: float = _run(3.0, float, "objective", "in tokens", least=1)

    eval_file: tuple[str, ...] = _run(
        (), _SEVERAL, "validation", "held-out examples, like --train_file; may be repeated"
    )
    validation_split: str = _run(
        "validation", str, "validation", "the task's split, if there is no --eval_file"
    )
    eval_every: int | None = _run(
        None, int, "validation", "steps between validations (default: a fifth of the run)", least=1
    )
    eval_examples: int = _run(1000, int, "validation", "the most to validate on", least=1)
    eval_metric: str = _run(
        "loss", str, "validation", "what counts as best: the lowest loss, or the highest of another"
    )
    keep_best: bool = _run(False, bool, "validation", "save and keep the best checkpoint")
    early_stopping: int | None = _run(
        None,
        int,
        "validation",
        "keep the best, and stop after this many that are no better",
        least=1,
    )
    profile_steps: str | None = _launch(None, str, "profiling", "A:B traces the run's steps A to B")

    input_column: str | None = _data(None, str, "files", "a name, or a number from 1")
    target_column: str | None = _data(None, str, "files", "a name, or a number from 1")
    header: str = _data("auto", str, "files", "whether a row names the columns", choices=_AUTO)
    quoting: str = _data("auto", str, "files", "whether cells are quoted as in CSV", choices=_AUTO)
    encoding: str | None = _data(None, str, "files", "such as cp1251 (default: detected)")
    skip_bad_rows: bool = _data(False, bool, "files", "skip and count rows that cannot be read")
    input_template: str | None = _model(
        None, str, "files", "makes the input of columns, as in 'question: {question}'"
    )
    target_template: str | None = _model(None, str, "files", "the same, for the target")
    labels: str | None = _model(
        None, str, "files", "words for class numbers, as in 0=negative,1=positive"
    )

    hold_out: float | None = _run(
        None,
        float,
        "validation",
        "validate on this share of --train_file, and train on the rest",
        least=1e-6,
        most=0.5,
    )
    train_weights: str | None = _run(
        None, str, "mixing", "each --train_file's share of the examples, as in 3,1"
    )
    mixing_temperature: float | None = _run(
        None, float, "mixing", "mix files by size ** (1 / this); 1 is by size", least=0.01
    )
    add_tokens: tuple[str, ...] = _launch(
        (), _SEVERAL, "training", "a token to add to the vocabulary; may be repeated"
    )
    keep_vocabulary: bool = _run(
        False, bool, "training", "do not add what the targets need, nor stop for another script"
    )
    delimiter: str | None = _data(None, str, "files", "between columns: one character, or 'tab'")

    @property
    def memory_bytes(self) -> int | None:
        return _bytes(self.memory_limit) if self.memory_limit else None

    @property
    def profile_range(self) -> tuple[int, int] | None:
        return _range(self.profile_steps) if self.profile_steps else None

    @property
    def asks_for_plain_text(self) -> bool:
        return self.objective not in (None, "pairs")

    @property
    def has_schedule(self) -> bool:
        return bool(self.schedule or self.warmup_steps)

    @property
    def loss_is_per_token(self) -> bool:
        """Mesh-TF divides by the padded size. Only these two depend on the gradients' scale."""
        return self.optimizer == "adamw" or bool(self.max_grad_norm)

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_alpha else 2.0

    @property
    def validates(self) -> bool:
        asked = (self.eval_file, self.hold_out, self.eval_every, self.early_stopping)
        return any(asked) or self.keep_best


FIELDS = {field.name: field for field in dataclasses.fields(Settings)}
# The flags that steer decoding, each with its field of `job.Search`.
SEARCH_FIELDS = {
    "beam_size": "beam_size",
    "temperature": "temperature",
    "keep_top_k": "top_k",
    "max_decode_length": "max_length",
    "top_p": "top_p",
    "repetition_penalty": "repetition_penalty",
    "no_repeat_ngram_size": "no_repeat_ngram_size",
    "min_decode_length": "min_length",
    "length_penalty": "length_penalty",
}


def names_of(kind: Kind) -> list[str]:
    return [name for name, field in FIELDS.items() if field.metadata["kind"] is kind]


def checked(name: str, value: Any, where: object) -> Any:
    field = FIELDS[name]
    value_type, rules = field.metadata["type"], field.metadata
    if value is None and field.default in (None, ()):
        return field.default
    if type(value) is int and (value_type is float or name.endswith(("_column", "_limit"))):
        value = float(str(value)) if value_type is float else str(value)  # Even past 1e308.
    if value_type is _SEVERAL and isinstance(value, str | list | tuple):
        value = tuple(filter(None, [value] if isinstance(value, str) else value))
    expected = None
    if type(value) is not value_type:
        names = {int: "a whole number", float: "a number", bool: "True or False"}
        expected = names.get(value_type, "text")
    elif value_type is _SEVERAL and not all(isinstance(item, str) for item in value):
        expected = "text, or a list of texts"
    elif value not in rules.get("choices", [value]):
        expected = f"one of {', '.join(rules['choices'])}"
    elif "least" in rules and not value >= rules["least"]:
        expected = f"at least {rules['least']}"
    elif value_type in (int, float) and value > (most := rules.get("most", _LARGEST)):
        expected = f"at most {most}"
    elif name == "encoding" and not _is_encoding(value):
        expected = "an encoding that Python knows, such as cp1251"
    elif name == "delimiter" and not (value in TAB_SPELLINGS or re.fullmatch('[^"\r\n]?', value)):
        expected = "one character, or 'tab'"
    elif name == "memory_limit" and not _bytes(value):
        expected = "a size such as 12GiB, 500MB or a number of bytes"
    elif name == "profile_steps" and not _range(value):
        expected = "a first and a last step, such as 5:7"
    elif name == "lora_targets" and not (value.strip(", ") and _are_patterns(value.split(","))):
        expected = "names or regular expressions with commas between, such as q,k,v,o"
    elif name == "freeze" and not _are_patterns(value):
        expected = "encoder, embeddings or a regular expression"
    if expected:
        raise UsageError(f"{where}: {name} must be {expected}, not {value!r}.")
    return value


def _bytes(text: Any) -> int | None:
    match = re.fullmatch(r"(\d+(?:\.\d*)?(?:e\d+)?) ?(?:([KMGT])(i?))?B?", text, re.IGNORECASE)
    if not match:
        return None
    power = " KMGT".index((match[2] or " ").upper())
    size = float(match[1]) * (1024 if match[3] else 1000) ** power
    return int(size) if size <= _LARGEST else None


def _range(text: Any) -> tuple[int, int] | None:
    match = re.fullmatch(r"(\d{1,10}):(\d{1,10})", text)
    return (int(match[1]), int(match[2])) if match and int(match[1]) <= int(match[2]) else None


def _are_patterns(texts: Any) -> bool:
    try:
        return all(re.compile(f"(?:{text})") and re.compile(text) for text in texts)
    except re.error:
        return False


def _is_encoding(name: Any) -> bool:
    try:
        return bool(codecs.lookup(name)._is_text_encoding)
    except LookupError:
        return False
