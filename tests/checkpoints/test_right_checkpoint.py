"""The checkpoint that is used, the settings that it is used with, and a finished run."""

import shlex
import shutil
import signal

import pytest
import support
from support import DATA, PAIRS, REFERENCE, VOCABULARY, bind, lines, refuse, succeed, tiny

import meshrun
from meshrun.errors import MeshrunError, UsageError
from meshrun.runtime.xla.programs import TrainStep

ONE = "--cpu_devices=1"
TINY = {"gin_file": DATA / "tiny.gin", "vocabulary": VOCABULARY, "cpu_devices": 1}
FEW = [tuple(line.split("\t")) for line in lines(PAIRS)[:16]]
# An untrained model gets nothing right, and of equal results the earliest is the best.
STOPS_AT_2 = [
    *("--steps=4", "--eval_every=1", "--eval_metric=exact_match", "--early_stopping=1"),
    *(f"--eval_file={REFERENCE / 'validation.tsv'}", "--eval_examples=8"),
]


def write_pairs(path, pairs):
    path.write_text("".join(f"{text}\t{target}\n" for text, target in pairs))
    return path


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped") / "model"
    assert "Stopping early" in succeed(*tiny(folder), *STOPS_AT_2)
    return folder


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared") / "job"
    succeed("prepare", folder, *tiny("")[2:], "--steps=4")
    return folder


def scored(tmp_path, *model):
    """Returns the scores, and what the command said."""
    files = [
        f"--input_file={write_pairs(tmp_path / 'few.tsv', FEW)}",
        f"--output_file={tmp_path}/s",
    ]
    out = succeed("score", *model, *files, ONE)
    return [float(line) for line in lines(tmp_path / "s")], out


@pytest.mark.parametrize("flag", ["model_dir", "pretrained"])
def test_commands_take_the_best_checkpoint_and_say_so(flag, stopped, job, tmp_path):
    export = ["export", f"--{flag}={stopped}", "--format=bundle", f"--export_dir={tmp_path}/b"]
    outs = [succeed(*export)]
    assert "Exported step 1 " in outs[0]
    for way in ([], [f"--job={job}"]):
        outs.append(scored(tmp_path, f"--{flag}={stopped}", *way)[1])
        assert f"variables from {stopped}/model.ckpt-1" in outs[-1]
    assert all(out.count("Using the best checkpoint, step 1.") == 1 for out in outs)


def test_python_takes_the_best_checkpoint_unless_the_last_is_named(stopped):
    assert meshrun.load(stopped, cpu_devices=1).step == 1
    assert meshrun.load(stopped, cpu_devices=1, checkpoint_step=-1).step == 2
    result = meshrun.train(model_dir=stopped, cpu_devices=1)
    assert result.model.step == result.metrics["step"] == 1


def test_fine_tuning_starts_from_the_best_but_by_the_originals_ways_from_the_last(
    stopped, tmp_path
):
    def start(*flags):
        with support.training_step(*tiny(tmp_path), "--steps=1", *flags) as run:
            return run.training.warm_start.source

    assert start(f"--pretrained={stopped}") == f"{stopped}/model.ckpt-1"
    assert start(*bind(f"run.init_checkpoint = '{stopped}'")) == f"{stopped}/model.ckpt-2"
    originals = [*tiny(tmp_path)[1:], "--steps=1", f"--pretrained={stopped}"]
    assert f"from {stopped}/model.ckpt-2" in succeed(*originals)


@pytest.mark.parametrize(
    ("flags", "difference"),
    [
        (["--learning_rate=0.5"], "run.learning_rate_schedule: 0.03 -> 0.5"),
        (["--seed=1"], "meshrun/seed: unbound -> 1"),
        (["--steps=2"], "run.train_steps: 4 -> 2"),
    ],
)
def test_a_finished_run_with_other_settings_is_refused(flags, difference, tiny_run, tmp_path):
    folder = shutil.copytree(tiny_run, tmp_path / "m")
    message = refuse(*tiny(folder), "--steps=4", *flags)
    assert f"differs from it: {difference}. " in message
    assert "new --model_dir" in message and "raise --steps" in message


def test_a_finished_run_goes_by_its_datas_content_and_not_by_how_it_is_launched(
    tiny_run, job, tmp_path
):
    folder = shutil.copytree(tiny_run, tmp_path / "m")
    data = shutil.copy(PAIRS, tmp_path / "data.tsv")
    launch = ["--steps=4", "--seed=0", "--log_every=3", *bind("run.keep_checkpoint_max = 2")]
    ways = [
        [*tiny(folder, data, devices=2), *launch],
        ["train", f"--job={job}", f"--model_dir={folder}", f"--train_file={data}"],
    ]
    assert all("Nothing to do" in succeed(*way) for way in ways)
    data.write_text(data.read_text().replace("one", "two", 1))
    assert all("differs from it: the content of --train_file." in refuse(*way) for way in ways)
    assert "Nothing to do" in succeed(*ways[0][1:])  # The original's command line.


def test_a_run_that_an_earlier_release_finished_is_compared_too(tmp_path):
    folder = shutil.copytree(DATA / "formats" / "1", tmp_path / "m")
    assert "Nothing to do" in succeed(*tiny(folder), "--steps=2")
    other = write_pairs(tmp_path / "other.tsv", FEW)
    assert "the content of --train_file" in refuse(*tiny(folder, other), "--steps=2")


def test_a_run_that_stopped_early_is_compared_too(stopped):
    message = refuse(*tiny(stopped), *STOPS_AT_2, "--seed=1")
    assert "meshrun/seed" in message and "raise --early_stopping" in message


def test_edited_data_does_not_repeat_the_last_epoch_of_a_finished_run(tmp_path):
    # Eight rows, so that the run's one batch ends exactly where its epoch does.
    pairs = [(f"{'1 ' * 20}{number}", "one") for number in range(8)]
    arguments = [*tiny(tmp_path / "m", write_pairs(tmp_path / "a.tsv", pairs)), "--epochs=1"]
    assert "Finished at step 1." in succeed(*arguments)
    write_pairs(tmp_path / "a.tsv", [(text, "two") for text, _ in pairs])
    message = refuse(*arguments)
    assert "the content of --train_file" in message and "raise --epochs" in message


def test_a_sweep_in_one_directory_gets_no_false_result(tmp_path):
    meshrun.train(FEW, model_dir=tmp_path / "a", steps=1, **TINY)
    with pytest.raises(UsageError, match="the content of --train_file"):
        meshrun.train(FEW[1:], model_dir=tmp_path / "a", steps=1, **TINY)


def test_a_moved_directory_finds_its_own_copy_of_the_data(tmp_path):
    meshrun.train(FEW, model_dir=tmp_path / "a", steps=1, **TINY)
    moved = (tmp_path / "a").rename(tmp_path / "b")
    for record in moved.glob("*meshrun.json"):  # As earlier releases wrote them.
        record.write_text(record.read_text().replace('"model_dir"', '"unknown"'))
    out = succeed("train", f"--model_dir={moved}", "--steps=2", ONE)
    assert "1 to 2, resuming" in out and "starts over" not in out


@pytest.mark.parametrize("saves", [False, True])
def test_a_checkpoint_keeps_the_template_that_it_was_trained_with(
    saves, tiny_run, job, tmp_path, monkeypatch
):
    folder = shutil.copytree(tiny_run, tmp_path / "m")
    expected = scored(tmp_path, f"--model_dir={tiny_run}")[0]
    if not saves:
        monkeypatch.setattr(TrainStep, "__call__", support.fail_with(MeshrunError("It failed.")))
    template = "--input_template=one two {input}"
    assert support.run(*tiny(folder), "--steps=5", template).code == (0 if saves else 1)
    older = [f"--model_dir={folder}", *(["--checkpoint_step=4"] if saves else [])]
    for way in (older, [*older, f"--job={job}"], [f"--pretrained={folder}/model.ckpt-4"]):
        assert scored(tmp_path, *way)[0] == pytest.approx(expected, rel=1e-5)
    if saves:
        assert meshrun.load(folder, cpu_devices=1).input_template == "one two {input}"
        both = [f"--eval_file={tmp_path}/few.tsv", *bind("run.eval_checkpoint_step = 'all'")]
        assert "one at a time" in refuse("eval", f"--model_dir={folder}", *both)


@pytest.mark.parametrize(
    ("number", "raised", "at"),
    [
        (signal.SIGINT, KeyboardInterrupt, 2),
        (signal.SIGINT, KeyboardInterrupt, 4),
        (signal.SIGTERM, SystemExit, 2),
    ],
)
def test_a_signal_saves_and_then_ends_a_sweep(number, raised, at, tmp_path, monkeypatch):
    call = TrainStep.__call__

    def signalled(step, state, batch, done, seed):
        if done + 1 == at:
            signal.raise_signal(number)
        return call(step, state, batch, done, seed)

    monkeypatch.setattr(TrainStep, "__call__", signalled)
    with pytest.raises(raised):
        meshrun.train(PAIRS, model_dir=tmp_path, steps=4, **TINY)
    assert [path.name for path in tmp_path.glob("*.index")] == [f"model.ckpt-{at}.index"]


def test_epochs_beyond_the_limit_are_refused_before_any_is_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "meshrun.data.batches.file_data.FileData.steps_left", support.fail_with(TimeoutError)
    )
    message = refuse(*tiny(tmp_path / "m"), "--epochs=100000")
    assert "at most 1,000" in message and "use --steps" in message


def test_a_job_that_would_cut_a_mixture_advises_the_same_sources(tmp_path):
    for name in ("a-1", "a-2", "b"):
        write_pairs(tmp_path / f"{name}.tsv", FEW)
    sources = [f"--train_file={tmp_path}/a-*.tsv", f"--train_file={tmp_path}/b.tsv"]
    model = [f"--gin_file={DATA / 'tiny_without_shapes.gin'}", f"--vocabulary={VOCABULARY}", ONE]
    succeed("prepare", tmp_path / "job", *model, *sources, "--train_weights=3,1", "--steps=2")
    write_pairs(tmp_path / "a-2.tsv", [*FEW, ("spell: 1", "one " * 50)])
    message = refuse("train", f"--job={tmp_path}/job", f"--model_dir={tmp_path}/m")
    assert "cannot hold" in message
    mend = shlex.split(message.partition("installed, run: ")[2])
    assert [word for word in mend if "train_file" in word] == sources
