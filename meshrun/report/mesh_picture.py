"""Draws the mesh as a grid of devices, and the weights as blocks cut along its axes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from markupsafe import Markup
from matplotlib.patches import Rectangle

from meshrun.io import console
from meshrun.report import canvas

_MOST_LABELS = 64
_LONGEST_ROW = 8
_GROUPS_SHOWN = 4


def devices(placement: Mapping[str, Any]) -> Markup:
    """Draws a row for each index of the mesh's first axis, and a colour for each model shard."""
    found = placement["devices"]
    first, *others = found[0]["coordinates"]
    parts = sorted({tuple(device["coordinates"][a] for a in others) for device in found})
    columns = len(parts) if len(parts) > 1 else min(len(found), _LONGEST_ROW)
    rows = math.ceil(len(found) / columns)
    figure = canvas.figure(min(9.4, max(2.4, 1.15 * columns + 0.5)), min(7, 0.75 * rows + 0.6))
    axes = figure.subplots()
    for index, device in enumerate(found):
        row, column = divmod(index, columns)
        is_idle = device["ops_executed"] == 0
        shade = canvas.GREY if is_idle else canvas.colour(column % len(parts))
        axes.add_patch(Rectangle((column + 0.04, row + 0.05), 0.92, 0.9, color=shade, alpha=0.3))
        if len(found) <= _MOST_LABELS and columns <= _LONGEST_ROW:
            work = "idle" if is_idle else console.size(device["parameter_bytes"])
            label = f"{placement['platform']}:{device['id']}\n{work}"
            axes.text(column + 0.5, row + 0.5, label, ha="center", va="center")
    _hide_frame(axes, columns, rows)
    axes.set_title(placement["mesh_shape"])
    if len(parts) > 1:
        axes.set(xlabel=", ".join(others), ylabel=first)
    return canvas.svg(figure)


def weights(
    groups: Sequence[tuple[list[str], Mapping[str, Any]]], mesh: Mapping[str, int]
) -> Markup:
    groups = groups[:_GROUPS_SHOWN]
    figure = canvas.figure(1.9 * len(groups), 2.3)
    panels = figure.subplots(1, len(groups), squeeze=False)[0]
    for axes, (names, weight) in zip(panels, groups, strict=True):
        dims = list(zip(weight["dims"], weight["axes"], strict=True))
        # Two dimensions can be drawn: those that are split, and then the longest.
        sides = sorted(dims, key=lambda dim: (dim[1] is None, -dim[0][1]))[:2]
        columns, rows = [*(mesh.get(axis, 1) for _, axis in sides), 1, 1][:2]
        for part in range(columns * rows):
            row, column = divmod(part, columns)
            shade = canvas.colour(part) if columns * rows > 1 else canvas.GREY
            axes.add_patch(Rectangle((column, row), 1, 1, fc=shade, ec="white", alpha=0.3))
            places = [f"{a}={i}" for (_, a), i in zip(sides, (column, row), strict=False) if a]
            if columns * rows <= 8:
                label = "\n".join(places) or "whole on\nevery device"
                turn = 90 if columns > 2 else 0
                axes.text(column + 0.5, row + 0.5, label, ha="center", va="center", rotation=turn)
        _hide_frame(axes, columns, rows)
        setters = (axes.set_xlabel, axes.set_ylabel)
        for set_label, ((name, size), axis) in zip(setters, sides, strict=False):
            set_label(f"{name} {size:,}" + (f"\nin {mesh[axis]} over {axis}" if axis else ""))
        more = f"\nand {len(names) - 1} like it" if len(names) > 1 else "\n"
        axes.set_title("/".join(names[0].split("/")[-2:])[-24:] + more, fontsize=9)
    return canvas.svg(figure)


def _hide_frame(axes: Any, width: int, height: int) -> None:
    axes.set(xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[])
    axes.spines[:].set_visible(False)
