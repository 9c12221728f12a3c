"""The commands that --engine=estimator can run."""

import argparse
import dataclasses
from collections.abc import Sequence

from meshrun.cli import model_api, shorthand
from meshrun.errors import UsageError
from meshrun.estimator import engine
from meshrun.modes.session import open_session


def run(action: str, flags: argparse.Namespace, command: Sequence[str]) -> None:
    if action not in ("train", "original") or getattr(flags, "use_model_api", False):
        raise UsageError("The estimator engine runs `meshrun train` and run.mode only. Use those.")
    request = shorthand.training_request(flags, command)
    if action == "original":
        model_api.report_unread(flags)
        request = dataclasses.replace(request, use_saved_config=False)
    with open_session(request) as session:
        engine.run(
            session, "train" if action == "train" else session.config.text("run.mode") or "train"
        )
