"""How a run trains: its optimizer, its dropout, and the schedule that gin gives it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from meshrun.checkpoints import ModelDirectory, saved_values
from meshrun.config.bindings import Bindings
from meshrun.config.run_config import RunConfig
from meshrun.data.objectives import objectives
from meshrun.errors import UsageError, blame_input
from meshrun.graph.training import update
from meshrun.io import console, observations
from meshrun.libraries.compat import mtf, tf, tf1
from meshrun.settings import CHOSEN, PREFIX, RATE, Request, Settings, Source

FINE_TUNING_DROPOUT = 0.1
_OPTIMIZER = "run.optimizer"
_SCOPES = ("", "decoder/", "student/decoder/")
_ONLY_WITH = {
    "--lora_rank": ("lora_alpha", "lora_dropout", "lora_targets"),
    "--optimizer=adamw": ("adam_beta1", "adam_beta2", "adam_epsilon"),
    "--teacher": ("teacher_temperature", "true_target_share"),
}


def bind_dropout(bindings: Bindings, request: Request, settings: Settings) -> None:
    """Binds the rate in every layer, so that the saved config holds it for the original too."""
    # Most configs have one macro for it, and old ones a number in each layer.
    rates = {
        str(key): binding
        for key, binding in bindings.items()
        if "dropout_rate" in (key.parameter, str(key)) and type(binding.value) in (int, float)
    }
    if settings.model.dropout is not None:
        origin = dataclasses.replace(bindings.origin(f"{PREFIX}dropout"), must_be_read=False)
        for name in (name for name in rates if rates[name].origin.source <= origin.source):
            bindings.bind(name, settings.model.dropout, origin)
    elif request.pretrained and not (request.is_original or objectives.chosen(settings).reads_text):
        own = {name: rate for name, rate in rates.items() if rate.origin.source > Source.DEFAULT}
        if own and not any(rate.value or rate.origin.is_users for rate in own.values()):
            _turn_dropout_on(bindings, list(own), request)


def _turn_dropout_on(bindings: Bindings, names: list[str], request: Request) -> None:
    """Turns dropout on for a model that was pre-trained without, as T5 1.1's authors ask."""
    folder = request.model_dir
    with observations.recording(None):  # A cached job is compared with its directory on each use.
        has_begun = folder and ModelDirectory(folder).steps()
        if folder and has_begun and not any(map(saved_values.bindings(folder).get, names)):
            return  # A run that began without it goes on so.
    for name in names:
        bindings.bind(name, FINE_TUNING_DROPOUT, CHOSEN)
    if not has_begun:
        console.say(
            f"Fine-tuning with dropout {FINE_TUNING_DROPOUT:g}, since {request.pretrained} was "
            "trained without. --dropout sets another rate."
        )


def check(values: RunConfig, settings: Settings, first_step: int, is_resumed: bool) -> None:
    origin, is_adamw = values.bindings.origin, settings.optimizer.optimizer == "adamw"
    is_on = {"--lora_rank": settings.run.lora_rank, "--optimizer=adamw": is_adamw}
    is_on["--teacher"] = bool(settings.run.teacher)
    for needed, names in _ONLY_WITH.items():
        given = [name for name in names if origin(PREFIX + name).is_users]
        if given and not is_on[needed]:
            raise UsageError(f"--{given[0]} has no effect without {needed}. Add that, or drop it.")
    if callable(values.learning_rate()) and first_step and not is_resumed and origin(RATE).is_users:
        console.notice(
            f"{RATE} counts from step 0, and this run begins at step {first_step:,}, so a warm-up "
            "there may be over. --warmup_steps and --schedule count from this run's start."
        )
    for name in (f"{scope}Unitransformer.label_smoothing" for scope in _SCOPES):
        if settings.optimizer.label_smoothing is not None and origin(name).is_users:
            console.notice(f"--label_smoothing takes the place of {name} ({origin(name)}).")


def optimizer(values: RunConfig, settings: Settings) -> Callable[..., Any]:
    """Returns a function that makes the optimizer from its `learning_rate`."""
    asked, is_lora, bindings = settings.optimizer.optimizer, settings.run.lora_rank, values.bindings
    if asked == "adamw":
        return functools.partial(update.AdamW, settings.optimizer)
    adafactor = mtf.optimize.AdafactorOptimizer
    if not (asked or (is_lora and bindings.refers_to(_OPTIMIZER, adafactor))):
        return values.function(_OPTIMIZER)
    if bindings.refers_to(_OPTIMIZER, adafactor):
        bindings.mark_read(_OPTIMIZER)
    if is_lora and not bindings.is_bound("AdafactorOptimizer.multiply_by_parameter_scale"):
        # Steps in proportion to the weights would hardly move adapters that begin at zero.
        return functools.partial(adafactor, multiply_by_parameter_scale=False)
    return adafactor


def schedule_takes_length(values: RunConfig, last_step: int) -> bool:
    """Tries gin's schedule, and returns whether it takes the run's length as a tensor.

    One that calculates with it in Python must have the length built in.
    """
    if not callable(schedule := values.learning_rate()):
        return True
    with tf.Graph().as_default():
        step = tf1.train.get_or_create_global_step()
        with blame_input("The learning rate schedule failed"):
            schedule(step, last_step)
        with contextlib.suppress(Exception):  # Each kind of misuse has an error of its own.
            return schedule(step, tf1.placeholder(tf.float32, [])) is not None
    return False


def z_loss(values: RunConfig, settings: Settings) -> float | None:
    """Returns 0 for AdamW, since PyTorch's loss has no such term. None leaves it to gin."""
    is_bound = any(values.bindings.is_bound(f"{s}Unitransformer.z_loss") for s in _SCOPES)
    return 0.0 if settings.optimizer.optimizer == "adamw" and not is_bound else None
