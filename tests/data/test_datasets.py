"""Training from seqio tasks, TFDS data sets, plain text and the user's own function."""

import itertools
import json

import gin
import numpy as np
import pytest
import support
from support import (
    PAIRS,
    TOY,
    assert_same_weights,
    bind,
    losses,
    metrics,
    refuse,
    succeed,
    tiny,
    training_step,
)

from meshrun.graph.tasks import replay
from meshrun.io import console
from meshrun.libraries.compat import mtf_dataset, seqio, tf


@gin.configurable
def counting_dataset(sequence_length, vocabulary, dataset_split, size=50, pack=True):
    def example(number):
        ids = tf.concat([vocabulary.encode_tf(tf.strings.as_string(number)), [1]], 0)
        return {"inputs": ids, "targets": ids}

    dataset = tf.data.Dataset.range(size).map(example)
    return mtf_dataset.pack_or_pad(dataset, sequence_length) if pack else dataset.take(1)


def task(model_dir, name):
    arguments = [a for a in tiny(model_dir, file=None) if "--vocabulary" not in a]
    return [
        *arguments,
        *TOY,
        "--gin_file=dataset.gin",
        "--extra_ids=0",
        *bind(f"MIXTURE_NAME = '{name}'", "Unitransformer.vocab_divisor = 256"),
    ]


def test_the_users_own_function(tmp_path):
    own = [*tiny(tmp_path, file=None), *bind("run.train_dataset_fn = @counting_dataset")]
    assert "Data: counting_dataset" in succeed(*own, "--steps=2")
    assert "Skipping the 16 rows of counting_dataset" in succeed(*own, "--steps=3")


@pytest.mark.parametrize(
    ("binding", "message"), [("size = 0", "has no examples"), ("pack = False", "pack_or_pad")]
)
def test_a_broken_function_is_named(binding, message, tmp_path):
    own = bind("run.train_dataset_fn = @counting_dataset", f"counting_dataset.{binding}")
    assert message in refuse(*tiny(tmp_path, file=None), *own, "--steps=1")


def test_a_shuffled_task_resumes_exactly(tmp_path):
    succeed(*task(tmp_path / "whole", "toy"), "--steps=6")
    succeed(*task(tmp_path / "parts", "toy"), "--steps=3")
    out = succeed(*task(tmp_path / "parts", "toy"), "--steps=6")
    assert not any(doubt in out for doubt in ("made again", "is not the one", "cannot be compared"))
    assert_same_weights(tmp_path / "whole" / "model.ckpt-6", tmp_path / "parts" / "model.ckpt-6")


def read(data, count, position=None, size=8):
    """Some batches, and what was said on the way. A position is saved as JSON."""
    with console.muted(), support.overheard() as said:
        batches = data.batches(size, json.loads(json.dumps(position)))
        return list(itertools.islice(batches, count)), "\n".join(said)


def rows_of(batches):
    return np.concatenate([np.hstack([b.features[n] for n in sorted(b.features)]) for b in batches])


@pytest.fixture(scope="class", params=[True, support.thorough(False)])
def toy_rows(request, tmp_path_factory):
    """The task's data, and its first batches. Its examples are packed 32 at a time."""
    packing = bind(f"mesh_train_dataset_fn.pack = {request.param}")
    with training_step(*task(tmp_path_factory.mktemp("toy"), "toy"), "--steps=1", *packing) as run:
        yield run.data, read(run.data, 14)[0]


class TestReplay:
    """A class, so that the config which `toy_rows` holds open ends with it."""

    def test_it_packs_only_the_last_group_and_shows_progress(self, toy_rows, monkeypatch):
        data, whole = toy_rows
        monkeypatch.setattr(replay, "SECONDS_BETWEEN_REPORTS", 0)
        position = whole[9].position
        rest, said = read(data, 8, position, size=4)
        np.testing.assert_array_equal(rows_of(rest), rows_of(whole[10:]))
        assert rest[-1].position == whole[-1].position
        counts = position["packing"]
        assert counts["rows_before_group"] > 80 - 32 and "made again" not in said
        assert f"Skipped 20 of {counts['examples_before_group']} examples; " in said
        assert "Skipping the 80 rows of the task toy" in said and "warning" not in said

    def test_an_earlier_releases_position(self, toy_rows, monkeypatch):
        data, whole = toy_rows
        monkeypatch.setattr(replay, "SECONDS_BETWEEN_REPORTS", 0)
        rest, said = read(data, 4, {"source": "the task toy", "rows": 80})
        np.testing.assert_array_equal(rows_of(rest), rows_of(whole[10:]))
        assert "Skipped 40 of 79 rows; " in said and "changed" not in said

    def test_a_wrong_count_of_examples_costs_only_time(self, toy_rows):
        data, whole = toy_rows
        position = whole[9].position
        miscounted = position["packing"] | {"examples_before_group": 32}
        rest, said = read(data, 4, position | {"packing": miscounted})
        np.testing.assert_array_equal(rows_of(rest), rows_of(whole[10:]))
        assert "every row is made again" in said and "warning" not in said


def test_progress_keeps_pace_with_what_is_skipped(monkeypatch):
    monkeypatch.setattr(replay, "SECONDS_BETWEEN_REPORTS", 0)
    events = []

    def numbers():
        for number in range(6):
            events.append(number)
            yield number

    dataset = tf.data.Dataset.from_generator(numbers, tf.int32)
    with console.diverted(lambda _, message: events.append(message.split(";")[0])):
        assert list(replay.skipping(dataset, 3, "row").as_numpy_iterator()) == [3, 4, 5]
    assert events == [0, 1, "Skipped 1 of 3 rows", 2, "Skipped 2 of 3 rows", 3, 4, 5]


def test_a_new_seed_and_length_are_listed_and_start_the_task_over(tmp_path):
    arguments = [*task(tmp_path, "toy"), "--steps=1"]
    with training_step(*arguments) as run:
        (first,), _ = read(run.data, 1)
    with training_step(*arguments, "--seed=5", "--input_sequence_length=40") as run:
        (again,), said = read(run.data, 1, first.position)
    assert "(seed: 0 -> 5; length of inputs: 32 -> 40), so the task toy starts from its" in said
    assert again.position["rows"] == 8


def test_other_rows_under_the_same_name_are_warned_of(tmp_path):
    own = [*tiny(tmp_path, file=None), *bind("run.train_dataset_fn = @counting_dataset")]
    with training_step(*own, "--steps=1") as run:
        (first,), _ = read(run.data, 1)
        assert "warning" not in read(run.data, 1, first.position)[1]
    with training_step(*own, "--steps=1", *bind("counting_dataset.size = 7")) as run:
        assert "Row 8 of counting_dataset is not the one" in read(run.data, 1, first.position)[1]


def test_an_unknown_task_is_refused(tmp_path):
    assert "Did you mean toy?" in refuse(*task(tmp_path, "toi"), "--steps=1")


def test_a_tfds_data_set_trains_through_a_mixture(tmp_path):
    import tensorflow_datasets as tfds
    import toy_task

    from meshrun.libraries import compat

    class ToyPairs(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {name: tfds.features.Text() for name in ("inputs", "targets")}
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            for number in range(40):
                yield (
                    number,
                    {"inputs": "green " * (number % 3 + 1), "targets": "tiger tiger tiger"},
                )

    with compat.tfds_may_use_gcs(False):
        ToyPairs(data_dir=tmp_path / "tfds").download_and_prepare()
    seqio.TaskRegistry.add(
        "from_tfds",
        source=seqio.TfdsDataSource("toy_pairs:1.0.0"),
        preprocessors=[seqio.preprocessors.tokenize, seqio.preprocessors.append_eos_after_trim],
        output_features={
            name: seqio.Feature(toy_task.VOCABULARY) for name in ("inputs", "targets")
        },
    )
    seqio.MixtureRegistry.add("both", [("from_tfds", 1), ("toy", 1)])
    arguments = [
        *task(tmp_path / "model", "both"),
        f"--t5_tfds_data_dir={tmp_path}/tfds",
        "--steps=30",
    ]
    with training_step(*arguments) as run:
        targets = next(run.data.batches(8, None)).features["targets"].ravel()
    text = toy_task.VOCABULARY.tokenizer.decode(targets.tolist())
    assert "tiger tiger tiger" in text and set(text.split()) - {"tiger"}
    succeed(*arguments)
    assert losses(tmp_path / "model")[-1] < losses(tmp_path / "model")[0]


def test_span_corruption_on_a_text_file(tmp_path):
    text = tmp_path / "corpus.txt"
    text.write_text("".join(line.split("\t")[1] + "\n" for line in PAIRS.read_text().splitlines()))
    arguments = [*tiny(tmp_path / "model", text), "--objective=span_corruption", "--steps=30"]
    with training_step(*arguments) as run:
        batch = next(run.data.batches(8, None)).features
    for name in ("inputs", "targets"):  # The first sentinel is the last id, once in each example.
        np.testing.assert_array_equal(
            (batch[name] == 183).sum(1), batch[f"{name}_segmentation"].max(1)
        )
    succeed(*arguments)
    assert losses(tmp_path / "model")[-1] < 0.8 * losses(tmp_path / "model")[0]
    assert "sentinel" in refuse(
        *tiny(tmp_path / "other", text), "--objective=span_corruption", "--extra_ids=0"
    )


def test_a_language_model_reads_plain_text(tmp_path):
    text = tmp_path / "corpus.txt"
    text.write_text("one two three " * 40 + "\n")
    succeed(*tiny(tmp_path / "model", text), *bind("run.model_type = 'lm'"), "--steps=10")
    assert metrics(tmp_path / "model")[-1]["loss"] < metrics(tmp_path / "model")[0]["loss"]


def test_unbound_lengths_are_fitted_to_the_file(tmp_path):
    model = ["--gin_file=models/t5.1.0.small.gin", *bind("num_layers = 1")]
    arguments = [a for a in tiny(tmp_path) if "tiny.gin" not in a] + [*model, "--steps=1"]
    with training_step(*arguments, "--target_sequence_length=20") as run:
        assert (run.data.lengths, run.job.plan.batch_size) == ({"inputs": 32, "targets": 20}, 8)
        assert run.job.settings.run.shaped_lengths == ("inputs",)
