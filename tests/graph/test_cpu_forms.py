"""The CPU's faster forms give the results of the plain ones, and are in fact used."""

import os

import numpy as np
import pytest
import support
from steps import SGD, one_step
from support import REFERENCE, TOY, bind, tiny, training_step

from meshrun.cli import huge_pages
from meshrun.graph.rewrites import cpu_forms
from meshrun.inference import program_kinds


def test_mesh_tfs_loop_writes_its_cache_in_place_and_has_the_weights_first():
    """That its predictions are the original's is tested in test_decoding.py."""
    with support.text_model(*TOY, f"--model_dir={REFERENCE / 't5_1_0'}") as model:
        kind = program_kinds.decoding(model.model, model.runner.job.inference)
        text = model.runner.program(kind, 8, {"inputs": 32}).lowered.as_text()
    layers = 2
    assert text.count('"stablehlo.scatter"') == 2 * layers
    assert text.count("stablehlo.optimization_barrier") == 8 * layers + 2  # Lookup, logits.


def test_a_strided_sum_as_a_product_gives_the_same_gradient(tmp_path, monkeypatch):
    def result(stride):
        monkeypatch.setattr(cpu_forms, "_LONG_STRIDE", stride)
        monkeypatch.setenv("MESHRUN_CACHE_DIR", str(tmp_path / str(stride)))
        with training_step(*tiny(tmp_path), "--steps=1", "--rewrites=no", *bind(*SGD)) as run:
            return run.step.lowered.as_text().count("dot_general"), one_step(run)[0]

    (products, state), (fewer_products, expected) = result(2**11), result(2**30)
    assert products > fewer_products
    for name, value in expected.items():
        np.testing.assert_allclose(state[name], value, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("kernel", "before", "after"),
    [
        ("always [madvise] never", "", ["glibc.malloc.hugetlb=1"]),
        ("always [madvise] never", "a=1", ["a=1:glibc.malloc.hugetlb=1"]),
        ("always [madvise] never", "glibc.malloc.hugetlb=0", []),
        ("[always] madvise never", "", []),
        (None, "", []),
    ],
)
def test_huge_pages_are_asked_for_only_where_that_helps(
    kernel, before, after, tmp_path, monkeypatch
):
    if kernel:
        (tmp_path / "enabled").write_text(kernel)
    restarts = []
    monkeypatch.setattr(huge_pages, "_KERNEL_SETTING", tmp_path / "enabled")
    monkeypatch.setattr(huge_pages.platform, "libc_ver", lambda: ("glibc", "2.36"))
    monkeypatch.setattr(os, "execve", lambda _, __, env: restarts.append(env["GLIBC_TUNABLES"]))
    monkeypatch.setenv("GLIBC_TUNABLES", before)
    huge_pages.restart_with_them()
    assert restarts == after
