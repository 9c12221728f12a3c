"""Prints a benchmark's figures as rows of a Markdown table, each with its ratio to meshrun's."""

import statistics
from collections.abc import Sequence

from measure import Measured

HEADER = "| Work | Program | Figure | meshrun's advantage |\n|---|---|---|---|"
Figure = tuple[float, str]  # A value, and how it is shown.


def spread(seconds: Sequence[float]) -> Figure:
    median = statistics.median(seconds)
    return median, f"{median:.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


def peak(run: Measured) -> Figure:
    return run.peak_bytes, f"{run.peak_bytes / 2**30:.2f} GiB"


def row(work: str, figures: dict[str, Figure], more_is_better: bool = False) -> None:
    ours = figures["meshrun"][0]
    for name, (value, text) in figures.items():
        ratio = (
            "" if name == "meshrun" else f"{ours / value if more_is_better else value / ours:.2f}x"
        )
        print(f"| {work if name == 'meshrun' else ''} | {name} | {text} | {ratio} |", flush=True)
