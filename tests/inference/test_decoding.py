"""meshrun's decoding loop: against Mesh-TF's, and whatever the batch, the order and the mesh."""

import contextlib
import copy
import dataclasses
import itertools
import json
import random

import jax
import numpy as np
import pytest
import support
from plans import needs_compiler, needs_libtpu, with_compiler
from scipy import stats
from support import (
    REFERENCE,
    ROOT,
    TOY,
    beams_of,
    bind,
    change_weights,
    decoded,
    lines,
    refuse,
    searching,
    succeed,
)

from meshrun.errors import MeshrunError, UsageError
from meshrun.inference import choices as choosing
from meshrun.inference.decoding import (
    batch,
    controls,
    entries,
    moves,
    queue,
    samples,
    schedule,
    search_rules,
    shape_choice,
    shapes,
    slots,
)
from meshrun.inference.decoding.logits import Logits
from meshrun.io import console
from meshrun.launch.builder import ReopeningBuilder

T5 = [*TOY, f"--pretrained={REFERENCE / 't5_1_0'}", "--input_sequence_length=32"]
HARD = lines(REFERENCE / "hard_inputs.txt")
TEXTS = ["", *HARD, *lines(REFERENCE / "inputs.txt"), "spell: 1 " * 30]
SEARCHES = [
    {},
    {"beam_size": 4},
    {"temperature": 2.0, "top_p": 0.95, "repetition_penalty": 1.2, "no_repeat_ngram_size": 2},
    {"beam_size": 4, "forced_prefix": "two", "banned_words": ("three", "four five")},
]
ON_A_MESH = ["--cpu_devices=4", *support.mesh("batch:2,model:2", 4)]


@contextlib.contextmanager
def opened(*arguments):
    with support.text_model("--max_decode_length=32", *arguments) as model:
        yield model


@pytest.fixture(scope="module")
def model():
    """With its programs built, and gin's config closed again, so that others can be opened."""
    with opened(*T5) as loaded:
        for settings in SEARCHES:
            decoded(loaded, TEXTS, **settings)
        loaded.runner.placed = dataclasses.replace(loaded.runner.placed, builder=ReopeningBuilder())
    return loaded


@pytest.fixture(scope="module")
def expected(model):
    return [decoded(model, TEXTS, **settings) for settings in SEARCHES]


def with_mesh_tfs_loop(model):
    other = copy.copy(model)
    other._spec = dataclasses.replace(model._spec, unsupported_reason="this test")
    return other


def recorded(case):
    return [*TOY, f"--pretrained={support.DATA}/recorded/{case}", f"--gin_file={case}.gin"]


@pytest.mark.parametrize("settings", SEARCHES)
def test_shuffling_the_inputs_changes_no_output(model, settings):
    expected, rng = decoded(model, TEXTS, **settings), random.Random(0)
    for _ in range(8):
        picks = rng.sample(range(len(TEXTS)), rng.randint(1, len(TEXTS)))
        assert decoded(model, [TEXTS[i] for i in picks], **settings) == [expected[i] for i in picks]
    assert len(set(map(tuple, expected))) > (10 if "forced_prefix" in settings else 30)


def test_samples_keyed_by_their_place_would_be_found_out(model, monkeypatch):
    places = iter(range(10**6))
    monkeypatch.setattr(samples, "key", lambda *_: (0, next(places)))
    assert decoded(model, TEXTS[::-1], **SEARCHES[2])[::-1] != decoded(model, TEXTS, **SEARCHES[2])


@pytest.mark.parametrize(
    "flags",
    [
        ["--batch_size=6", *ON_A_MESH],
        support.thorough(["--batch_size=1"]),
        support.thorough(["--batch_size=8", "--cpu_devices=4", "--shard_state=yes"]),
    ],
)
def test_the_batch_size_the_mesh_and_the_visits_change_no_output(expected, flags, monkeypatch):
    monkeypatch.setitem(slots.TOKENS_PER_VISIT, "cpu", 3)  # As on an accelerator.
    with opened(*T5, *flags) as other:
        assert other.runner.job.plan.microbatch_size < 32
        assert [decoded(other, TEXTS, **settings) for settings in SEARCHES] == expected


def test_two_batches_at_once_change_no_output(model, monkeypatch):
    results = []
    for count in (1, 2):
        monkeypatch.setattr(schedule, "_most_batches", lambda *_, count=count: count)
        results.append(decoded(model, TEXTS * 3))
    assert results[0] == results[1]


@pytest.fixture
def visits(monkeypatch):
    """For each visit: its slots, their room for outputs, and how many are in use."""
    seen, advance = [], batch.ContinuousBatch.advance

    def noted(self, *arguments):
        seen.append((self.slots.count, self.slots.positions, len(self.running)))
        return advance(self, *arguments)

    monkeypatch.setattr(batch.ContinuousBatch, "advance", noted)
    return seen


@pytest.fixture
def small_caches(monkeypatch):
    """Caches start at 4 positions, and an output that fills one soon gets a larger."""
    monkeypatch.setattr(shapes, "SMALLEST_CACHE", 4)
    monkeypatch.setattr(shape_choice, "_SHORT", 0)
    monkeypatch.setattr(
        shapes, "room", lambda length, limit: 4 if length <= 4 < limit < 33 else limit
    )


@pytest.mark.usefixtures("small_caches")
@pytest.mark.parametrize(
    ("flags", "searches"),
    [([], SEARCHES), (["--batch_size=6", *ON_A_MESH], SEARCHES[1:2])],
)
def test_outputs_that_outgrow_their_caches_go_on_and_are_the_same(
    expected, flags, searches, visits, monkeypatch
):
    monkeypatch.setitem(slots.TOKENS_PER_VISIT, "cpu", 3 if flags else 1)
    with opened(*T5, *flags) as other:
        for settings in searches:
            visits.clear()
            found = decoded(other, TEXTS, **settings)
            assert found == expected[SEARCHES.index(settings)]
            assert {room for _, room, _ in visits} == {4, 32}
            if not (settings or flags):  # No token was decoded twice.
                assert sum(used for *_, used in visits) == sum(map(len, found))


@pytest.mark.usefixtures("small_caches")
def test_a_cache_that_is_lost_in_a_move_would_be_found_out(expected, monkeypatch):
    copy_out = moves.copy_out

    def forgetful(*arguments):
        state = copy_out(*arguments)
        return state._replace(caches=jax.tree.map(lambda x: 0 * x, state.caches))

    monkeypatch.setattr(moves, "copy_out", forgetful)
    with opened(*T5) as other:
        assert decoded(other, TEXTS) != expected[0]


@pytest.mark.usefixtures("small_caches")
def test_beams_that_use_up_their_entries_go_on_and_are_the_same(expected, monkeypatch):
    monkeypatch.setattr(shapes, "room", lambda length, limit: 16 if length <= 16 else limit)
    monkeypatch.setattr(shape_choice, "_ENTRIES_READ", 3 / 16)
    paused, pause = [], batch.ContinuousBatch.pause

    def noted(self, slot):
        paused.append(dataclasses.replace(self.running[slot]))
        return pause(self, slot)

    monkeypatch.setattr(batch.ContinuousBatch, "pause", noted)
    with opened(*T5) as other:
        assert decoded(other, TEXTS, beam_size=4) == expected[1]
    assert any(one.entries > 12 and one.room <= 16 for one in paused)


def test_a_beam_never_writes_an_entry_that_is_still_read():
    draw, rows = np.random.default_rng(0), np.arange(3)[:, None]
    state, histories = entries.of_prompts(np.zeros(3, int), 4, 4, 64), np.zeros((3, 4, 0), int)
    for position in range(20):
        state, places = entries.allot(state, np.full(3, position), np.ones(3, bool), 4, True)
        assert not (histories[..., None] == np.asarray(places)[:, None, None]).any()
        parents = draw.integers(4, size=(3, 4))
        histories = np.dstack([histories, places])[rows, parents]
        state = state._replace(seen=state.seen[rows, parents])
        assert (np.nonzero(state.seen)[2].reshape(histories.shape) == np.sort(histories)).all()
        assert (state.positions[rows[..., None], histories] == np.arange(position + 1)).all()
    assert entries.needed(state).max() <= 64 < 20 * 4


def test_slots_stay_full_and_the_tail_moves_to_fewer(model, visits, monkeypatch):
    monkeypatch.setattr(schedule, "_most_batches", lambda *_: 1)
    decoded(model, TEXTS[:2])  # A step with few slots is at hand.
    visits.clear()
    lengths = list(map(len, decoded(model, TEXTS * 8)))
    assert sum(used for *_, used in visits) == sum(lengths)
    assert sum(count for count, *_ in visits) < 1.25 * sum(lengths)
    assert visits[0][0] > 8 >= visits[-1][0]


def test_the_encoders_rows_are_full_and_the_longest_inputs_come_first():
    lengths = np.random.default_rng(0).gamma(5, 7, 500).clip(3, 100).astype(int)
    inputs = [queue.Input(n, [5] * size, False, (), 9, 9, (0, 0)) for n, size in enumerate(lengths)]
    waiting, calls = queue.InputQueue(inputs), []
    while waiting:
        longest, rows = waiting.longest, waiting._pack(4, 128)
        calls.append((rows["inputs"] > 0).mean())
        assert rows["inputs_position"].max() + 1 == longest
        waiting._staged.clear()
    assert min(calls[:-1]) > 0.9 and np.mean(calls[:-1]) > 0.97


def test_beams_are_those_of_mesh_tf_on_a_batch_of_one(model):
    """Mesh-TF limits all beams by the batch's longest input, which a tight limit shows."""
    limit = bind("Bitransformer.decode.decode_length_constant = 0")
    limit += bind("Bitransformer.decode.decode_length_multiplier = 0.5")
    with opened(*T5, "--beam_size=4", *limit) as own:
        texts = TEXTS[1::3]
        ours, theirs = decoded(own, texts), with_mesh_tfs_loop(own)
        with support.overheard() as said:
            own.predict(texts)
            own.report_counts()
        assert decoded(theirs, texts) != ours
        assert [decoded(theirs, [text])[0] for text in texts] == ours
    cut = sum(ids[-1] != 1 for ids in ours)
    assert (
        f"{console.counted(cut, 'prediction')} reached the limit for beams, 0.5 times"
        in "".join(said)
    )


def test_mesh_tfs_loop_still_gives_the_originals_predictions(monkeypatch, tmp_path):
    from meshrun.inference import program_kinds

    monkeypatch.setattr(program_kinds, "_FIRST_TRY_TOKENS", 4)  # Some need a second try.
    command = ["predict", *T5, f"--input_file={REFERENCE / 'hard_inputs.txt'}", "--cpu_devices=1"]
    command += [f"--output_file={tmp_path}/out", *bind("sample_autoregressive.max_steps = 32")]
    assert "Mesh-TF's loop, since meshrun's does not cover" in succeed(*command)
    assert lines(tmp_path / "out") == lines(REFERENCE / "t5_1_0" / "hard_greedy.txt")


@pytest.mark.parametrize(
    ("case", "unsupported_reason"),
    [("own_layer", "GatedShift layers"), ("experts", "MoE1D layers")],
)
def test_a_layer_that_is_not_covered_is_named(case, unsupported_reason):
    command = ["predict", *recorded(case), f"--input_file={REFERENCE / 'inputs.txt'}"]
    message = refuse(*command, "--repetition_penalty=1.2")
    assert f"does not cover {unsupported_reason}, and Mesh-TF has no repetition_penalty" in message


@pytest.mark.parametrize("case", ["lm", support.thorough("delimited_lm"), "student_teacher"])
def test_other_model_types_decode_as_in_mesh_tf(case):
    positions = bind("Unitransformer.positional_embedding = True")
    positions += bind("Unitransformer.sinusoid_positional_embedding = True")
    flags = [*recorded(case), "--max_decode_length=8", *(positions if case == "lm" else [])]
    with opened(*flags) as own:
        # These models are untrained, and write one token for ever. Louder layers vary more.
        change_weights(own, lambda name, value: value * (1 if "embedding" in name else 4))
        ours = decoded(own, TEXTS)
        theirs = decoded(with_mesh_tfs_loop(own), TEXTS)
    assert [np.trim_zeros(ids, "b") for ids in ours] == [
        np.trim_zeros(ids[:8], "b") for ids in theirs
    ]
    assert len(set(map(tuple, ours))) > 3


def test_a_language_models_beams_are_ranked_by_their_true_scores():
    with opened(*recorded("lm"), "--max_decode_length=4", "--beam_size=3") as own:
        prefixes = own.encode("inputs", HARD[:8])
        found = beams_of(searching(own, length_penalty=0.0), prefixes, n_best=3)
        for prefix, beams in zip(prefixes, found, strict=True):
            scores = own.score([{"targets": [*(-i for i in prefix), *ids]} for ids in beams])
            assert len(set(map(tuple, beams))) == 3 and scores == sorted(scores, reverse=True)


def test_asking_for_more_beams_keeps_the_best_one(model):
    found = beams_of(searching(model, beam_size=4), model.encode("inputs", HARD), n_best=4)
    best = [model.vocabularies.targets.decode(beams[0]) for beams in found]
    assert best == lines(REFERENCE / "t5_1_0" / "hard_beam.txt")


def test_samples_follow_the_model_at_every_position(monkeypatch):
    """If tokens follow the model, their randomized quantiles are uniform, and independent."""

    def fit_and_correlation():
        start = [*TOY, f"--pretrained={REFERENCE / 't5_1_0' / 'model.ckpt-0'}", "--batch_size=500"]
        with opened(*start, "--temperature=1", "--max_decode_length=6") as own:
            (ids,) = own.encode("inputs", ["spell"])
            drawn = [beams[0] for beams in beams_of(own, [ids], num_samples=1500)]
            # Scoring would take a sampled 0 for padding.
            tokens = np.array([one for one in drawn if len(one) == 6 and all(one)])
            logits = support.logits(own, [ids] * len(tokens), tokens).astype(np.float64)
        probabilities = np.exp(logits - logits.max(-1, keepdims=True))
        probabilities[..., 0] = probabilities[:, :-1, 1] = 0
        probabilities /= probabilities.sum(-1, keepdims=True)
        chosen = np.take_along_axis(probabilities, tokens[..., None], -1)[..., 0]
        upper = np.take_along_axis(probabilities.cumsum(-1), tokens[..., None], -1)[..., 0]
        quantiles = upper - chosen * np.random.default_rng(0).random(chosen.shape)
        fit = min(stats.kstest(column, "uniform").pvalue for column in quantiles.T)
        return fit, np.abs(np.corrcoef(quantiles.T) - np.eye(6)).max()

    fit, correlation = fit_and_correlation()
    assert fit > 1e-3 and correlation < 0.1
    monkeypatch.setattr(jax.random, "fold_in", lambda key, _: key)  # The same draws each time.
    assert fit_and_correlation()[1] > 0.3


def test_the_originals_repeats_are_different_samples(tmp_path):
    (tmp_path / "in").write_text("spell: 1 2\nspell: 3\n")
    files = bind(f"input_filename = '{tmp_path}/in'", f"output_filename = '{tmp_path}/out'")
    command = [*T5, "--gin_file=infer.gin", "--cpu_devices=1", "--temperature=5", *files]
    succeed(*command, *bind("decode_from_file.repeats = 3"))
    assert len(set(lines(tmp_path / "out-1200"))) == 6


def test_the_chunked_top_k_is_the_plain_one():
    scores = np.random.default_rng(0).normal(size=(3, 2, 1280)).astype("float32")
    scores[0, 0, 5:9] += 9  # All in one chunk.
    for count, lie_transposed in itertools.product((1, 8, 20), (False, True)):
        logits = Logits(jax.numpy.asarray(scores), lie_transposed)
        np.testing.assert_array_equal(logits.top(count), jax.lax.top_k(scores, count))
        np.testing.assert_allclose(logits.log_sums(), jax.nn.logsumexp(scores, -1), rtol=1e-6)


def test_no_ngram_repeats_by_its_definition():
    rng = np.random.default_rng(0)
    tokens, last = rng.integers(0, 3, (64, 12)), rng.integers(0, 12, 64)
    for size in (0, 1, 2, 3, 13):
        marks = np.asarray(jax.jit(controls._would_repeat)(tokens, last, size))
        for row, end, marked in zip(tokens, last, marks, strict=True):
            seen = row[: end + 1].tolist()
            grams = {tuple(seen[i : i + size]) for i in range(len(seen) - size + 1) if size}
            recent = seen[len(seen) - size + 1 :]
            assert set(row[marked]) == {t for t in range(3) if (*recent, t) in grams}


def test_choices_share_one_encoding_and_equal_their_scores():
    texts, choices = ["spell: 1", "spell: 2 3", ""], ["one", "two three", "red", "one one one"]
    with opened(*T5) as own:
        found = choosing.probabilities(own, texts, choices)
        probabilities = np.array([list(row.values()) for row in found])
        assert [(r.kind.name, r.rows) for r in own.runner._programs] == [("choices", 8)]
        scores = own.score(own.scored_examples([(t, c) for t in texts for c in choices]))
        assert dict(list(own.runner._programs)[-1].lengths) == {"inputs": 32, "targets": 8}
    expected = jax.nn.log_softmax(np.reshape(scores, (3, 4)))
    np.testing.assert_allclose(np.log(probabilities), expected, atol=1e-4)
    assert probabilities.argmax(1)[:2].tolist() == [0, 1]


def test_ten_times_the_choices_run_in_no_larger_a_program():
    words = ["one", "two", "three", "red", "blue", "four"]
    many = [" ".join(five) for five in itertools.product(words, repeat=5)][:1000]
    with opened(*T5) as own:
        (hundred,) = choosing.probabilities(own, ["spell: 1 1 2"], many[:100])
        (thousand,) = choosing.probabilities(own, ["spell: 1 1 2"], many)
        sizes = {r.rows * dict(r.lengths)["targets"] for r in own.runner._programs}
    assert len(sizes) == 1 and sum(thousand.values()) == pytest.approx(1)
    share = sum(thousand[choice] for choice in hundred)
    assert [thousand[c] / share for c in hundred] == pytest.approx(list(hundred.values()), rel=1e-3)


def test_what_was_cut_off_or_unknown_is_reported(model):
    def said(texts, **settings):
        model.counts.clear()
        with support.overheard() as messages:
            other = searching(model, **settings)
            other.predict(texts)
            other.report_counts()
        return "\n".join(messages)

    assert said(["spell: 1 2"]) == ""
    assert "2 predictions reached the limit of 2 tokens" in said(
        ["spell: 1 2", "spell: 1", "spell: 4 5 6"], max_length=2
    )
    assert "not in the vocabulary" in said(["spell: 你好", "привет"])
    with support.overheard() as messages:
        search_rules.overridden(model.search, {"top_p": 0.5})
    assert "Top-p has no effect" in "\n".join(messages)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"beam_size": 2, "top_p": 0.5}, "Beam search cannot sample"),
        ({"min_length": 33}, "above the limit of 32 tokens"),
    ],
)
def test_settings_that_conflict(model, settings, message):
    with pytest.raises(UsageError, match=message):
        searching(model, **settings)


def test_logits_that_are_not_finite_stop_every_use():
    with opened(*T5) as own:
        change_weights(own, lambda name, value: value * (np.nan if "decoder/rms" in name else 1))
        with pytest.raises(MeshrunError, match="not finite in float32"):
            own.predict(["spell: 1"])
        with pytest.raises(MeshrunError, match="not finite in float32"):
            own.score(own.scored_examples([("spell: 1", "one")]))
        with pytest.raises(MeshrunError, match="not finite in float32"):
            with_mesh_tfs_loop(own).predict(["spell: 1"])


def cache_writes(target):
    tiny = [*T5[-2:], f"--vocabulary={support.VOCABULARY}", "--max_decode_length=136"]
    layout = support.bind("run.mesh_shape = 'batch:2,model:2'")
    done = with_compiler(ROOT / "tools" / "checks" / "cache_writes.py", target, *tiny, *layout)
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize(
    "target",
    [pytest.param("4xH100", marks=needs_compiler), pytest.param("v5litepod-4", marks=needs_libtpu)],
)
def test_a_compiled_step_writes_its_caches_in_place_and_copies_none(target):
    searches = cache_writes(target)
    for facts in searches:
        assert facts["writes"] == {"scatter": 4}  # Keys and values, in two layers.
        assert facts["reused_bytes"] >= facts["cache_bytes"]
    assert len(searches) == 3


def test_a_cache_that_is_not_given_up_is_seen_to_be_copied(model, monkeypatch):
    from checks import cache_writes as tool

    jit = jax.jit
    monkeypatch.setattr(jax, "jit", lambda f, donate_argnums=(), **named: jit(f, **named))
    sound = next(iter(model.runner._slots.values()))
    facts = tool.facts(slots.Slots(sound.portable, sound.mesh, sound.method))
    assert facts["writes"]["copy"] and not tool.facts(sound)["writes"]["copy"]


@pytest.fixture(scope="module")
def from_transformers():
    """tools/checks/parity.py recorded these."""
    return json.loads((support.DATA / "transformers" / "controls.json").read_text())


@pytest.mark.hub
@pytest.mark.usefixtures("flan_t5_small")
def test_each_control_matches_transformers(from_transformers):
    texts, flags = from_transformers["texts"], ["--max_decode_length=64"]
    with opened("--pretrained=google/flan-t5-small", *flags) as flan:
        for settings, ids in zip(
            from_transformers["controls"], from_transformers["ids"], strict=True
        ):
            assert decoded(flan, texts, **settings) == ids, settings
        for settings, ids in zip(
            from_transformers["filters"], from_transformers["allowed"], strict=True
        ):
            assert support.first_tokens_allowed(flan, texts, **settings) == ids, settings
    assert len({json.dumps(ids) for ids in from_transformers["ids"]}) == 7  # Each has an effect.


@pytest.mark.hub
@pytest.mark.usefixtures("flan_t5_small")
def test_float16_gives_the_text_of_float32():
    reference = np.load(support.DATA / "transformers" / "flan-t5-small.npz")
    inputs = [support.to_eos(ids) for ids in reference["inputs"]]
    flags = ["--pretrained=google/flan-t5-small", "--max_decode_length=64", "--precision=float16"]
    with opened(*flags) as flan:
        ours = [beams[0] for beams in beams_of(flan, inputs)]
        assert "f16" in next(iter(flan.runner._slots.values())).lowered.as_text()
    # One of the eight has two tokens all but tied, and float16 rounds it the other way.
    assert sum(a == support.to_eos(b) for a, b in zip(ours, reference["ids"], strict=True)) >= 7
