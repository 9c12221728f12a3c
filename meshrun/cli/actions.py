"""What each command does with its flags."""

import argparse
import dataclasses
from collections.abc import Sequence

from meshrun.cli import shorthand
from meshrun.modes import train as train_mode
from meshrun.modes.session import open_session


def train(flags: argparse.Namespace, command: Sequence[str]) -> None:
    with open_session(shorthand.training_request(flags, command)) as session:
        train_mode.train(session)


def original(flags: argparse.Namespace, command: Sequence[str]) -> None:
    request = dataclasses.replace(
        shorthand.training_request(flags, command), use_saved_config=False
    )
    with open_session(request) as session:
        session.config.choice("run.mode", ("train",))
        train_mode.train(session)
