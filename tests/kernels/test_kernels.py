"""The kernels by themselves, in Pallas's interpreter, against attention as it is defined."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import thorough

from meshrun.kernels import attention_check, blocks, fused_attention, loss, plain_attention
from meshrun.layout.forms import AttentionShape

NAMES = ("out", "d_q", "d_k", "d_v", "d_bias")


def by_definition(x, d_out, causal):
    """Differentiated by jax, with the bias spread out by a gather."""
    length, memory = x.q.shape[1], x.k.shape[1]
    offsets = np.arange(memory) - np.arange(length)[:, None]
    visible = (x.q_segments[:, :, None] == x.k_segments[:, None, :])[:, None]
    visible &= (offsets <= 0) | (not causal)

    def attend(q, k, v, bias):
        scores = jnp.einsum("blhd,bmhd->bhlm", q, k)
        scores += 0 if bias is None else bias[:, offsets + length - 1]
        weights = jax.nn.softmax(jnp.where(visible, scores, -1e9)) * visible
        weights *= 1 if x.keep is None else x.keep[:, :, None, :]
        return jnp.einsum("bhlm,bmhd->blhd", weights, v)

    wide = jax.tree.map(lambda a: a.astype("float32"), (x.q, x.k, x.v, x.bias, d_out))
    out, pull_back = jax.vjp(attend, *wide[:4])
    return out, *pull_back(wide[4])


def through(form, x, d_out, causal, **options):
    out, saved = form.forward(x, causal, **options)
    return out, *form.backward(x, out, saved, d_out, causal, **options)


@functools.cache
def errors(shape):
    """Of each form and result: the root mean square and the largest, relative to the truth's."""

    # Or XLA would skip roundings in the plain form, which it cannot do inside a kernel.
    @functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
    def results():
        x, d_out = attention_check.sample(shape, shape.length, shape.memory)
        if shape.length != shape.memory:  # The full row's last queries then see no key at all.
            x = x._replace(q_segments=x.q_segments.at[1, -5:].set(0))
        return (
            by_definition(x, d_out, shape.causal),
            through(plain_attention, x, d_out, shape.causal),
            through(fused_attention, x, d_out, shape.causal, interpret=True),
        )

    truth, *forms = jax.tree.map(np.float32, results())
    return [
        {
            name: (np.std(a - b) / np.std(b), np.abs(a - b).max() / np.abs(b).max())
            for name, a, b in zip(NAMES, form, truth, strict=True)
            if b is not None
        }
        for form in forms
    ]


@pytest.mark.parametrize(
    "shape",
    [
        AttentionShape(150, 150, 64, "float32", True, True, True),
        AttentionShape(50, 96, 128, "float32", False, False, False),
        thorough(AttentionShape(192, 192, 64, "float32", False, True, True)),
        thorough(AttentionShape(3, 3, 16, "float32", True, False, False)),
    ],
    ids=str,
)
def test_both_forms_agree_with_the_definition_in_float32(shape):
    for form in errors(shape):
        assert len(form) == 4 + shape.has_bias
        assert all(largest < 1e-5 for _, largest in form.values()), form


def test_in_bfloat16_the_fused_form_is_no_worse_than_the_plain_one():
    plain, fused = errors(AttentionShape(150, 150, 64, "bfloat16", False, True, True))
    for name in NAMES:
        assert 1e-4 < fused[name][0] <= plain[name][0], (name, fused, plain)


def test_blocks_that_a_mask_empties_are_never_read():
    shape = AttentionShape(128, 128, 64, "float32", False, True, False)
    x, _ = attention_check.sample(shape, 128, 128)
    segments = jnp.tile(jnp.repeat(jnp.array([1, 0]), 64), (3, 1))
    x = x._replace(q_segments=segments, k_segments=segments, v=x.v.at[:, 64:].set(jnp.nan))
    out, _ = jax.jit(lambda: fused_attention.forward(x, False, interpret=True))()
    assert np.isfinite(out[:, :64]).all()
    assert np.isnan(plain_attention.forward(x, False)[0][:, :64]).all()  # 0 times NaN.


_nonempty = jax.jit(blocks.nonempty, static_argnums=(2, 3, 4))


@settings(max_examples=40)
@given(st.lists(st.integers(0, 3), min_size=22, max_size=22), st.booleans(), st.booleans())
def test_no_block_with_a_visible_key_is_skipped(ids, causal, is_packed):
    q, k = np.array(ids).reshape(2, 1, 11)
    if is_packed:
        q = k = np.array([sorted(q[0], key=lambda segment: segment or 9)])
    visible = (q[0][:, None] == k[0]) & (np.tri(11, dtype=bool) | (not causal))
    truth = np.pad(visible, (0, 1)).reshape(3, 4, 6, 2).any(axis=(1, 3))
    found = np.array(_nonempty(q, k, 4, 2, causal))[0]
    assert (found >= truth).all()
    assert not is_packed or (found == truth).all()


def test_the_loss_in_slices_is_the_whole_loss_and_never_holds_all_logits():
    random = np.random.default_rng(0)
    hidden, table = (np.float32(random.normal(size=s)) for s in [(2, 101, 4), (4, 4000)])
    targets = random.integers(0, 4000, (2, 101))
    weights = np.float32(random.random((2, 101)) > 0.2)

    def whole(hidden, table):
        logits = hidden @ table
        soft = jax.nn.one_hot(targets, 4000) * 0.9 + 0.1 / 4000
        each = -(soft * jax.nn.log_softmax(logits)).sum(-1)
        return (weights * (each + 0.01 * jax.nn.logsumexp(logits, -1) ** 2)).sum()

    def sliced(hidden, table):
        options = {"vocabulary_first": False, "label_smoothing": 0.1, "z_loss": 0.01}
        total, *gradients = loss.loss_and_gradients(
            hidden, table, targets, weights, lay_out=lambda x, *_: x, **options
        )
        return total, gradients

    ours, theirs = (
        jax.jit(f).lower(hidden, table).compile()
        for f in (sliced, jax.value_and_grad(whole, (0, 1)))
    )
    for a, b in zip(*(jax.tree.leaves(f(hidden, table)) for f in (ours, theirs)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5 * np.abs(b).max())
    all_logits = 4 * 2 * 101 * 4000
    sizes = [f.memory_analysis().temp_size_in_bytes for f in (ours, theirs)]
    assert sizes[0] < 0.6 * all_logits < sizes[1]


def test_the_loss_of_the_real_tokens_is_the_whole_loss_at_any_fill():
    random = np.random.default_rng(0)
    hidden, table = (np.float32(random.normal(size=s)) for s in [(2, 30, 4), (50, 4)])
    targets = random.integers(0, 50, (2, 30))
    options = {"vocabulary_first": True, "label_smoothing": 0.1, "z_loss": 0.01}
    ours, whole = (
        jax.jit(functools.partial(form, lay_out=lambda x, *_: x, **options))
        for form in (loss.of_real_tokens, loss.loss_and_gradients)
    )
    for real in range(31):  # The second replica has fewer.
        weights = np.float32([random.permutation(30) < count for count in (real, real // 3)])
        found, expected = (form(hidden, table, targets, weights) for form in (ours, whole))
        for a, b in zip(found, expected, strict=True):
            np.testing.assert_allclose(a, b, atol=1e-5 * np.abs(b).max())
    # Logits that were never computed cannot spoil the result.
    hidden[:, 8:] = np.nan
    arguments = hidden, table, targets, np.float32([np.arange(30) < 8] * 2)
    assert np.isfinite(ours(*arguments)[2]).all() and np.isnan(whole(*arguments)[2]).any()
