"""What each command does with its flags."""

import argparse
import dataclasses
import json
import shlex
import sys
from collections.abc import Sequence

from meshrun import console
from meshrun import demo as demo_data
from meshrun.cli import model_api, shorthand
from meshrun.config.gin_files import MESHRUN_GIN
from meshrun.data import line_output
from meshrun.data.line_output import STANDARD_OUTPUT
from meshrun.data.text_lines import STANDARD_INPUT
from meshrun.errors import UsageError
from meshrun.modes import dispatch, inference_setup
from meshrun.modes import evaluate as evaluate_mode
from meshrun.modes import export as export_mode
from meshrun.modes import plan as plan_mode
from meshrun.modes import predict as predict_mode
from meshrun.modes import score as score_mode
from meshrun.modes import train as train_mode
from meshrun.modes.session import open_session

Flags = argparse.Namespace
Command = Sequence[str]


def original(flags: Flags, command: Command) -> None:
    model_api.report_unread(flags)
    request = shorthand.training_request(flags, command)
    if flags.use_model_api:
        model_api.run(flags, request)
        return
    with open_session(dataclasses.replace(request, use_saved_config=False)) as session:
        dispatch.run_configured_mode(session)


def train(flags: Flags, command: Command) -> None:
    with open_session(shorthand.training_request(flags, command)) as session:
        train_mode.train(session)


def plan(flags: Flags, command: Command) -> None:
    request = dataclasses.replace(shorthand.training_request(flags, command), needs_weights=False)
    with console.stdout_reserved(bool(flags.json)), open_session(request) as session:
        planned = plan_mode.plan(session, flags.target, bool(flags.estimate))
        facts = plan_mode.facts(planned)
        plan_mode.show(planned, facts)
        if flags.save_program:
            plan_mode.save_program(planned, flags.save_program)
    if flags.json:
        print(json.dumps(facts, indent=2))
    if not facts["fits"]:
        raise UsageError(f"The job does not fit on {facts['target']}. {facts['advice']}")


def predict(flags: Flags, command: Command) -> None:
    if flags.input_file == STANDARD_INPUT and sys.stdin.isatty():
        raise UsageError("There is nothing to predict from. Give --input_file, or pipe lines in.")
    with (
        console.stdout_reserved(flags.output_file == STANDARD_OUTPUT),
        open_session(shorthand.inference_request(flags, command)) as session,
    ):
        predict_mode.predict(session, flags.input_file, flags.output_file)


def score(flags: Flags, command: Command) -> None:
    with (
        console.stdout_reserved(flags.output_file == STANDARD_OUTPUT),
        open_session(shorthand.inference_request(flags, command)) as session,
    ):
        score_mode.score(session, flags.input_file, flags.target_file, flags.output_file)


def evaluate(flags: Flags, command: Command) -> None:
    with (
        console.stdout_reserved(flags.output_file == STANDARD_OUTPUT),
        open_session(shorthand.inference_request(flags, command)) as session,
    ):
        if flags.eval_file:
            records = evaluate_mode.evaluate_file(session, flags.eval_file, flags.output_file)
        else:
            records = evaluate_mode.evaluate_tasks(session)
        if flags.output_file:
            line_output.write_lines(flags.output_file, map(line_output.json_line, records))


def export(flags: Flags, command: Command) -> None:
    request = shorthand.inference_request(flags, command, "run.export_checkpoint_step")
    with open_session(request) as session:
        export_mode.export(session, flags.export_dir, flags.format)


def report(flags: Flags, command: Command) -> None:
    from meshrun.html_report import page  # The plotting library is slow to import.

    page.write([*flags.model_dirs, *flags.model_dir], flags.output_file)


def demo(flags: Flags, command: Command) -> None:
    request = shorthand.request_from(flags, command)
    folder = flags.model_dir or "demo_model"
    request = dataclasses.replace(
        request,
        model_dir=folder,
        gin_files=[str(MESHRUN_GIN / "demo.gin"), *request.gin_files],
    )
    with open_session(request) as session:
        train_mode.train(session)
    console.say("\nNow predicting, on dates that it has not seen.")
    request = dataclasses.replace(request, gin_files=[], gin_params=[], use_saved_config=True)
    with open_session(request) as session:
        run = inference_setup.set_up(session, "predict", only_one=True)
        inputs, targets = zip(*demo_data.held_out_pairs()[:8], strict=True)
        for _ in run.each_checkpoint():
            predictions = [texts[0] for texts in run.model.predict(inputs)]
            console.say("")
            console.table(
                zip(inputs, predictions, targets, strict=True), ["input", "prediction", "answer"]
            )
    console.say(f"\nTo see the run as a web page: meshrun report {shlex.quote(folder)}")
