"""How a run trains: its optimizer, schedule, dropout and adapters, from meshrun's settings."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from meshrun.checkpoints import saved_values
from meshrun.checkpoints.directory import ModelDirectory
from meshrun.config.bindings import Binding, Bindings, Key
from meshrun.config.origin import CHOSEN, Source
from meshrun.config.request import Request
from meshrun.config.run_config import RunConfig
from meshrun.errors import UsageError
from meshrun.graph.training import optimizers
from meshrun.io import console, observations
from meshrun.libraries.compat import mtf
from meshrun.settings import sections

RATE = "run.learning_rate_schedule"
FINE_TUNING_RATE = 0.001
FINE_TUNING_DROPOUT = 0.1
_OPTIMIZER = "run.optimizer"
_SCOPES = ("", "decoder/", "student/decoder/")
_ONLY_WITH = {
    "--lora_rank": ("lora_alpha", "lora_dropout", "lora_targets"),
    "--optimizer=adamw": ("adam_beta1", "adam_beta2", "adam_epsilon"),
}


def settle(bindings: Bindings, request: Request) -> None:
    """Binds what follows from the settings, so that the saved config holds it."""
    asked = RunConfig(bindings).settings
    is_unchosen = bindings.origin(_OPTIMIZER).source == Source.DEFAULT
    if asked.lora_rank and not asked.optimizer and is_unchosen:
        asked = dataclasses.replace(asked, optimizer="adamw")
        bindings.bind(f"{sections.PREFIX}optimizer", "adamw", CHOSEN)
    # Mesh-TF's own schedule is made for Adafactor's relative steps, and has no peak.
    is_default = bindings.origin(RATE).source in (Source.DEFAULT, Source.MESHRUN)
    if is_default and (asked.optimizer == "adamw" or asked.has_schedule):
        bindings.bind(RATE, FINE_TUNING_RATE, CHOSEN)
    if asked.dropout is not None:
        _set_dropout(bindings, asked.dropout)
    elif request.pretrained and not (request.is_original or asked.asks_for_plain_text):
        _turn_dropout_on(bindings, request)


def _dropout_rates(bindings: Bindings) -> dict[Key, Binding]:
    """Most configs have one macro for it, and old ones a number in each layer."""
    return {
        key: binding
        for key, binding in bindings.items()
        if "dropout_rate" in (key.parameter, str(key)) and type(binding.value) in (int, float)
    }


def _set_dropout(bindings: Bindings, rate: float) -> None:
    origin = bindings.origin(f"{sections.PREFIX}dropout")
    for key, binding in _dropout_rates(bindings).items():
        if binding.origin.source <= origin.source:
            bindings.bind(str(key), rate, dataclasses.replace(origin, must_be_read=False))


def _turn_dropout_on(bindings: Bindings, request: Request) -> None:
    """T5 1.1 was pre-trained without dropout, and its authors ask for it back in fine-tuning."""
    rates = {k: b for k, b in _dropout_rates(bindings).items() if b.origin.source > Source.DEFAULT}
    if not rates or any(binding.value or binding.origin.is_users for binding in rates.values()):
        return
    names, folder = list(map(str, rates)), request.model_dir
    with observations.recording(None):  # A job's cache key has the directory's own config.
        has_begun = folder and ModelDirectory(folder).steps()
        if folder and has_begun and not any(saved_values.read(folder, names).values()):
            return  # A run that began without it goes on so.
    for name in names:
        bindings.bind(name, FINE_TUNING_DROPOUT, CHOSEN)
    if not has_begun:
        console.say(
            f"Fine-tuning with dropout {FINE_TUNING_DROPOUT:g}, since {request.pretrained} was "
            "trained without. --dropout sets another rate."
        )


def check(values: RunConfig, first_step: int, last_step: int, is_resumed: bool) -> None:
    asked, origin = values.settings, values.bindings.origin
    is_on = {"--lora_rank": asked.lora_rank, "--optimizer=adamw": asked.optimizer == "adamw"}
    for needed, names in _ONLY_WITH.items():
        given = [name for name in names if origin(sections.PREFIX + name).is_users]
        if given and not is_on[needed]:
            raise UsageError(f"--{given[0]} has no effect without {needed}. Add that, or drop it.")
    rate = values.learning_rate(last_step)
    if rate is None and (asked.optimizer == "adamw" or asked.weight_decay):
        raise UsageError(f"{RATE} is None ({origin(RATE)}), and a rate is needed. Give one.")
    if asked.has_schedule and not isinstance(rate, float):
        raise UsageError(
            f"--schedule and --warmup_steps need a peak rate, and {RATE} ({origin(RATE)}) is a "
            "schedule itself. Give --learning_rate, or drop them."
        )
    if asked.warmup_steps >= last_step - first_step > 0:
        console.warn(
            f"The run has {console.counted(last_step - first_step, 'step')}, so it ends within "
            f"its warm-up of {asked.warmup_steps:,} and never reaches its peak rate."
        )
    if callable(rate) and first_step and not is_resumed and origin(RATE).is_users:
        console.notice(
            f"{RATE} counts from step 0, and this run begins at step {first_step:,}, so a warm-up "
            "there may be over. --warmup_steps and --schedule count from this run's start."
        )
    for name in (f"{scope}Unitransformer.label_smoothing" for scope in _SCOPES):
        if asked.label_smoothing is not None and origin(name).is_users:
            console.notice(f"--label_smoothing takes the place of {name} ({origin(name)}).")


def optimizer(values: RunConfig) -> Callable[..., Any]:
    asked, bindings = values.settings, values.bindings
    if asked.optimizer == "adamw":
        return functools.partial(optimizers.AdamW, asked)
    adafactor = mtf.optimize.AdafactorOptimizer
    if not (asked.optimizer or (asked.lora_rank and bindings.refers_to(_OPTIMIZER, adafactor))):
        return values.function(_OPTIMIZER)
    if bindings.refers_to(_OPTIMIZER, adafactor):
        bindings.mark_read(_OPTIMIZER)
    if asked.lora_rank and not bindings.is_bound("AdafactorOptimizer.multiply_by_parameter_scale"):
        # Steps in proportion to the weights would hardly move adapters that begin at zero.
        return functools.partial(adafactor, multiply_by_parameter_scale=False)
    return adafactor


def learning_rate(values: RunConfig, first_step: int, last_step: int) -> Any:
    rate = values.learning_rate(last_step)
    if values.settings.has_schedule:
        return optimizers.schedule(values.settings, rate, first_step, last_step)
    return rate


def z_loss(values: RunConfig) -> float | None:
    """PyTorch's loss has no such term. None leaves Mesh-TF's as gin has it."""
    is_bound = any(values.bindings.is_bound(f"{s}Unitransformer.z_loss") for s in _SCOPES)
    return 0.0 if values.settings.optimizer == "adamw" and not is_bound else None
