"""What a run says, and what it leaves to --verbose."""

import re
import shlex
import shutil

import pytest
from support import PAIRS, TOY, bind, copy_of, lines, metrics, refuse, run, succeed, tiny

from meshrun.cli.commands import COMMANDS, ORIGINAL, parser_for


def test_a_normal_run_fits_on_one_screen_and_asks_nothing(tmp_path):
    (tmp_path / "valid.tsv").write_text("\n".join(lines(PAIRS)[:8]))
    flags = [f"--eval_file={tmp_path}/valid.tsv", "--steps=40", "--log_every=1"]
    out = succeed(*tiny(tmp_path / "m"), *flags)
    assert len(out.splitlines()) <= 28 and "note:" not in out
    assert out.count("Reading ") == 2 and "Placement" in out
    shown = float(re.search(r"step 40/40  loss (\S+)", out)[1])
    last = metrics(tmp_path / "m")[-1]
    assert shown == pytest.approx(last["loss_per_token"], rel=1e-3)
    assert shown > 1.1 * last["loss"]


def test_verbose_has_the_rest(tmp_path):
    details = ("packing efficiency", "median", "  why ", "  precision ", "cpu:0")
    brief = succeed(*tiny(tmp_path / "a"), "--steps=1")
    verbose = succeed(*tiny(tmp_path / "b"), "--steps=1", "--verbose")
    assert [text for text in details if text in verbose and text not in brief] == list(details)


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_help_opens_with_an_example_that_parses(name):
    start = COMMANDS.get(name, ORIGINAL)
    command, *words = shlex.split(start.example)
    parser_for(command).parse(words)
    text = parser_for(name or None).format_help()
    opening = "\n".join(text.splitlines()[:32])
    assert f"meshrun {start.example}" in opening
    for flag in start.usual_flags.split():
        assert f"\n  --{flag} " in opening and text.count(f"\n  --{flag} ") == 1


def test_much_truncation_is_a_warning_with_the_length_that_fits(tmp_path):
    (tmp_path / "a.tsv").write_text("".join(f"{'red ' * n}\tone\n" for n in range(40, 60)))
    out = succeed(*tiny(tmp_path / "m", tmp_path / "a.tsv"), "--steps=1")
    assert "warning: 100.0% of the inputs are cut to 32 tokens. --input_sequence_length 64" in out


def test_steps_override_a_gin_file_without_a_warning_and_a_gin_param_with_one(tmp_path):
    (tmp_path / "long.gin").write_text("run.train_steps = 500")
    out = succeed(*tiny(tmp_path / "a"), f"--gin_file={tmp_path}/long.gin", "--steps=1")
    assert "Finished at step 1." in out and "has no effect" not in out
    out = succeed(*tiny(tmp_path / "b"), *bind("run.train_steps = 500"), "--steps=1")
    assert "Finished at step 1." in out and "run.train_steps (--gin_param) has no effect" in out


def test_a_name_is_offered_only_if_it_is_near(tmp_path):
    unread = bind("sequences_per_batch = 4", "linear_warmup.steps_or_fraction = 3")
    out = succeed(*tiny(tmp_path), "--steps=1", *unread)
    batch, warmup = (line for line in out.splitlines() if "has no effect" in line)
    assert batch.endswith("is run.batch_size.") and warmup.endswith("nothing in this run reads it.")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--beam_size=1000000000"], "beam_size must be at most 1,024"),
        (["--batch_size=1000000000"], "batch_size must be at most 1,048,576"),
        (["--max_decode_length=1000000000"], "max_decode_length must be at most 1,048,576"),
        (
            ["--keep_top_k=100000", "--temperature=1"],
            "--keep_top_k is 100,000, and the vocabulary's",
        ),
        (bind("Bitransformer.decode.beam_size = 2000"), "beam_size must be at most 1,024, not 2"),
        (['--generation_config={"num_beams": 2000}'], "--beam_size is 2,000, and the limit is"),
        (bind("run.batch_size = 1000000000"), "over the limit of 134,217,728 tokens"),
    ],
)
def test_absurd_sizes_are_refused(flags, message, tiny_run):
    assert message in refuse("predict", f"--model_dir={tiny_run}", f"--input_file={PAIRS}", *flags)


def test_a_path_that_exists_is_never_a_pattern(tiny_run, tmp_path):
    folder = shutil.copytree(tiny_run, tmp_path / "[old] models" / "m")
    (folder / "in [1].txt").write_text("spell: 1\tone\n")
    flags = [f"--input_file={folder}/in [1].txt", "--cpu_devices=1"]
    for name, model in (("a", tiny_run), ("b", folder)):
        succeed("score", f"--model_dir={model}", *flags, f"--output_file={tmp_path / name}")
    assert len(lines(tmp_path / "a")) == 1 and lines(tmp_path / "a") == lines(tmp_path / "b")
    out = succeed("train", f"--model_dir={folder}", "--cpu_devices=1", "--steps=5")
    assert "4 to 5, resuming" in out and (folder / "model.ckpt-5.index").exists()


def test_a_missing_index_is_named(tiny_run, tmp_path):
    folder = shutil.copytree(tiny_run, tmp_path / "m")
    for index in folder.glob("*.index"):
        index.unlink()
    for flag in (
        f"model_dir={folder}",
        f"pretrained={folder}",
        f"pretrained={folder}/model.ckpt-4",
    ):
        message = refuse("predict", f"--{flag}", f"--input_file={PAIRS}")
        assert f"{folder}/model.ckpt-4.index is missing" in message


@pytest.mark.parametrize("is_saved", [True, False])
def test_a_task_with_another_vocabulary_is_named(is_saved, tmp_path):
    model = tmp_path / "m"
    succeed(*tiny(model), "--vocabulary=bytes", "--steps=1")
    if not is_saved:
        (model / "vocabulary.json").unlink()
    task = [*TOY, "--mixture_or_task=toy", "--cpu_devices=1"]
    result = run("eval", f"--model_dir={model}", *task)
    assert result.code == 2 and "The task toy brings its own" in result.err
    assert "--vocabulary" not in result.err


def test_a_report_lists_no_bookkeeping_among_the_differences(tiny_run, tmp_path):
    from meshrun.report import page, run_view

    theirs = copy_of("t5_1_0", tmp_path)
    config = theirs / "operative_config.gin"
    config.write_text(config.read_text() + "\nrun.mode = 'eval'\n")
    names = [
        row[0] for row in page._differences(list(map(run_view.load, map(str, [tiny_run, theirs]))))
    ]
    assert any(name.endswith("train_steps") for name in names)
    assert not [name for name in names if name.endswith(("master_dtype", "run.mode"))]
