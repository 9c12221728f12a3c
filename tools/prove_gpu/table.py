"""Writes a file of results as the manual's Markdown table."""

import re
import statistics
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from prove_gpu.context import Figures
from prove_gpu.parts import PARTS
from prove_gpu.results import DONE

_HEADER = ("Work", "Program", "Time", "Share of peak", "Memory", "Notes")
_PRETRAINING = "Pre-training step"
Row = Sequence[str]


def markdown(parts: dict[str, Any]) -> str:
    """Returns a line on the machine, the table, and a line for each part that is not done."""
    if not parts:
        return "No part has run.\n"
    figures = {part.name: parts.get(part.name, {}).get("figures", {}) for part in PARTS}
    peak = next(iter(parts.values()))["machine"]["peak_flops"]
    rows = [
        *_pretraining_rows(figures, peak),
        *_pair_rows(figures["pairs"], peak),
        *_decoding_rows(figures["decode"]),
        *_kernel_rows(figures["kernels"], figures["tune"]),
    ]
    table = [_line(_HEADER), "|---" * len(_HEADER) + "|", *map(_line, rows)]
    paragraphs = [_origins(parts), table, list(_unfinished(parts))]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines) + "\n"


def _origins(parts: dict[str, Any]) -> list[str]:
    lines = {}
    for part in parts.values():
        machine, prepared = part["machine"], part["prepared"]
        commits = dict.fromkeys(filter(None, [prepared["commit"], part["commit"]]))
        if prepared["rehearsal"]:
            lines["**A rehearsal with tiny models on a CPU. These are no GPU's figures.**"] = None
        line = (
            f"{machine['device']}, jax {machine['jax']}, Python {machine['python']}, meshrun "
            f"{machine['meshrun']} at commit {' and '.join(commits) or 'unknown'}."
        )
        lines[_as_text(line)] = None
    if peer := parts.get("transformers", {}).get("figures"):
        lines[_as_text(f"Transformers {peer['transformers']} on PyTorch {peer['torch']}.")] = None
    return list(lines)


def _unfinished(parts: dict[str, Any]) -> Iterator[str]:
    for name in (part.name for part in PARTS):
        if name not in parts:
            yield f"- {name}: not run."
        elif parts[name]["status"] != DONE:
            error = _as_text(textwrap.shorten(parts[name]["error"] or "", 600))
            yield f"- {name}: {_as_text(parts[name]['status'])}. {error}".rstrip()


def _pretraining_rows(figures: dict[str, Figures], peak: float | None) -> Iterator[Row]:
    fused, plain = figures["train"], figures["plain"]
    flops = (fused or plain).get("flops_per_step")
    if fused:
        notes = [fused["batch"], _loss(fused)]
        if differences := fused.get("differences"):
            notes.append(
                f"killed at step {fused['killed_at_step']} and resumed from "
                f"{fused['resumed_from_step']}: {_agreement(differences)}"
            )
        yield _PRETRAINING, "meshrun, fused attention", *_step(fused, flops, peak), "; ".join(notes)
    others = {"meshrun, plain attention": plain} | {
        f"Transformers, {name}": variant
        for part in ("transformers", "compiled")
        for name, variant in figures[part].get("variants", {}).items()
    }
    for name, other in others.items():
        if "step_seconds" in other:
            notes = [_ratio(other["step_seconds"], fused["step_seconds"])] if fused else []
            if differences := other.get("differences"):
                notes.append(f"against fused, {_agreement(differences)}")
            yield _PRETRAINING, name, *_step(other, flops, peak), "; ".join(notes)


def _pair_rows(figures: Figures, peak: float | None) -> Iterator[Row]:
    for name, run in figures.get("data_sets", {}).items():
        notes = f"{run['examples_per_second']:,.0f} examples a second; {run['batch']}; {_loss(run)}"
        program = f"meshrun, {run['attention'].partition(',')[0]} attention"
        yield f"Step on {name}", program, *_step(run, run["flops_per_step"], peak), notes


def _decoding_rows(figures: Figures) -> Iterator[Row]:
    for search, found in figures.get("searches", {}).items():
        work, ours = f"Decoding, {search}", found["meshrun"]["pass_seconds"]
        size = f"{found['sentences']} sentences of {found['tokens_each']:.0f} tokens"
        yield work, "meshrun", _spread(ours), "", "", size
        if "same_text" in found:
            theirs = found["transformers"]["pass_seconds"]
            notes = f"{_ratio(theirs, ours)}; the same text for {found['same_text']}"
            yield work, "Transformers", _spread(theirs), "", "", notes


def _kernel_rows(checked: Figures, tuned: Figures) -> Iterator[Row]:
    if layers := checked.get("layers"):
        differences = [layer["difference"] for layer in layers.values() if "difference" in layer]
        passed = sum(difference <= checked["tolerance"] for difference in differences)
        notes = f"{passed} of {len(layers)} layers agree with plain attention in float32"
        notes += f"; the largest difference is {max(differences):.2%}" if differences else ""
        yield "The kernels' check", "fused", "", "", "", notes
    for name, layer in tuned.get("layers", {}).items():
        for form, seconds in layer["seconds"].items():
            work = f"Attention, both passes: {layer['rows']} rows, {name}"
            yield work, form, f"{seconds * 1000:.3f} ms", "", "", layer["best"] * (form == "tuned")


def _step(run: Figures, flops: float | None, peak: float | None) -> Row:
    """Returns the cells for time, share of peak and memory. Without a peak, a rate stands in."""
    share = ""
    if flops:
        rate = flops / statistics.median(run["step_seconds"])
        share = f"{rate / peak:.1%}" if peak else f"{rate / 1e12:.3g} TFLOP/s"
    memory = f"{run['memory_bytes'] / 2**30:#.3g} GiB" if run["memory_bytes"] else ""
    return _spread(run["step_seconds"]), share, memory


def _spread(seconds: Sequence[float]) -> str:
    return f"{statistics.median(seconds):#.3g} s ({min(seconds):#.3g} to {max(seconds):#.3g})"


def _ratio(theirs: Sequence[float], ours: Sequence[float]) -> str:
    return f"meshrun's advantage is {statistics.median(theirs) / statistics.median(ours):.2f}x"


def _agreement(differences: dict[str, list[float]]) -> str:
    losses, norms = differences["loss_per_token"], differences["gradient_norm"]
    return (
        f"the first gradient's norm differs by {norms[0]:.2%}, and {len(losses)} losses by at "
        f"most {max(losses):.2%}"
    )


def _loss(run: Figures) -> str:
    losses = run["curves"]["loss_per_token"]
    return f"loss {losses[0]:.2f} to {losses[-1]:.2f} in {run['steps']} steps"


def _line(row: Row) -> str:
    return f"| {' | '.join(map(_as_text, row))} |"


def _as_text(text: str) -> str:
    """A file may come from anyone, and nothing in it may act as Markdown or on a terminal."""
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return re.sub(r"[\\|<>\[\]`*]", r"\\\g<0>", printable)
