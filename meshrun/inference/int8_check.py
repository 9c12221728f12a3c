"""Compares an int8 model with float32 on its first few inputs, before any result is trusted."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from meshrun.cluster import hosts
from meshrun.errors import MeshrunError
from meshrun.inference.runner import Example, Runner
from meshrun.io import cache, console
from meshrun.layout import MeshLayout, Precision
from meshrun.libraries import versions
from meshrun.runtime.devices import runtime

if TYPE_CHECKING:
    from meshrun.inference.text_model import TextModel

Item = TypeVar("Item")
INPUTS, TOKENS = 8, 32  # To compare, and of each one's target.
# Of the mean error in a token's log-probability. t5-small has under 0.04.
TOLERANCE = 0.1
_PASSES = "int8_checks"  # A folder of the cache.
Scored = tuple[Sequence[Example], Sequence[Sequence[float]]]  # With int8's score of each token.


def few_of(items: Sequence[Item]) -> Sequence[Item]:
    """Returns those to compare, from all over the items."""
    return items[:: max(1, len(items) // INPUTS)][:INPUTS]


def require_pass(model: "TextModel", in_int8: Callable[[], Scored]) -> None:
    """Raises if `in_int8` is far from float32. It is called once for a checkpoint's first use."""
    runner = model.runner
    if runner.int8_state != "unchecked":
        return
    job, source = runner.job, runner.weights.source
    assert source is not None
    key = repr([versions.code_digest(), source.identity, job.model, job.target.kind, TOLERANCE])
    if not all(hosts.gather(cache.read(_PASSES, key) is not None)):
        runner.int8_state = "checking"
        try:
            examples, ours = in_int8()
        finally:
            runner.use(source)  # The two sets of weights are never held at once.
        with console.muted():
            error = mean_error(ours, model.on(_in_float32(runner)).token_scores(examples))
        _judge(hosts.from_first(error), source.name, len(examples))
        if len(examples) == INPUTS:
            cache.write(_PASSES, key, b"passed")
    runner.int8_state = "trusted"


def mean_error(ours: Sequence[Sequence[float]], exact: Sequence[Sequence[float]]) -> float:
    """Returns the mean difference of log-probabilities. Below -1, it is relative to their size."""
    found, expected = np.concatenate(ours), np.concatenate(exact)
    errors = np.abs(found - expected) / np.maximum(1, np.minimum(-found, -expected))
    return float(errors.sum() / max(INPUTS, len(errors)))  # One close call is no verdict.


def _judge(error: float, name: str, count: int) -> None:
    measured = (
        f"On {console.counted(count, 'input')}, a token's log-probability is {error:.2g} from "
        "float32's on average"
    )
    if not error <= TOLERANCE:
        raise MeshrunError(
            f"{name} does not keep its results in int8. {measured}, and the limit is "
            f"{TOLERANCE}. Leave out --precision=int8."
        )
    console.say(f"int8 passes its check. {measured}.")


def _in_float32(runner: Runner) -> Runner:
    """Returns a runner of the same weights. One host uses its CPU, where float32 has room."""
    placed, job = runner.placed, runner.job
    model = dataclasses.replace(job.model, precision=Precision(stored=job.model.precision.stored))
    job = dataclasses.replace(job.with_unfused_inference(), mode="score", model=model)
    if hosts.share().count == 1:
        mesh = MeshLayout(tuple((axis, 1) for axis, _ in job.plan.mesh.axes), job.plan.mesh.rules)
        plan = dataclasses.replace(job.plan, mesh=mesh)
        placed = dataclasses.replace(placed, devices=runtime.host_cpu())
        job = dataclasses.replace(job, plan=plan, target=placed.devices.as_target())
    exact = Runner(dataclasses.replace(placed, job=job), is_proved=True)
    assert runner.weights.source is not None
    exact.use(runner.weights.source)
    return exact
