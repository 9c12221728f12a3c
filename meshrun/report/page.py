"""Writes the report's HTML page from the runs' figures and tables."""

import os
from collections.abc import Sequence
from typing import Any

import jinja2

from meshrun import __version__
from meshrun.data.writers import line_output
from meshrun.errors import UsageError, blame_input
from meshrun.io import console, storage
from meshrun.report import canvas, charts, mesh_picture, run_view
from meshrun.settings import gin_names
from meshrun.telemetry.placement import costly_ops, placement

# meshrun sets these for itself, or the summary shows them already.
_BOOKKEEPING = (
    r"get_variable_dtype\.(master|slice)_dtype|run\.(mode|model_dir|mesh_devices|autostack)"
    r"|meshrun/(fitted|shaped)_lengths|adafactor_decay_rate_pow\.offset"
    r"|serialize_num_microbatches\.\w+"
)
_FILE = "report.html"


def write(model_dirs: Sequence[str], output_file: str | None) -> None:
    if not model_dirs:
        raise UsageError("Name the run to report on: meshrun report MODEL_DIR.")
    path = output_file or (os.path.join(model_dirs[0], _FILE) if len(model_dirs) == 1 else _FILE)
    if not path.lower().endswith((".html", ".htm")):  # A slip must not cost a run's own file.
        raise UsageError(f"The report is a web page. End --output_file in .html, not {path!r}.")
    line_output.check_destination(path, [])
    damaged = f"The records in {console.listed(model_dirs)} are not as meshrun writes them"
    with blame_input(damaged, "Restore or remove any that were edited."), canvas.style():
        page = render([run_view.load(folder) for folder in model_dirs])
    storage.write(path, page.encode(errors="replace"))
    console.say(f"Wrote {path}.")


def render(runs: Sequence[run_view.RunView]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("page.html").render(
        version=__version__,
        runs=[_details(run) for run in runs],
        summary=_summary(runs),
        differences=_differences(runs),
        learning=charts.learning(runs),
        always_zero=charts.always_zero(runs),
        throughput=charts.throughput(runs),
        time_spent=charts.time_spent(runs),
        device_headers=placement.HEADERS,
        op_headers=costly_ops.HEADERS,
    )


def _details(run: run_view.RunView) -> dict[str, Any]:
    facts, groups = run.facts, run.weight_groups()
    kept = [record for record in run.validation if record.get("kept")]
    sampled = next(reversed(kept or run.validation), {})
    profile, features = facts.get("profile", {}), facts.get("data", {}).get("features", {})
    return {
        "view": run,
        "status": run.placement and placement.status(run.placement),
        "devices": run.placement and placement.table(run.placement),
        "mesh": run.placement and mesh_picture.devices(run.placement),
        "weights": groups and mesh_picture.weights(groups, dict(facts["mesh"])),
        "lengths": [charts.lengths(name, feature) for name, feature in features.items()],
        "sampled": sampled if sampled.get("samples") else None,
        "profile": profile,
        "ops": [costly_ops.cells(op) for op in profile.get("ops", [])],
    }


def _summary(runs: Sequence[run_view.RunView]) -> list[list[str]]:
    """Returns rows of a label and a cell for each run. A row that no run has is left out."""

    def latest(key: str, form: str) -> list[str]:
        return ["" if run.latest(key) is None else format(run.latest(key), form) for run in runs]

    def best(run: run_view.RunView) -> str:
        if not run.best:
            return ""
        flat = charts.always_zero([run])
        shown = [f"{n} {value:.4g}" for n, value in run.best["metrics"].items() if n not in flat]
        return f"step {run.best['step']:,}: {', '.join(shown[:3])}"

    memory = [max((run.latest("memory_bytes") or {}).values(), default=0) for run in runs]
    rows = {
        "status": [run.status for run in runs],
        "last loss per token": latest("loss_per_token", ".4g"),
        "over padding too": latest("loss", ".4g"),
        "best validation": [best(run) for run in runs],
        "epochs": latest("epoch", ".2f"),
        "real tokens a second": latest("tokens_per_second_overall", ",.0f"),
        "share of peak FLOPs (MFU)": latest("utilization", ".1%"),
        "memory a device": [console.size(used) if used else "" for used in memory],
    }
    plans = [run.facts.get("plan", {}) for run in runs]
    for label in ("model", "mesh", "batch", "precision"):
        rows[label] = [plan.get(label, "") for plan in plans]
    return [[label, *cells] for label, cells in rows.items() if any(cells)]


def _differences(runs: Sequence[run_view.RunView]) -> list[list[str]]:
    values = [{setting["name"]: setting["value"] for setting in run.settings} for run in runs]
    names = sorted(n for n in set().union(*values) if not gin_names.matches(_BOOKKEEPING, n))
    rows = [[name, *(each.get(name, "unbound") for each in values)] for name in names]
    return [row for row in rows if len(set(row[1:])) > 1]
