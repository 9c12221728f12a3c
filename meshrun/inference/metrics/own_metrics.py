"""Metrics that are functions of the user's: finding them, and calling them."""

import contextlib
import functools
import importlib
import inspect
import os
import reprlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from meshrun.cluster import first_host
from meshrun.data.readers.columns.cells import references
from meshrun.errors import OwnCodeError, UsageError, blame_input, suggest
from meshrun.inference.metrics import reference_rows

_NEED_PATCHES = ("t5", "seqio")


class OwnMetric(NamedTuple):
    name: str
    function: Callable[..., Any]


def is_named_so(text: str) -> bool:
    return ":" in text


def plain_name(text: str) -> str:
    """Returns the name under which `file/module:function`, or any other metric, is reported."""
    file, slash, metric = text.rpartition("/")
    return file + slash + metric.rpartition(":")[2]


def of(given: Any) -> OwnMetric:
    """Returns the metric of a function, or of `module:function`."""
    if isinstance(given, OwnMetric):
        return given
    if isinstance(given, str):
        return OwnMetric(plain_name(given), _imported(given))
    if not callable(given):
        raise UsageError(f"A metric is a name or a function, not {reprlib.repr(given)}.")
    inner = given.func if isinstance(given, functools.partial) else given
    name = getattr(inner, "__name__", type(inner).__name__)
    return OwnMetric("metric" if name == "<lambda>" else name, given)


def all_of(given: Iterable[Any]) -> tuple[OwnMetric, ...]:
    """Returns the functions among some metrics, each once."""
    found: dict[str, OwnMetric] = {}
    for metric in (of(one) for one in given if not isinstance(one, str) or is_named_so(one)):
        if found.setdefault(metric.name, metric).function != metric.function:
            raise UsageError(f"Two metrics are called {metric.name}. Give each a name of its own.")
    return tuple(found.values())


def _imported(text: str) -> Callable[..., Any]:
    name, _, function = text.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # Last, so that a stray file cannot hide a library.
    fix = "Name it as module:function, with the module in this folder or on PYTHONPATH."
    with blame_input(f"Cannot import the metric {text}", fix):
        if name.partition(".")[0] in _NEED_PATCHES:
            importlib.import_module("meshrun.libraries.compat")
        module = importlib.import_module(name.removesuffix(".py"))
    if not callable(found := getattr(module, function, None)):
        raise UsageError(f"{name} has no function {function!r}.{suggest(function, vars(module))}")
    return found


def measure(
    metrics: Sequence[OwnMetric],
    pairs: Sequence[tuple[str, str]],
    predictions: Sequence[str],
    deciding: str = "",
) -> dict[str, float]:
    """Returns the functions' figures for rows that each have a prediction.

    A function that is named `deciding` may return its one figure in a dict, under any key.
    """
    if not metrics:
        return {}
    numbers = reference_rows.example_numbers(pairs).tolist()
    examples = reference_rows.merge(pairs, numbers)
    answers = list(dict.fromkeys(zip(numbers, predictions, strict=True)))
    values: dict[str, float] = {}
    for metric in metrics:
        arguments = {  # Afresh, since a function may change them.
            "inputs": [str(examples[number][0]) for number, _ in answers],
            "targets": [str(examples[number][1]) for number, _ in answers],
            "references": [list(references(examples[number][1])) for number, _ in answers],
            "predictions": [text for _, text in answers],
        }
        call = functools.partial(_figures, metric, arguments, metric.name == deciding)
        values |= first_host.call(f"The metric {metric.name}", call)
    return values


def _figures(metric: OwnMetric, arguments: Mapping[str, Any], decides: bool) -> dict[str, float]:
    names: list[str] = []
    with contextlib.suppress(ValueError):  # Some built-in functions have no signature.
        names = list(inspect.signature(metric.function).parameters)
    wanted = [name for name in names if name in arguments]
    if wanted and _binds(metric.function, wanted):
        result = metric.function(**{name: arguments[name] for name in wanted})
    else:  # As in t5 and scikit-learn, unless the first parameter's name says otherwise.
        pair = [arguments["targets"], arguments["predictions"]]
        result = metric.function(*(pair[::-1] if "pred" in "".join(names[:1]) else pair))
    if not isinstance(result, Mapping):
        result = {metric.name: result}
    elif decides and len(result) == 1:
        result = dict.fromkeys([metric.name], *result.values())
    if "loss" in result:
        raise OwnCodeError(f"The metric {metric.name} would hide the loss. Give it another name.")
    for name, value in result.items():
        if isinstance(value, str) or not hasattr(value, "__float__") or np.ndim(value):
            raise OwnCodeError(
                f"The metric {metric.name} gave {reprlib.repr(value)} for {name}. Have it return "
                "a number, or a dict of numbers."
            )
    return {str(name): float(value) for name, value in result.items()}


def _binds(function: Callable[..., Any], names: Sequence[str]) -> bool:
    try:
        return bool(inspect.signature(function).bind(**dict.fromkeys(names)))
    except TypeError:
        return False
