"""The original's `run.mode` values."""

import functools
from collections.abc import Callable
from typing import Any

from meshrun.modes import evaluate, export, predict, score, train
from meshrun.modes.session import Session

MODES: dict[str, Callable[[Session], Any]] = {
    "train": train.train,
    "infer": predict.infer,
    "score_from_strings": score.score_from_strings,
    "score_from_dataset": score.score_from_dataset,
    "eval": evaluate.evaluate_tasks,
    "score_eval": functools.partial(evaluate.evaluate_tasks, with_scores=True),
    "perplexity_eval": evaluate.evaluate_perplexity,
    "export_infer": functools.partial(export.export_with_timestamp, with_scores=False),
    "export": functools.partial(export.export_with_timestamp, with_scores=False),
    "export_score": functools.partial(export.export_with_timestamp, with_scores=True),
}


def run_configured_mode(session: Session) -> Any:
    return MODES[session.config.choice("run.mode", tuple(MODES))](session)
