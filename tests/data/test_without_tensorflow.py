"""What the lower half does in numpy, against the TensorFlow, seqio and t5 that it stands in for."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import REFERENCE, VOCABULARY, weights

from meshrun.checkpoints import initializers
from meshrun.checkpoints.formats import bundle
from meshrun.checkpoints.weights import DamagedCheckpointError
from meshrun.data.examples import Examples
from meshrun.data.objectives import span_corruption
from meshrun.data.tokenizers.vocabulary import Bytes
from meshrun.errors import UsageError
from meshrun.graph.initializers import describe
from meshrun.job.spec import Variable
from meshrun.libraries.compat import seqio, t5, tf, tf1
from meshrun.models import vocabulary_files
from meshrun.settings.sections import Settings

PIECES = vocabulary_files.sentencepiece(str(VOCABULARY), 100)
SEQIO_PIECES = seqio.SentencePieceVocabulary(str(VOCABULARY), 100)


@pytest.mark.parametrize(
    ("initializer", "distribution"),
    [
        (tf1.random_normal_initializer(0.5, 0.1), "normal"),
        (tf1.truncated_normal_initializer(stddev=0.3), "truncated_normal"),
        (tf1.random_uniform_initializer(-0.2, 0.7), "uniform"),
        (tf1.glorot_uniform_initializer(), "uniform"),
        (tf1.ones_initializer(), "constant"),
        (tf1.orthogonal_initializer(), "stored"),
    ],
)
def test_initial_values_are_tensorflows(initializer, distribution):
    variable = Variable((("a", 701), ("b", 103)), "float32", "float32")
    described = describe("some/kernel", variable, initializer, seed=7)
    tf.random.set_seed(initializers.seed_of("some/kernel", 7))
    theirs = initializer(variable.shape, dtype=tf.float32)
    ours = initializers.initial_value("some/kernel", variable, described, 7)
    assert described.distribution == distribution
    np.testing.assert_allclose(ours, theirs, atol=1e-6)
    other = initializers.initial_value("other/kernel", variable, described, 7)
    assert np.allclose(other, theirs) == (distribution in ("constant", "stored"))


@pytest.mark.parametrize(
    ("length", "density", "span"),
    [(32, 0.15, 3.0), (512, 0.15, 3.0), (64, 0.5, 2.0), (40, 0.3, 1.0)],
)
def test_span_corruption_is_t5s(length, density, span):
    steps = t5.data.preprocessors
    chunk, targets = steps.random_spans_helper(length, density, span, 1, 1, verbose=False)
    assert span_corruption.span_corruption_lengths(length, density, span) == (chunk, targets)
    corrupt = span_corruption.SPAN_CORRUPTION.transform(
        {"inputs": length, "targets": targets},
        PIECES,
        Settings.of(noise_density=density, mean_noise_span_length=span),
    )
    for tail in (1, 2, 7):  # The last chunk of a window is short.
        tokens = np.random.default_rng(tail).integers(3, 80, 3 * chunk + tail, np.int32)
        ours = corrupt([tokens], np.random.default_rng(0))
        seeds = np.random.default_rng(0).integers(2**31, size=(4, 2, 2), dtype=np.int32)
        theirs = []
        for ids, seed in zip(
            np.split(tokens, range(chunk, len(tokens), chunk)), seeds, strict=True
        ):
            mask = steps.random_spans_noise_mask(len(ids), density, seed, span)
            both = (steps.noise_span_to_unique_sentinel, steps.nonnoise_span_to_unique_sentinel)
            theirs.append([f(ids, mask, SEQIO_PIECES, seed).numpy() for f in both])
        np.testing.assert_equal(vars(ours), vars(Examples.of(theirs)))


# A typed <unk> or </s> is that token, as in Transformers and unlike in seqio.
_NOT_OF_A_TYPED_TOKEN = st.characters(exclude_categories=["Cs"], exclude_characters="<")


@pytest.mark.parametrize(
    ("ours", "theirs"), [(PIECES, SEQIO_PIECES), (Bytes(5), seqio.ByteVocabulary(5))]
)
@given(
    st.lists(st.text(_NOT_OF_A_TYPED_TOKEN) | st.just(" <extra_id_3> red")),
    st.lists(st.integers(0, 300)),
)
def test_vocabularies_are_seqios(ours, theirs, texts, ids):
    assert ours.size == theirs.vocab_size
    assert ours.encode(["".join(texts)]) == [list(theirs.encode("".join(texts)))]
    assert ours.decode(ids) == theirs.decode(ids)


def test_the_originals_bundle_reads_as_tensorflow_reads_it():
    prefix = REFERENCE / "t5_1_1" / "model.ckpt-1200"
    ours = bundle.Bundle(str(prefix))
    np.testing.assert_equal({name: ours.read(name) for name in ours.shapes}, weights(prefix))
    assert ours.step == 1200


def test_a_bundle_of_many_files_blocks_and_types(tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "_SHARD_BYTES", 2**16)
    random = np.random.default_rng(0)
    types = [np.float32, ml_dtypes.bfloat16, np.float16, np.int64, np.bool_]
    arrays = {
        f"{random.bytes(40).hex()}/é": random.normal(size=(n % 4, 3)[: n % 3]).astype(types[n % 5])
        for n in range(6000)
    }
    bundle.write(prefix := str(tmp_path / "ckpt"), arrays | {"large": np.ones(2**15, "f")})
    stored = bundle.Bundle(prefix)
    assert (
        len(list(tmp_path.glob("*.data-*"))) > 1
        and (tmp_path / "ckpt.index").stat().st_size > 2**18
    )
    for name, array in arrays.items():
        assert (stored.read(name).dtype, stored.read(name).tolist()) == (
            array.dtype,
            array.tolist(),
        )


def test_every_damaged_byte_of_an_index_is_noticed_or_harmless(tmp_path):
    bundle.write(prefix := str(tmp_path / "ckpt"), {"a": np.arange(4.0), "b": np.ones((2, 3), "f")})
    whole, shapes = (tmp_path / "ckpt.index").read_bytes(), bundle.Bundle(prefix).shapes
    noticed = 0
    for place in range(len(whole)):
        (tmp_path / "ckpt.index").write_bytes(
            whole[:place] + bytes([whole[place] ^ 0x84]) + whole[place + 1 :]
        )
        try:
            assert bundle.Bundle(prefix).shapes == shapes
        except DamagedCheckpointError:
            noticed += 1
    assert noticed > len(whole) / 2  # The rest is padding, and a block that nothing reads.


def test_a_variable_in_slices_is_refused_by_name(tmp_path):
    prefix = str(tmp_path / "ckpt")
    tf.raw_ops.SaveV2(
        prefix=prefix,
        tensor_names=["w", "w"],
        shape_and_slices=["4 0,2", "4 2,2"],
        tensors=[tf.ones(2)] * 2,
    )
    with pytest.raises(UsageError, match="stores w in slices"):
        bundle.Bundle(prefix).read("w")
