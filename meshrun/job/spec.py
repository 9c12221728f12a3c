"""A job: all that running needs, as plain data. Preparing makes one, and nothing changes it."""

import dataclasses
import itertools
import shlex
from collections.abc import Mapping
from typing import Any, Self

from meshrun.io.observations import Observation
from meshrun.job.special_ids import T5_IDS, SpecialIds
from meshrun.layout import (
    Dims,
    Footprint,
    MeshLayout,
    Plan,
    PlanRequest,
    Precision,
    RowUse,
    Target,
    TensorSpec,
)
from meshrun.layout.forms import MESH_TFS_OWN, SHORTEST_FUSED_ROW, Forms
from meshrun.layout.precision import int8_parts, output_axis
from meshrun.settings import Settings
from meshrun.settings.gin_names import short_name

MICROBATCH_TOKENS = "serialize_num_microbatches.tokens_per_microbatch_per_replica"
PACKED_INPUTS = ("inputs", "inputs_segmentation", "inputs_position")
HIDDEN = "input of "  # With the output layer's name, what a decoding step calls that layer's input.


class Blob:
    """Bytes that are stored as a file of their own, and not inside a job's JSON."""

    def __init__(self, content: bytes) -> None:
        self.content = content

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Blob) and self.content == other.content

    def __hash__(self) -> int:
        return hash(self.content)


@dataclasses.dataclass(frozen=True)
class AddedToken:
    """Text that is one id in a vocabulary of bytes."""

    id: int
    text: str
    takes_space_before: bool = False
    takes_space_after: bool = False


@dataclasses.dataclass(frozen=True)
class VocabularySpec:
    """A SentencePiece model, a tokenizer.json, or with neither, bytes."""

    sentencepiece: Blob | None
    extra_ids: int
    tokenizer: Blob | None = None
    added: tuple[AddedToken, ...] = ()  # Only of bytes, since a tokenizer.json holds its own.
    special_ids: SpecialIds = T5_IDS  # As the tokenizer numbers them.


@dataclasses.dataclass(frozen=True)
class Initializer:
    """A variable starts as `offset + scale * sample`."""

    distribution: str  # "constant", "uniform", "normal", "truncated_normal" or "stored"
    offset: float = 0.0
    scale: float = 1.0
    values: Blob | None = None  # An .npy file, for "stored".


@dataclasses.dataclass(frozen=True)
class Variable(TensorSpec):
    stored_dtype: str

    @property
    def transposed(self) -> "Variable":
        return dataclasses.replace(self, dims=self.dims[::-1])


def with_int8(variables: Mapping[str, Variable], dtypes: Mapping[str, str]) -> dict[str, Variable]:
    """Returns the variables with these matrices in int8, and after them their other parts."""
    changed = dict(variables)
    for name, dtype in dtypes.items():
        matrix = changed[name] = dataclasses.replace(variables[name], dtype=dtype)
        outputs, inputs = matrix.dims[:: -1 if output_axis(matrix.names) else 1]
        for part, dim in zip(
            int8_parts(name, matrix.names), (outputs, inputs, inputs), strict=True
        ):
            changed |= {part: Variable((dim,), "float32", "float32")} if part else {}
    return changed


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    model_type: str
    input_vocab_size: int
    output_vocab_size: int
    precision: Precision
    # In training: tokens that the stored tables have not learnt. LoRA trains their rows too.
    new_token_ids: tuple[int, ...] = ()
    # With --trim_vocabulary: the row of the stored tables that each token takes.
    kept_token_ids: tuple[int, ...] = ()

    @property
    def is_language_model(self) -> bool:
        return self.model_type in ("lm", "delimited_lm")

    @property
    def has_encoder(self) -> bool:
        return self.model_type in ("bitransformer", "bi_student_teacher")


@dataclasses.dataclass(frozen=True)
class Search:
    beam_size: int
    temperature: float
    top_k: int
    max_length: int
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    min_length: int = 0
    # Transformers' exponent, which also brings its beam search. None keeps Mesh-TF's, with `alpha`.
    length_penalty: float | None = None
    alpha: float = 0.6
    length_multiplier: float = 1.5  # These two give the length that an input's beams may expect.
    length_constant: float = 10
    ends_at_expected_length: bool = False  # As the original's beams do.
    early_stopping: bool | str = False  # Transformers' key, for its beam search.
    cuts_at_limit: bool = False  # Whether somebody chose `max_length`.
    forced_prefix: str = ""
    banned_words: tuple[str, ...] = ()

    @property
    def is_greedy(self) -> bool:
        return self.beam_size == 1 and not self.temperature

    @property
    def is_limited_by_input(self) -> bool:
        return self.ends_at_expected_length and self.beam_size > 1 and self.length_penalty is None

    @property
    def controls(self) -> dict[str, float]:
        """Those that are switched on and change tokens' scores, by their flags' names."""
        values = {
            "top_p": (self.top_p, 1),
            "repetition_penalty": (self.repetition_penalty, 1),
            "no_repeat_ngram_size": (self.no_repeat_ngram_size, 0),
            "min_decode_length": (self.min_length, 0),
            "banned_words": (len(self.banned_words), 0),
        }
        return {name: value for name, (value, off) in values.items() if value != off}

    def __str__(self) -> str:
        if self.beam_size > 1:
            kind = f"beam search with {self.beam_size} beams"
            if self.length_penalty is not None:
                kind += f", length_penalty {self.length_penalty:g}"
        elif self.temperature:
            top = f" from the top {self.top_k}" if self.top_k > 0 else ""
            kind = f"sampling{top} at temperature {self.temperature:g}"
        else:
            kind = "greedy"
        kind += "".join(f", {name} {value:g}" for name, value in self.controls.items())
        kind += ", after a forced prefix" if self.forced_prefix else ""
        return f"{kind}, up to {self.max_length} tokens"


@dataclasses.dataclass(frozen=True)
class ProgramKind:
    """What a program computes, whatever its shapes."""

    # "train", "score", "choices", "perplexity", "logits" or "states"; "encode" and "step" for
    # meshrun's decoding loop; "decode" for Mesh-TF's.
    name: str
    features: tuple[str, ...]
    # Whether a row's result is the same with any padding and among any other rows.
    rows_are_independent: bool = False
    uses_predict_fn: bool = False
    decode_length: int = 0
    all_beams: bool = False
    beams: int = 1  # Of a step.
    search: Search | None = None  # For Mesh-TF's loop, which has it built in.


@dataclasses.dataclass(frozen=True)
class ProgramRequest:
    kind: ProgramKind
    mesh: MeshLayout
    rows: int  # Over all microbatches.
    lengths: Dims
    microbatches: int = 1
    recompute: bool = False
    forms: Forms = MESH_TFS_OWN


@dataclasses.dataclass(frozen=True)
class Program:
    """A function of variables, inputs and counters, partitioned but not yet compiled."""

    request: ProgramRequest
    module: Blob  # In the format of `jax.export`.
    variables: dict[str, Variable]
    inputs: dict[str, TensorSpec]
    flops: int  # Of matrix products alone.
    # XLA's count if no device repeated another's work, with a loop's body once. Only if split.
    total_flops: float | None
    # If it has fused kernels: a small program that gives their error against plain attention.
    kernel_check: Blob | None = None
    # Whether a training step takes the rate, the run's length and the weight decay as an input.
    takes_hyperparameters: bool = False
    transposed: tuple[str, ...] = ()  # The matrices that it takes transposed.
    # Those that it takes in int8, each with its other parts: whether as int8 or uint8.
    in_int8: dict[str, str] = dataclasses.field(default_factory=dict)
    output_table: str | None = None  # Of a step that also gives that layer's input.

    @property
    def held_variables(self) -> dict[str, Variable]:
        """As the devices hold them for this program."""
        held = with_int8(self.variables, self.in_int8)
        return held | {name: held[name].transposed for name in self.transposed}


@dataclasses.dataclass(frozen=True)
class Limits:
    """How long a trained model's texts may be."""

    lengths: dict[str, int]  # The most tokens of inputs and of targets.
    decode_length: int  # Unless the settings for decoding have one.
    # Of "inputs", "targets" and "outputs", those that are cut at their limit. Others are refused.
    cuts: tuple[str, ...] = ()

    def cut_to(self, lengths: Mapping[str, int]) -> Self:
        """Returns the limits with these features cut. Predictions follow the targets."""
        cuts = {*self.cuts, *lengths, *(["outputs"] if "targets" in lengths else [])}
        return dataclasses.replace(
            self,
            lengths={**self.lengths, **lengths},
            decode_length=lengths.get("targets", self.decode_length),
            cuts=tuple(sorted(cuts)),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class InferenceSpec(Limits):
    """How a trained model is used."""

    search: Search | None  # None where nothing is decoded.
    has_predict_fn: bool = False
    # What keeps meshrun's decoding loop from the model, which Mesh-TF's loop then decodes.
    unsupported_reason: str | None = None

    @property
    def own_loop(self) -> bool:
        return self.unsupported_reason is None


@dataclasses.dataclass(frozen=True)
class ExportSpec:
    """What an export to Hugging Face's or PEFT's format needs to know of the model."""

    variables: dict[str, Variable]
    huggingface_config: dict[str, Any] | None  # None for a model that Transformers does not have.


@dataclasses.dataclass(frozen=True)
class CheckpointChoice:
    """Which checkpoints to use: `steps` is a step, a list, -1, "auto", "best", "all", or None."""

    steps: Any = -1
    setting: str = "--checkpoint_step"
    skip_until: int = 0
    stop_after: int | None = None
    paths: tuple[str, ...] = ()  # These take the place of all the above.


@dataclasses.dataclass(frozen=True)
class Load:
    """Variables that take their first values from a checkpoint."""

    source: str
    names: dict[str, str]  # The stored name of each.


@dataclasses.dataclass(frozen=True)
class TeacherSpec:
    """The frozen model of --teacher. Its variables are in the step, and in no checkpoint."""

    model: ModelSpec
    config_text: str  # Its own gin config, which shares nothing with the student's.
    identity: str | None  # Of its weights. A plan does without them.
    variables: dict[str, Variable] = dataclasses.field(default_factory=dict)  # Under `TEACHER`.


@dataclasses.dataclass(frozen=True)
class TrainFiles:
    paths: tuple[str, ...]
    content_id: str
    objective: str
    source_sizes: tuple[int, ...] = ()  # In a mixture, how many of the paths each source has.

    @property
    def sources(self) -> list[list[str]]:
        paths = iter(self.paths)
        sizes = self.source_sizes or [len(self.paths)]
        return [list(itertools.islice(paths, size)) for size in sizes]

    @property
    def binding(self) -> str | list[str] | list[list[str]]:
        """As a saved config names them."""
        if self.source_sizes:
            return self.sources
        return list(self.paths) if len(self.paths) > 1 else self.paths[0]


@dataclasses.dataclass(frozen=True)
class TrainingSpec:
    features: tuple[str, ...]
    lengths: dict[str, int]
    files: TrainFiles | None  # None where a seqio task or a function supplies the data.
    batch: tuple[str, int]  # As it was asked for.
    rows_per_sequence: int  # Each member of an ensemble may read a batch of its own.
    first_step: int  # Where the run began, which is what --steps counts from.
    last_step: int
    # For a job made to resume a run: a digest of the saved config that it was checked against.
    resumes_config: str | None
    decay_offset: int  # The step at which Adafactor's statistics began, if they began afresh.

    variables: dict[str, Variable]  # Weights and optimizer slots.
    weight_names: tuple[str, ...]
    trained_count: int
    initializers: dict[str, Initializer]
    teacher_loads: tuple[Load, ...]  # Of Mesh-TF's own `bi_student_teacher`.
    warm_start: Load | None
    warm_start_is_users: bool

    plan_request: PlanRequest
    footprint: Footprint
    loss_denominator: float
    save_every: int
    keep_checkpoints: int | None
    steps_ahead: int | None  # `iterations_per_loop`, if the user chose it.
    model_info_file: str | None
    validation: InferenceSpec | None
    origins: tuple[dict[str, str], ...]  # Each gin binding and where it came from.
    # Settings that are usually inputs, and that this job has built in.
    built_in: tuple[str, ...]
    row_use: RowUse | None  # Known only of files.
    needs_full_vocabulary: bool  # Whether a new run refuses text that its vocabulary lacks.
    is_counted: bool = True  # False if `last_step` may be stale, for other inputs or other data.
    given_inputs: dict[str, Any] = dataclasses.field(default_factory=dict)  # To a folder's job.
    teacher: TeacherSpec | None = None

    @property
    def objective(self) -> str:
        """The objective's name. Tasks and functions give pairs."""
        return self.files.objective if self.files else "pairs"

    def origin_of(self, name: str) -> dict[str, str]:
        """Returns the row of `origins` for a gin name, or one that says that it is unbound."""
        rows = (row for row in self.origins if short_name(row["name"]) == short_name(name))
        return next(rows, {"value": "None", "origin": "the default", "source": "default"})

    @property
    def teacher_variables(self) -> dict[str, Variable]:
        return self.teacher.variables if self.teacher else {}

    @property
    def weights(self) -> dict[str, Variable]:
        return {name: self.variables[name] for name in self.weight_names}


@dataclasses.dataclass(frozen=True)
class Job:
    mode: str  # "train", "predict", "score", "eval", "embed" or "export"
    settings: Settings
    mesh_devices: tuple[str, ...] | None
    target: Target
    model: ModelSpec
    # Of inputs and of targets. None for kinds that only seqio can apply.
    vocabularies: tuple[VocabularySpec, VocabularySpec] | None
    plan: Plan
    has_experts: bool
    config_text: str  # The operative config, from which further programs can be built.
    # False if the user's own Python takes part, since that can depend on anything.
    is_cacheable: bool
    training: TrainingSpec | None = None
    inference: InferenceSpec | None = None
    export: ExportSpec | None = None
    checkpoints: CheckpointChoice = CheckpointChoice()
    # What `meshrun prepare` adds. Without them, programs are built as they are needed.
    programs: tuple[Program, ...] = ()
    command: tuple[str, ...] = ()
    # Set when a job is read from a folder, whose config may import only these of the user's.
    trusted_modules: tuple[str, ...] | None = None
    is_original: bool = False  # From the original's entry points, whose rules hold.
    inference_forms: Forms = MESH_TFS_OWN  # Of attention, in the encoder and in scoring.

    @property
    def training_spec(self) -> TrainingSpec:
        """`training`, for code that only a training job reaches."""
        assert self.training is not None
        return self.training

    @property
    def memory(self) -> int | None:
        """Bytes that each device has for the run."""
        return self.settings.launch.memory_bytes or self.target.memory

    @property
    def examples_per_step(self) -> float | None:
        """On average, for a training job whose files were read."""
        if not (self.training and self.training.row_use):
            return None
        rows = self.plan.batch_size * self.training.rows_per_sequence
        return rows * self.training.row_use.examples

    @property
    def needs_tensorflow(self) -> str | None:
        """The reason, for a job that cannot run on jax alone."""
        if self.training and not self.training.files:
            return "its data comes from a seqio task or a function"
        if self.validates_on_tasks:
            return "it validates on a seqio task or a function"
        return None if self.vocabularies else "only seqio can apply its vocabulary"

    @property
    def validates_on_tasks(self) -> bool:
        run = self.settings.run
        return bool(self.training and run.validates and not (run.eval_file or run.hold_out))

    @property
    def is_from_folder(self) -> bool:
        return self.trusted_modules is not None

    def command_with(self, **flags: object) -> str:
        """Returns the command that prepared the job, with these flags changed. None drops one."""
        kept, words = [], iter(self.command)
        for word in words:
            name, equals, _ = word.lstrip("-").partition("=")
            if not (word.startswith("-") and name in flags):
                kept.append(word)
            elif not equals:
                next(words, None)
        added = [f"--{name}={value}" for name, value in flags.items() if value is not None]
        return shlex.join([*kept, *added])

    def request(self, kind: ProgramKind, rows: int, lengths: Dims) -> ProgramRequest:
        """Returns the request for a program that uses the trained model."""
        forms = self.inference_forms
        if kind.name not in ("encode", "states", "score", "choices") or kind.uses_predict_fn:
            forms = MESH_TFS_OWN
        elif max(length for _, length in lengths) < SHORTEST_FUSED_ROW:
            forms = forms.unfused
        return ProgramRequest(kind, self.plan.mesh, rows, lengths, forms=forms)

    def with_unfused_inference(self) -> "Job":
        return dataclasses.replace(self, inference_forms=self.inference_forms.unfused)

    def train_request(self) -> ProgramRequest:
        return ProgramRequest(
            ProgramKind("train", self.training_spec.features),
            self.plan.mesh,
            self.plan.batch_size,
            tuple(self.training_spec.lengths.items()),
            self.plan.microbatches,
            self.plan.recompute,
            self.plan.forms,
        )


@dataclasses.dataclass(frozen=True)
class PreparedJob:
    """A job as the cache keeps it."""

    job: Job
    notes: tuple[tuple[int, str], ...]  # What preparing said, and at which level.
    observed: tuple[Observation, ...]


def run_record_of(job: Job) -> dict[str, Any]:
    """Returns the part of a checkpoint's record that the job decides."""
    return {
        "first_step": job.training_spec.first_step,
        "last_step": job.training_spec.last_step,
        "batch": list(job.training_spec.batch),
        "batch_size": job.plan.batch_size,
    }


def plan_bindings(plan: Plan, lengths: dict[str, int]) -> dict[str, object]:
    """Returns the gin bindings that fix this plan."""
    rows = plan.microbatch_size // plan.mesh.replicas
    return {
        "run.batch_size": ("sequences_per_batch", plan.batch_size),
        "run.mesh_shape": str(plan.mesh),
        MICROBATCH_TOKENS: rows * max(lengths.values()),
    }
