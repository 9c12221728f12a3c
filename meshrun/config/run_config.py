"""The original's gin names as typed, checked settings.

Each is read on first use, so that a binding which no part of a run needs can be reported.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

from meshrun.config.bindings import Bindings
from meshrun.data.tokenizers.token_ids import MOST_IDS
from meshrun.errors import UsageError, blame_input, suggest
from meshrun.libraries.compat import learning_rate_schedules, mtf, mtf_utils
from meshrun.settings import FIELDS, RATE

MODEL_TYPES = ("bitransformer", "lm", "delimited_lm", "aligned", "bi_student_teacher")
BATCH_METHODS = (
    "sequences_per_batch",
    "tokens_per_batch",
    "sequences_per_replica",
    "tokens_per_replica",
)
_WIDTHS = ("d_model", "d_ff", "d_kv", "hidden_size", "key_value_size")
_COUNTS = ("num_heads", "num_memory_heads", "num_experts", "relative_attention_num_buckets")
# By a macro's or a parameter's name.
_MOST = {
    "num_layers": 512,
    "vocab_divisor": MOST_IDS,
    **dict.fromkeys(_WIDTHS, 2**20),
    **dict.fromkeys(_COUNTS, 2**16),
}


def is_count(value: Any, least: int = 1) -> bool:
    return type(value) is int and value >= least


class RunConfig:
    def __init__(self, bindings: Bindings) -> None:
        self.bindings = bindings

    def use_settings(self, *groups: str) -> None:
        """Declares that this run reads these groups of meshrun's own settings."""
        self.bindings.mark_read(
            *(f.gin_name for f in FIELDS.values() if f.group in groups and not f.gin)
        )

    def value(self, name: str, default: Any, is_valid: Callable[[Any], Any], expected: str) -> Any:
        value = self.bindings.get(name, default)
        if value is not default and not is_valid(value):
            hint = (
                suggest(value, re.findall(r"'(\w+)'", expected)) if isinstance(value, str) else ""
            )
            raise UsageError(
                f"{self.bindings.origin(name)}: {name} must be {expected}, not {value!r}.{hint}"
            )
        return value

    def count(self, name: str, default: int | None, least: int = 1) -> Any:
        value = self.value(
            name,
            default,
            lambda v: v is None or is_count(v, least),
            f"a whole number of at least {least}",
        )
        return default if value is None else value

    def text(self, name: str) -> str | None:
        return self.value(name, None, lambda v: isinstance(v, str), "text in quotes") or None

    def path(self, name: str) -> str:
        """Returns a path that must be given. t5's gin files fill such names with a placeholder."""
        path = self.text(name)
        if not path or path.startswith("/path/to/"):
            macro = self.bindings.macro_behind(name)
            raise UsageError(f"{name} names no file. Add --gin_param=\"{macro or name} = 'FILE'\".")
        return path

    def function(self, name: str, default: Any = None) -> Any:
        return self.value(name, default, callable, "a reference such as @my_function")

    @property
    def model_type(self) -> str:
        expected = f"one of {', '.join(map(repr, MODEL_TYPES))}"
        return str(self.value("run.model_type", MODEL_TYPES[0], MODEL_TYPES.__contains__, expected))

    @property
    def sequence_length(self) -> dict[str, int] | None:
        def is_valid(value: Any) -> bool:
            is_dict = isinstance(value, dict) and "targets" in value
            return all(map(is_count, value.values())) if is_dict else is_count(value)

        example = "like {'inputs': 512, 'targets': 128}"
        lengths = self.value("run.sequence_length", None, is_valid, example)
        if isinstance(lengths, int):
            return {"inputs": lengths, "targets": lengths}
        if lengths and "inputs" not in lengths and self.model_type != "lm":
            raise UsageError(f"run.sequence_length has no 'inputs'. Write it {example}.")
        return dict(lengths) if lengths else None

    @property
    def batch_size(self) -> tuple[str, int]:
        def is_valid(value: Any) -> bool:
            is_pair = isinstance(value, tuple | list) and len(value) == 2
            return value[0] in BATCH_METHODS and is_count(value[1]) if is_pair else is_count(value)

        expected = f"a number of sequences, or (METHOD, N) with a method from {BATCH_METHODS}"
        size = self.value("run.batch_size", ("tokens_per_replica", 2048), is_valid, expected)
        return ("sequences_per_batch", size) if isinstance(size, int) else (size[0], size[1])

    @property
    def has_tpu_mesh(self) -> bool:
        return self.bindings.refers_to("run.mesh_shape", mtf_utils.tpu_mesh_shape)

    @property
    def mesh_shape(self) -> str | None:
        return self._pairs("run.mesh_shape", "like 'batch:2,model:2'")

    @property
    def layout_rules(self) -> str:
        return self._pairs("run.layout_rules", "like 'batch:batch,d_ff:model'") or ""

    @property
    def mesh_devices(self) -> list[str] | None:
        def is_valid(value: Any) -> bool:
            return isinstance(value, list | tuple) and all(isinstance(v, str) for v in value)

        names = self.value("run.mesh_devices", None, is_valid, "a list like ['gpu:0', 'gpu:1']")
        return list(names) if names and any(names) else None

    @property
    def init_checkpoint(self) -> str | None:
        # Old configs bind both names. The original reads only the first.
        names = ("run.init_checkpoint", "tpu_estimator_model_fn.init_checkpoint")
        self.bindings.mark_read(*names)
        return self.text(max(names, key=lambda name: self.bindings.origin(name).source))

    def pattern(self, name: str, allow_function: bool = False) -> Any:
        def is_valid(value: Any) -> bool:
            return isinstance(value, str) or (allow_function and callable(value))

        pattern = self.value(name, None, is_valid, "a regular expression in quotes")
        if isinstance(pattern, str):
            with blame_input(f"{self.bindings.origin(name)}: {name} is no regular expression"):
                re.compile(pattern)
        return pattern

    def train_steps(self, batch_size: int, lengths: dict[str, int]) -> int:
        steps = self.value(
            "run.train_steps",
            mtf_utils.auto_train_steps,
            lambda v: callable(v) or is_count(v, least=0),
            "a whole number",
        )
        return int(steps(batch_size, lengths) if callable(steps) else steps)

    def learning_rate(self) -> Any:
        """Returns a number, a function of the step and the last step, or None for Adafactor's."""

        def is_valid(value: Any) -> bool:
            return type(value) in (int, float) or callable(value) or isinstance(value, list)

        rate = self.value(RATE, None, is_valid, "a number, a schedule or a list of factors")
        total = self.count("run.total_run_steps", None)
        if isinstance(rate, list):
            rate = functools.partial(learning_rate_schedules.product_learning_rate, factors=rate)
        if callable(rate):
            return lambda step, last_step: rate(step=step, total_train_steps=total or last_step)
        return FIELDS["learning_rate"].validate(rate, self.bindings.origin(RATE))

    def _pairs(self, name: str, expected: str) -> str | None:
        """Returns any of Mesh-TF's forms of a shape or of layout rules, as 'a:b,c:d'."""
        forms = str | list | tuple | mtf.Shape | mtf.LayoutRules
        value = self.value(name, None, lambda v: isinstance(v, forms), expected)
        if value is None or isinstance(value, str):
            return value
        pairs = sorted(value._pairs) if isinstance(value, mtf.LayoutRules) else value
        with blame_input(f"{name} should be {expected}"):
            return ",".join(f"{first}:{second}" for first, second in pairs)


def check_model_size(bindings: Bindings) -> None:
    for key, _ in bindings.items():
        name = str(key)
        most = _MOST.get(key.parameter) or _MOST.get(name)
        size = bindings.peek(name) if most else None
        if most and isinstance(size, int | float) and size > most:
            raise UsageError(
                f"{name} is {size:,} ({bindings.origin(name)}), and the limit is {most:,}. "
                "Correct it."
            )
