"""Attention in the encoder and in scoring: fused or in blocks, so that memory grows linearly."""

import dataclasses

import jax
import numpy as np
import pytest
import support
from plans import needs_compiler, with_compiler
from support import ROOT

from meshrun.errors import MeshrunError
from meshrun.job import spec
from meshrun.kernels import attention_check, plain_attention
from meshrun.layout.forms import AttentionShape
from meshrun.runtime.xla import kernel_trial
from meshrun.runtime.xla.kernel_trial import Outcome, Verdict

MESH = ["--cpu_devices=4", *support.mesh("batch:2,model:2", 4)]
PAIRS = [("spell: 1 2 3", "one two three"), ("spell: 4", "red")]


@pytest.mark.parametrize("causal", [False, True])
def test_blocks_of_queries_give_plain_attentions_result(causal, monkeypatch):
    x, _ = attention_check.sample(
        AttentionShape(40, 40, 16, "float32", causal, True, False), 40, 40
    )
    monkeypatch.setattr(plain_attention, "QUERY_BLOCK", 16)
    ours = jax.jit(plain_attention.in_blocks, static_argnums=1)(x, causal)
    np.testing.assert_allclose(ours, plain_attention.forward(x, causal)[0], atol=1e-5)


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """For a model whose heads are of a size that the kernels cover."""
    folder = tmp_path_factory.mktemp("heads")
    support.succeed(*support.tiny(folder), "--steps=1", *support.bind("d_kv = 16"))
    return [f"--model_dir={folder}", "--max_decode_length=4"]


def used(model):
    scores = model.score(model.scored_examples(PAIRS))
    fused = [one.portable.kernel_check is not None for one in model.runner._programs.values()]
    return scores, model.predict([text for text, _ in PAIRS]), fused


@pytest.fixture
def fused_at_any_length(monkeypatch):
    """The check's own process is tested with training's, so here it only gives its verdict."""
    monkeypatch.setattr(spec, "SHORTEST_FUSED_ROW", 0)
    monkeypatch.setattr("meshrun.runtime.xla.kernel_check._cached_verdict", lambda _: None)
    monkeypatch.setattr("meshrun.runtime.xla.kernel_check._remember", lambda _, verdict: verdict)
    return lambda *verdict: monkeypatch.setattr(
        kernel_trial, "in_new_process", lambda *_: Verdict(*verdict)
    )


def test_the_fused_kernels_give_mesh_tfs_results_or_give_way(flags, fused_at_any_length):
    with support.text_model(*flags, "--rewrites=no") as model:
        exact, texts, _ = used(model)
    scores = pytest.approx(exact, abs=1e-4)
    fused_at_any_length(Outcome.PASSED)
    with support.text_model(*flags, *MESH, "--attention=fused") as model:
        assert used(model) == (scores, texts, [True])
    fused_at_any_length(Outcome.FAILED, "is wrong")
    with support.text_model(*flags, "--attention=fused") as model:
        with pytest.raises(MeshrunError, match="Fused attention is wrong"):
            used(model)
        runner = model.runner
        runner.job = dataclasses.replace(
            runner.job, settings=runner.job.settings.updated(attention="auto")
        )
        with support.overheard() as said:
            assert used(model) == (scores, texts, [False])
    assert sum("Using plain attention" in message for message in said) == 1


@needs_compiler
def test_scoring_compiled_for_a_gpu_takes_linear_memory(flags):
    script = ROOT / "tools" / "benchmarks" / "gpu_inference.py"

    def growth(*more):
        rows = with_compiler(script, "scoring", *flags, *more).stdout.splitlines()
        short, long = (float(row.split("|")[2].split()[0]) for row in rows)
        return long / short

    assert growth() <= 2.3 < growth("--rewrites=no")
