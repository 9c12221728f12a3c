"""A setting has the same effect however it is given, and is inherited as its section says."""

import contextlib
import dataclasses
import json
import shutil

import pytest
import support
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DATA, PAIRS, REFERENCE, VOCABULARY

from meshrun.checkpoints import saved_values
from meshrun.cli.commands import parser_for
from meshrun.config.resolve import resolve
from meshrun.data.objectives import objectives
from meshrun.errors import UsageError
from meshrun.io import console
from meshrun.job import job_files
from meshrun.launch import job_folder
from meshrun.prepare.configure import configure
from meshrun.settings import saved_config
from meshrun.settings.fields import Section
from meshrun.settings.sections import FIELDS

FLAGS = [name for name, field in FIELDS.items() if field.group != "internal"]
HELD_OUT = str(REFERENCE / "validation.tsv")
# For the settings whose text has a form of its own, or has to suit the tests' file.
TEXTS = {
    "objective": objectives.names(),
    "engine": ["xla"],
    "header": ["no"],
    "encoding": ["latin-1", "cp1251"],
    "delimiter": ["tab"],
    "input_column": ["1"],
    "target_column": ["2"],
    "input_template": ["say 'it': {1}", '%d @x "{1}" \\n'],
    "target_template": ["é {2}"],
    "labels": ["0=no,1=yes"],
    "generation_config": ['{"num_beams": 2}'],
    "memory_limit": ["2GiB", "500MB"],
    "profile_steps": ["1:2"],
    "lora_targets": ["q,k", "all"],
    "freeze": [("encoder",), ("embeddings", "block_00[01]")],
    "train_file": [(HELD_OUT,)],
    "eval_file": [(str(PAIRS),)],
    "target_file": [(str(DATA / "files" / "parallel.target"),)],
    "eval_target_file": [(str(REFERENCE / "targets.txt"),)],
    "report_to": ["wandb,mlflow", "none"],
    "num_samples": [1],
    "mbr": [False],
    "precision": ["float32", "bfloat16", "float16"],
    "banned_words": [("it's",), ("%d", '@x "é" \\n')],
    "epochs": [1, 2, 1000],
    "keep_top_k": [1, 5],
    "regular_denoisers": ["4:0.2"],
    "extreme_denoisers": ["32:0.5, 2.5:.4"],
    "mode_tags": ["[R],it's %x,"],
    "mode_weights": ["1,0,0.5"],
}
# Using a model is no new run, so it keeps these of its run's.
KEPT_FOR_USE = {"seed", "batch_size", "train_file"}
KEPT_FOR_USE |= {name for name, field in FIELDS.items() if field.group == "objective"}


def values_of(name):
    field = FIELDS[name]
    if name in TEXTS or field.choices:
        return st.sampled_from(TEXTS.get(name, field.choices))
    if field.type in (int, float):
        numbers = st.integers if field.type is int else st.floats
        return numbers(
            max(field.least, 1e-9) if field.type is float else field.least, field.most or 1000
        )
    words = st.text("ab '\"%@\\é=", min_size=1, max_size=6)
    return {bool: st.booleans(), str: words, tuple: st.tuples(words)}[field.type]


def as_flags(name, value):
    return [f"--{name}={one}" for one in (value if isinstance(value, tuple) else [value])]


def command_for(name):
    is_for_predict = FIELDS[name].group in ("decoding", "predictions")
    return "predict" if is_for_predict else "train"


def resolved(command, *arguments):
    with console.muted():
        return resolve(support.request_of(command, *arguments))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A job with validation. No program runs here, so it holds none."""
    from meshrun.launch import route

    folder = tmp_path_factory.mktemp("job")
    request = support.request_of(
        "train", *support.tiny("")[2:], f"--eval_file={HELD_OUT}", "--steps=9"
    )
    with console.muted(), route.launch(dataclasses.replace(request, runs_later=True)) as site:
        job_files.save(route.get_job(site), str(folder))
    return folder


@pytest.mark.parametrize("name", FLAGS)
@settings(max_examples=3)
@given(st.data())
def test_a_flag_a_binding_a_keyword_and_a_job_agree(name, job, tiny_run, data):
    field, value, command = FIELDS[name], data.draw(values_of(name)), command_for(name)
    model = [f"--model_dir={tiny_run}"] if command == "predict" else [f"--gin_file={DATA}/tiny.gin"]
    by_flag = resolved(command, *model, *as_flags(name, value)).settings
    assert by_flag[name] == value
    assert (
        resolved(command, *model, f"--gin_param={field.gin_name} = {value!r}").settings == by_flag
    )
    keywords = parser_for(command).arguments_for({name: value}, "a test")
    assert resolved(command, *model, *keywords).settings == by_flag

    command = "predict" if field.job == "use" else command
    model = [f"--model_dir={tiny_run if command == 'predict' else job / 'new'}"]
    request = support.request_of(command, f"--job={job}", *model, *as_flags(name, value))
    if field.job is None:
        with pytest.raises(UsageError, match=f"--{name} is settled"):
            job_folder.open_job(request)
        return
    # The job reads these, and they do not suit it.
    if problem := {"teacher": "The job has no --teacher", "target_file": "has 2 lines"}.get(name):
        with pytest.raises(UsageError, match=problem):
            job_folder.open_job(request)
        return
    with console.muted():
        opened = job_folder.open_job(request)
    assert opened.settings[name] == value
    if field.job == "input" and field.is_saved and command == "train":  # Its run saves it too.
        assert saved_config.settings_in(opened.config_text)[name] == value
    if field.job == "input" and command == "train":  # And a resume inherits it.
        assert opened.training.given_inputs == {name: value}


@pytest.mark.parametrize("name", [name for name in FLAGS if FIELDS[name].is_saved])
@settings(max_examples=2)
@given(st.data())
def test_a_setting_is_inherited_as_its_section_says(name, tiny_run, tmp_path_factory, data):
    field, model = FIELDS[name], [f"--gin_file={DATA}/tiny.gin", f"--train_file={PAIRS}"]
    value = data.draw(values_of(name))
    model = model[:1] if name == "train_file" else model
    asked = resolved("train", *model, f"--gin_param={field.gin_name} = {value!r}")
    with contextlib.ExitStack() as scope, console.muted():
        text = configure(asked, scope).as_text({})
    folder = shutil.copytree(tiny_run, tmp_path_factory.mktemp("saved") / "run")
    (folder / "operative_config.gin").write_text(text)
    path = folder / "model.ckpt-4.meshrun.json"
    record = json.loads(path.read_text()) | saved_values.for_record(asked.settings, text)
    path.write_text(json.dumps(record))
    is_kept = field.section is not Section.LAUNCH
    assert saved_values.read(str(folder)).get(name) == (value if is_kept else None)

    def predicts(file):
        request = support.request_of("predict", f"--model_dir={folder}")
        return resolve(dataclasses.replace(request, data_files=[str(file)])).settings[name]

    everywhere = field.section in (Section.MODEL, Section.DECODING)
    when_used = everywhere or name in KEPT_FOR_USE
    # A new run goes on training its model's adapters.
    when_tuned = everywhere or name == "lora_rank"
    tuning = [f"--pretrained={folder}", f"--train_file={VOCABULARY}"]
    for found, is_inherited in [
        (resolved("train", f"--model_dir={folder}").settings[name], is_kept),
        (predicts(PAIRS), when_used or field.section is Section.DATA),
        (predicts(REFERENCE / "inputs.txt"), when_used),
        (resolved("train", *tuning).settings[name], when_tuned),
    ][: 3 if name in ("train_file", "learning_rate") else 4]:  # --pretrained binds these anew.
        assert found == (value if is_inherited else field.default)
