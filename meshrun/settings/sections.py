"""Every setting, in its section. Each is a flag, a Python keyword and a gin name."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from meshrun.settings import fields
from meshrun.settings.fields import Field, Section, setting

MOST_BEAMS, MOST_ROWS, MOST_TOKENS = 1024, 2**20, 2**20  # In a search, a batch and a row.
MOST_STEPS = 10**9  # A run's are added to its checkpoint's, and the sum is an int32.
DECODER, SAMPLER = "Bitransformer.decode", "Unitransformer.sample_autoregressive"
FINE_TUNING_RATE = 0.001
RATE, TRAIN_FILE = "run.learning_rate_schedule", "tsv_dataset_fn.filename"
FURTHER_FILES = ("target_file", "eval_file", "eval_target_file")  # That a training run reads.

_Switch = Literal["auto", "yes", "no"]
_SHARE = {"least": 0, "most": 0.999999}
_TOKENS = {"least": 1, "most": MOST_TOKENS}
_AMOUNT = {"least": 0, "most": 1e9, "form": fields.AMOUNT}


# Each setting reads as a row: its default and group, its help, and then its rules.
# fmt: off
@dataclasses.dataclass(frozen=True)
class ModelSettings:
    """How the model computes, and how its texts are made."""

    precision: Literal["float32", "bfloat16", "float16", "int8"] | None = setting(
        None, "batch", "of activations; int8, of most weights too, is for using a trained model",
        gin="get_variable_dtype.activation_dtype")
    dropout: float | None = setting(
        None, "optimizer", "the rate in every layer (default: the model's)",
        is_saved=False, **_SHARE)
    input_template: str | None = setting(
        None, "files", "makes the input of columns, as in 'question: {question}'", job="use")
    target_template: str | None = setting(None, "files", "the same, for the target", job="use")
    labels: str | None = setting(
        None, "files", "words for class numbers, as in 0=negative,1=positive", job="use")
    generation_config: str | None = setting(
        None, "run", "JSON in place of the model's generation_config.json, such as '{}'", job="use")
    cut_inputs_at: int | None = setting(None, "internal", "if training cut any", least=1)
    cut_targets_at: int | None = setting(None, "internal", "if training cut any", least=1)

    @property
    def cut_lengths(self) -> dict[str, int]:
        """The lengths to which training cut its pairs, by feature."""
        both = {"inputs": self.cut_inputs_at, "targets": self.cut_targets_at}
        return {feature: length for feature, length in both.items() if length}


@dataclasses.dataclass(frozen=True)
class DecodingSettings:
    """How predictions are searched for. None leaves one to the model's own defaults."""

    beam_size: int | None = setting(
        None, "decoding", "beams to search with (default: 1)",
        gin=f"{DECODER}.beam_size", job="use", least=1, most=MOST_BEAMS)
    temperature: float | None = setting(
        None, "decoding", "above 0, sample (default: 0)",
        gin=f"{DECODER}.temperature", job="input", **_AMOUNT)
    keep_top_k: int | None = setting(
        None, "decoding", "sample from this many of the likeliest tokens",
        gin=f"{DECODER}.sampling_keep_top_k", job="input", least=-1, form=fields.TOP_K)
    max_decode_length: int | None = setting(
        None, "decoding", "the most tokens in a prediction",
        gin=f"{DECODER}.max_decode_length", job="use", **_TOKENS)
    top_p: float | None = setting(
        None, "decoding", "sample from the likeliest tokens up to this sum (default: 1)",
        job="input", least=1e-6, most=1)
    repetition_penalty: float | None = setting(
        None, "decoding", "above 1, tokens already written are less likely (default: 1)",
        job="input", least=0.01, most=100)
    no_repeat_ngram_size: int | None = setting(
        None, "decoding", "no run of this many tokens is written twice",
        job="input", least=0, most=1024)
    min_decode_length: int | None = setting(
        None, "decoding", "the fewest tokens before a prediction may end", job="input", least=0)
    length_penalty: float | None = setting(
        None, "decoding", "rank beams as Transformers does, by log-probability / length ** this",
        job="input", least=-10, most=10)
    forced_prefix: str | None = setting(
        None, "decoding", "the text that each prediction starts with", job="input")
    banned_words: tuple[str, ...] | None = setting(
        None, "decoding", "a word or phrase that is never written; may be repeated",
        job="input", form=fields.WORDS)


@dataclasses.dataclass(frozen=True)
class DataSettings:
    """How one file is read."""

    input_column: str | None = setting(None, "files", "a name, or a number from 1", job="use")
    target_column: str | None = setting(None, "files", "a name, or a number from 1", job="use")
    header: _Switch = setting("auto", "files", "whether a row names the columns", job="use")
    quoting: _Switch = setting("auto", "files", "whether cells are quoted as in CSV", job="use")
    delimiter: str | None = setting(
        None, "files", "between columns: one character, or 'tab'", job="use", form=fields.DELIMITER)
    encoding: str | None = setting(
        None, "files", "such as cp1251 (default: detected)", job="use", form=fields.ENCODING)
    sheet: str | None = setting(None, "files", "of a workbook that has several", job="use")
    skip_bad_rows: bool = setting(
        False, "files", "skip and count rows that cannot be read", job="use")


@dataclasses.dataclass(frozen=True)
class OptimizerSettings:
    """How gradients become updates."""

    optimizer: Literal["adafactor", "adamw"] | None = setting(
        None, "optimizer", "default: adafactor, and adamw with LoRA")
    # None where gin binds a schedule of its own.
    learning_rate: float | None = setting(
        None, "training", "the rate, or its peak with --schedule (0.001 with --pretrained)",
        gin=RATE, job="input", **_AMOUNT)
    schedule: Literal["constant", "linear", "cosine", "rsqrt"] | None = setting(
        None, "optimizer", "how the rate falls from --learning_rate after the warm-up", job="input")
    warmup_steps: int = setting(
        0, "optimizer", "counted from this run's start", job="input", least=0, most=MOST_STEPS)
    weight_decay: float = setting(
        0.0, "optimizer", "decoupled; norms and biases are spared", job="input", least=0, most=1e6)
    max_grad_norm: float = setting(
        0.0, "optimizer", "clip the gradients to this global norm", least=0, most=1e30)
    label_smoothing: float | None = setting(None, "optimizer", "such as 0.1", least=0, most=1)
    adam_beta1: float = setting(0.9, "optimizer", "AdamW's decay of the mean", **_SHARE)
    adam_beta2: float = setting(0.999, "optimizer", "AdamW's decay of the mean square", **_SHARE)
    adam_epsilon: float = setting(1e-8, "optimizer", "AdamW's epsilon", least=1e-30, most=1)

    @property
    def has_schedule(self) -> bool:
        return bool(self.schedule or self.warmup_steps)

    @property
    def loss_is_per_token(self) -> bool:
        """Whether the loss is divided by real tokens, where Mesh-TF divides by padded ones.

        Only AdamW and clipping depend on the scale of the gradients.
        """
        return self.optimizer == "adamw" or bool(self.max_grad_norm)


@dataclasses.dataclass(frozen=True)
class RunSettings:
    """What a run trains on, for how long, and how it is validated."""

    seed: int = setting(
        0, "run", "for weights, data order, dropout and sampling",
        job="input", least=0, most=2**31 - 1)
    batch_size: int | None = setting(
        None, "batch", "sequences in a batch, over all devices",
        gin="run.batch_size", least=1, most=MOST_ROWS)
    input_sequence_length: int | None = setting(
        None, "batch", "tokens in a row of inputs", is_saved=False, job="use", **_TOKENS)
    target_sequence_length: int | None = setting(
        None, "batch", "tokens in a row of targets", is_saved=False, job="use", **_TOKENS)
    train_file: tuple[str, ...] = setting(
        (), "training", "a table of examples, or a pattern", gin=TRAIN_FILE, job="any")
    target_file: tuple[str, ...] = setting(
        (), "training", "one target on each line, for the lines of --train_file", job="any")
    steps: int | None = setting(
        None, "training", "steps, counted from the pretrained checkpoint",
        is_saved=False, job="input", least=1, most=MOST_STEPS)
    epochs: int | None = setting(None, "training", "passes over --train_file", job="input", least=1)
    keep_optimizer_state: bool = setting(
        False, "training", "go on with the optimizer of a --pretrained checkpoint")
    keep_vocabulary: bool = setting(
        False, "training", "do not add what the targets need, nor stop for another script")
    save_every_minutes: float = setting(
        30.0, "training", "also save by the clock, keeping the newest; 0 never",
        job="input", least=0)
    log_every: int = setting(10, "training", "steps between lines of metrics", job="input", least=1)
    lora_rank: int = setting(
        0, "adapters", "train LoRA adapters of this rank, and nothing else", least=0, most=4096)
    lora_alpha: float | None = setting(
        None, "adapters", "adapters are scaled by this over the rank (default: twice the rank)",
        least=1e-6, most=1e6)
    lora_dropout: float = setting(0.0, "adapters", "on the adapters' inputs", **_SHARE)
    lora_targets: str = setting(
        "q,v", "adapters", "the matrices to adapt, or 'all'", form=fields.MATRICES)
    freeze: tuple[str, ...] = setting(
        (), "adapters", "leave 'encoder', 'embeddings' or a regex's weights as they are",
        form=fields.PARTS)
    teacher: str | None = setting(
        None, "distillation", "learn from the logits of this model, named as --pretrained is",
        job="any")
    teacher_temperature: float = setting(
        1.0, "distillation", "both models' logits are divided by this", least=0.01, most=100)
    true_target_share: float = setting(
        0.25, "distillation", "of the loss; the rest is from the teacher's logits", least=0, most=1)
    keep_decoder_layers: int | None = setting(
        None, "distillation", "start with this many of those of --pretrained, or of the teacher",
        least=1, most=512)
    objective: str | None = setting(
        None, "objective", "what to learn from the file; all but 'pairs' read plain text")
    noise_density: float = setting(
        0.15, "objective", "share of tokens in corrupted spans", least=0.01, most=0.9)
    mean_noise_span_length: float = setting(3.0, "objective", "in tokens", least=1)
    regular_denoisers: str = setting(
        "3:0.15,8:0.15", "objective", "UL2's, each as mean span:share of tokens",
        form=fields.DENOISERS)
    extreme_denoisers: str = setting(
        "3:0.5,8:0.5,64:0.15,64:0.5", "objective", "the same", form=fields.DENOISERS)
    sequential_density: float = setting(
        0.25, "objective", "UL2's mean share of tokens in a hidden end", least=0.01, most=0.5)
    mode_tags: str = setting(
        "[NLU],[NLG],[S2S]", "objective", "begin UL2's regular, extreme and sequential inputs",
        form=fields.THREE_TAGS)
    mode_weights: str | None = setting(
        None, "objective", "their shares of the examples (default: equal for each denoiser)",
        form=fields.THREE_SHARES)
    train_weights: str | None = setting(
        None, "mixing", "each --train_file's share of the examples, as in 3,1")
    mixing_temperature: float | None = setting(
        None, "mixing", "mix files by size ** (1 / this); 1 is by size", least=0.01)
    eval_file: tuple[str, ...] = setting(
        (), "validation", "held-out examples, like --train_file; may be repeated", job="any")
    eval_target_file: tuple[str, ...] = setting(
        (), "validation", "one target on each line, for the lines of --eval_file", job="any")
    hold_out: float | None = setting(
        None, "validation", "validate on this share of --train_file, and train on the rest",
        least=1e-6, most=0.5)
    validation_split: str = setting(
        "validation", "validation", "the task's split, if there is no --eval_file")
    eval_every: int | None = setting(
        None, "validation", "steps between validations (default: a fifth of the run)",
        job="input", least=1)
    eval_examples: int = setting(
        1000, "validation", "the most to validate on", job="input", least=1)
    eval_metric: str = setting(
        "loss", "validation", "what counts as best: a metric, or your own as module:function",
        job="input")
    lower_is_better: bool = setting(
        False, "validation", "for an --eval_metric of your own", job="input")
    keep_best: bool = setting(False, "validation", "save and keep the best checkpoint", job="input")
    early_stopping: int | None = setting(
        None, "validation", "keep the best, and stop after this many that are no better",
        job="input", least=1)
    fitted_lengths: bool = setting(False, "internal", "the lengths were fitted to a file")
    # Their rows are packed tightly, and must not cut other data.
    shaped_lengths: tuple[str, ...] = setting(
        (), "internal", "the features whose lengths were chosen to fill together")
    tfds_data_dir: str | None = setting(None, "internal", "--t5_tfds_data_dir")
    task_cache_dirs: tuple[str, ...] = setting((), "internal", "--additional_task_cache_dirs")

    @property
    def given_lengths(self) -> dict[str, int]:
        """The lengths that the two flags give, by feature."""
        both = {"inputs": self.input_sequence_length, "targets": self.target_sequence_length}
        return {feature: length for feature, length in both.items() if length}

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_alpha else 2.0

    @property
    def validates(self) -> bool:
        asked = (self.eval_file, self.hold_out, self.eval_every, self.early_stopping)
        return any(asked) or self.keep_best


@dataclasses.dataclass(frozen=True)
class LaunchSettings:
    """Where and how this one command runs."""

    # The vocabulary is the model's, and is saved as a copy. These only say where to get it.
    vocabulary: str | None = setting(
        None, "run", "a SentencePiece file, a folder or hub name, or 'bytes'", job="any")
    extra_ids: int | None = setting(
        None, "run", "sentinel ids to add to --vocabulary (default: 100)", least=0, most=10_000)
    add_tokens: tuple[str, ...] = setting(
        (), "training", "a token to add to the vocabulary; may be repeated")
    trim_vocabulary: tuple[str, ...] = setting(
        (), "trimming", "keep only the tokens of this file, or of the run's own; may be repeated",
        form=fields.FILES_OR_NONE)
    lora_base: str | None = setting(
        None, "run", "the model that LoRA adapters were trained on, if it has moved", job="any")
    device: Literal["auto", "cpu", "gpu", "tpu"] = setting(
        "auto", "devices", "where to run", job="any")
    cpu_devices: int | None = setting(
        None, "devices", "split the CPU into N devices", job="any", least=1, most=1024)
    placement: Literal["strict", "warn"] = setting(
        "strict", "devices", "whether a placement problem stops the run", job="any")
    log_device_placement: bool = setting(
        False, "devices", "list every variable's shards and every compiled op", job="any")
    memory_limit: str | None = setting(
        None, "devices", "a budget for each device, such as 12GiB", job="any", form=fields.SIZE)
    recompute: _Switch = setting(
        "auto", "devices", "recompute activations to save memory (gradient checkpointing)")
    shard_state: _Switch = setting(
        "auto", "devices", "split weights and slots over the batch axis (FSDP)")
    attention: Literal["auto", "fused", "plain"] = setting(
        "auto", "devices",
        "'auto' uses fused (flash) attention on GPUs where it passes its check", job="any")
    rewrites: Literal["yes", "no"] = setting(
        "yes", "devices",
        "'no' uses Mesh-TF's own ops for attention, the loss, norms, GELU and Adafactor")
    engine: Literal["xla", "estimator"] = setting(
        "xla", "devices", "'estimator' needs TensorFlow 2.15")
    coordinator_address: str | None = setting(
        None, "devices", "HOST:PORT of process 0, for several hosts", job="any")
    num_processes: int | None = setting(
        None, "devices", "the number of hosts", job="any", least=1, most=2**16)
    process_id: int | None = setting(None, "devices", "this host, from 0", job="any", least=0)
    tpu: str | None = setting(None, "devices", "'local', or this TPU VM's name", job="any")
    tpu_zone: str | None = setting(None, "devices", "the TPU's zone", job="any")
    gcp_project: str | None = setting(None, "devices", "the TPU's project", job="any")
    checkpoint_format: Literal["auto", "bundle", "orbax"] = setting(
        "auto", "training",
        "'bundle' is the original's; with 'orbax' each host writes its own shards", job="any")
    stall_seconds: float = setting(
        300.0, "training", "say what a run waits for after this long",
        job="any", least=0.01, most=1e9)
    report_to: str | None = setting(
        None, "training", "also send settings, metrics and samples to wandb, mlflow or both",
        job="any", form=fields.TRACKERS)
    profile_steps: str | None = setting(
        None, "profiling", "A:B traces the run's steps A to B", job="any", form=fields.STEP_RANGE)
    log_probs: bool = setting(
        False, "predictions", "add each prediction's log-probability", job="use")
    n_best: int = setting(
        1, "predictions", "keep this many beams", job="use", least=1, most=MOST_BEAMS)
    num_samples: int = setting(
        1, "predictions", "samples for each input", job="use", least=1, most=1024)
    mbr: bool = setting(
        False, "predictions", "of the samples or beams, give the one most like the rest, by chrF",
        job="use")
    lenient_reading: bool = setting(
        False, "internal", "take a file's likeliest reading, as the original does")
    teacher_targets: tuple[str, ...] = setting(
        (), "internal", "for each training file, the folder of the targets that the teacher wrote")
    recorded_epoch: str | None = setting(
        None, "internal", "the size of an epoch, which settles whether a row is a header")

    @property
    def memory_bytes(self) -> int | None:
        return fields.parse_size(self.memory_limit) if self.memory_limit else None

    @property
    def profile_range(self) -> tuple[int, int] | None:
        return fields.parse_range(self.profile_steps) if self.profile_steps else None
# fmt: on


@dataclasses.dataclass(frozen=True)
class Settings:
    """All the settings of a launch. A setting's name is unique across the sections."""

    model: ModelSettings = ModelSettings()
    decoding: DecodingSettings = DecodingSettings()
    data: DataSettings = DataSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    run: RunSettings = RunSettings()
    launch: LaunchSettings = LaunchSettings()

    @classmethod
    def of(cls, **values: Any) -> "Settings":
        return cls().updated(**values)

    def __getitem__(self, name: str) -> Any:
        return getattr(getattr(self, FIELDS[name].section), name)

    def updated(self, **values: Any) -> "Settings":
        """Returns a copy with these settings changed, whatever their sections."""
        sections = dict(vars(self))
        for name, value in values.items():
            section = FIELDS[name].section
            sections[section] = dataclasses.replace(sections[section], **{name: value})
        return Settings(**sections)


FIELDS: dict[str, Field] = {
    field.name: dataclasses.replace(
        field.metadata[Field], name=field.name, section=Section(section.name), annotation=field.type
    )
    for section in dataclasses.fields(Settings)
    for field in dataclasses.fields(section.default)  # type: ignore[arg-type]
}


def as_binding(paths: Sequence[str]) -> str | list[str]:
    """Returns a setting's files as a saved config names them."""
    return list(paths) if len(paths) > 1 else paths[0]


def names_in(*sections: Section) -> list[str]:
    return [name for name, field in FIELDS.items() if field.section in sections]


def validate(values: Mapping[str, Any], where: object = None) -> dict[str, Any]:
    """Returns the values in their settings' types. Messages start with `where`, or the flag."""
    return {n: FIELDS[n].validate(value, where or f"--{n}") for n, value in values.items()}
