"""Draws a report's curves, its use of time, and the lengths of its data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib.ticker import MaxNLocator, PercentFormatter

from meshrun.report import canvas
from meshrun.report.run_view import RunView

Points = list[tuple[int, float]]
_MOST_POINTS = 600
_STAGES = {
    "steps": "training steps",
    "input": "waiting for input",
    "validation": "validation",
    "save": "saving",
    "compile": "compiling",
    "start_up": "starting up",
    "profile": "profiling",
    "callback": "callbacks",
}
_THROUGHPUT = {
    "tokens_per_second": "Real tokens a second",
    "step_seconds": "Seconds a step",
    "utilization": "Share of peak FLOPs",
    "input_wait_share": "Share of time waiting for input",
}


def learning(runs: Sequence[RunView]) -> list[Markup]:
    key = "loss_per_token" if all(run.curve("loss_per_token") for run in runs) else "loss"
    title = "Loss per real token" if key == "loss_per_token" else "Training loss"
    held_out = [run.validation_curve("loss") for run in runs]
    figures = [_curves(title, runs, [run.curve(key) for run in runs], held_out * (key != "loss"))]
    undrawn = always_zero(runs)
    for name in _metric_names(runs):
        if name not in undrawn and (name != "loss" or key == "loss"):
            points = [run.validation_curve(name) for run in runs]
            figures.append(_curves(f"Validation: {name}", runs, [], points))
    for name, label in (("learning_rate", "Learning rate"), ("gradient_norm", "Gradient norm")):
        figures.append(_curves(label, runs, [run.curve(name) for run in runs]))
    return [figure for figure in figures if figure]


def always_zero(runs: Sequence[RunView]) -> list[str]:
    """Returns the metrics that never leave zero, such as BLEU on targets of under four words."""
    return [
        name
        for name in _metric_names(runs)
        if all(value == 0 for run in runs for _, value in run.validation_curve(name))
    ]


def _metric_names(runs: Sequence[RunView]) -> list[str]:
    records = (record for run in runs for record in run.validation)
    return list(dict.fromkeys(name for record in records for name in record["metrics"]))


def throughput(runs: Sequence[RunView]) -> list[Markup]:
    figures = []
    for key, title in _THROUGHPUT.items():
        curves = [run.curve(key) for run in runs]
        # A run's first step is traced, and would dwarf the rest.
        curves = [points[1:] or points for points in curves]
        figures.append(_curves(title, runs, curves, is_share=title.startswith("Share")))
    return [figure for figure in figures if figure]


def time_spent(runs: Sequence[RunView]) -> Markup | None:
    runs = [run for run in runs if run.seconds]
    if not runs:
        return None
    figure = canvas.figure(9.4, 1.2 + 0.4 * len(runs))
    axes, rows, left = figure.subplots(), range(len(runs)), np.zeros(len(runs))
    for index, (stage, label) in enumerate(_STAGES.items()):
        seconds = np.array([run.seconds.get(stage, 0.0) for run in runs])
        if seconds.any():
            share = f" {seconds[0] / sum(runs[0].seconds.values()):.0%}" if len(runs) == 1 else ""
            axes.barh(rows, seconds, left=left, color=canvas.colour(index), label=label + share)
            left += seconds
    axes.set_yticks(rows, [_short_name(run.name) for run in runs])
    axes.invert_yaxis()
    axes.set_xlabel("seconds")
    figure.legend(loc="outside upper center", ncols=4)
    return canvas.svg(figure)


def lengths(name: str, feature: Mapping[str, Any]) -> Markup:
    sizes, counts = np.array(feature["histogram"]).T
    limit = feature["length"]
    # One huge example must not squeeze the rest into a bar, so the last bar takes the tail.
    end = int(max(limit, min(sizes.max(), 4 * limit)))
    width = max(1, end // 64)
    edges = np.arange(limit % width - width, end + width, width) + 0.5
    figure = canvas.figure()
    axes = figure.subplots()
    for is_cut, shade in ((False, canvas.colour(0)), (True, canvas.colour(5))):
        chosen = (sizes > limit) == is_cut
        axes.hist(np.minimum(sizes[chosen], end), list(edges), weights=counts[chosen], color=shade)
    axes.axvline(limit + 0.5, color=canvas.colour(5), linestyle="--")
    axes.set_title(f"{name}: {feature['truncated_share']:.1%} truncated at {limit} (dashed)")
    tail = f"; the last bar holds all up to {sizes.max():,}" if sizes.max() > end else ""
    axes.set(xlabel=f"tokens{tail}", ylabel="examples", xlim=(0, None))
    return canvas.svg(figure)


def _curves(
    title: str,
    runs: Sequence[RunView],
    training: Sequence[Points],
    validation: Sequence[Points] = (),
    is_share: bool = False,
) -> Markup | None:
    """Draws one chart. `training` and `validation` each hold a curve for every run, or none."""
    if not any([*training, *validation]):
        return None
    figure = canvas.figure()
    axes, legend = figure.subplots(), []
    has_both = any(training) and any(validation)
    for curves, kind in ((training, "training"), (validation, "validation")):
        for index, points in enumerate(curves):
            if points:
                (line,) = axes.plot(
                    *_downsample(points).T,
                    color=canvas.colour(index + (kind == "validation" and len(runs) == 1)),
                    marker="o" if kind == "validation" or len(points) == 1 else "",
                    linestyle="--" if kind == "validation" and has_both else "-",
                    linewidth=1.3,
                    markersize=4,
                )
                parts = [_short_name(runs[index].name)] * (len(runs) > 1) + [kind] * has_both
                legend += [(line, ", ".join(parts))] * bool(parts)
    if legend:
        axes.legend(*zip(*legend, strict=True))
    values = [value for points in (*training, *validation) for _, value in points]
    if "oss" in title and 0 < 20 * min(values) < max(values):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    elif not validation and min(values) >= 0 < max(values):
        axes.set_ylim(0, 1.1 * max(values))
    if is_share:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.grid(axis="y", alpha=0.25)
    axes.set(title=title, xlabel="step")
    return canvas.svg(figure)


def _downsample(points: Points) -> np.ndarray:
    """Averages neighbouring points, so that the page's size does not grow with the run."""
    parts = np.array_split(np.array(points, float), min(len(points), _MOST_POINTS))
    return np.array([part.mean(axis=0) for part in parts])


def _short_name(name: str) -> str:
    return name if len(name) <= 28 else f"...{name[-25:]}"
