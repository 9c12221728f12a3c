"""A lowered module is reused only for the very same graph."""

import gin
import pytest
from support import bind, tiny, training_step

from meshrun.graph.lowering import module, portable
from meshrun.io import cache
from meshrun.libraries.compat import mtf, transformer

SCALE = 2.0


@gin.configurable
class Scaled(transformer.TransformerLayer):
    def __init__(self, raw=False):
        self.raw = raw

    def call(self, context, x):
        return mtf.cwise(lambda value: value * SCALE, [x]) if self.raw else x * SCALE


@pytest.fixture
def traced(tmp_path, monkeypatch):
    """Which graphs a launch would lower afresh. Nothing is really lowered."""
    monkeypatch.setenv("MESHRUN_CACHE_DIR", str(tmp_path / "cache"))
    names = []
    monkeypatch.setattr(
        module, "_trace", lambda summary, _: names.append(summary.computation.name) or b"code"
    )

    monkeypatch.setattr(portable, "_export", lambda *_: (None, None))

    def launch(*more):
        names.clear()
        with training_step(*tiny(tmp_path / "model"), "--steps=5", *more) as run:
            assert run.step
        return list(dict.fromkeys(names))

    return launch


def test_the_config_decides_what_is_lowered_again(traced):
    assert traced() == ["gradients", "update"]
    assert traced("--seed=3", "--steps=9", "--learning_rate=0.5") == []
    assert traced(*bind("AdafactorOptimizer.clipping_threshold = 2.0")) == ["update"]
    assert traced(*bind("dropout_rate = 0.2")) == ["gradients"]
    assert traced(*bind("DenseReluDense.activation = 'tanh'")) == ["gradients"]
    assert traced(*bind("DenseReluDense.activation = 'sigmoid'")) == ["gradients"]
    assert traced(*bind("sublayer_rms_norm.epsilon = 1e-5")) == ["gradients"]
    assert traced("--batch_size=4") == ["gradients"]
    noam = bind("run.learning_rate_schedule = @learning_rate_schedule_noam")
    assert [traced(*noam), traced(*noam), traced(*noam, "--steps=6")] == [["schedule"], [], []]


def test_a_change_to_the_users_layer_misses(traced, monkeypatch):
    layer = bind("encoder/make_layer_stack.layers = [@Scaled]")
    traced(*layer)
    assert traced(*layer) == []
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert traced(*layer) == ["gradients"]


def test_a_layer_with_its_own_tensorflow_function_is_never_cached(traced):
    layer = bind("encoder/make_layer_stack.layers = [@Scaled]", "Scaled.raw = True")
    traced(*layer)
    assert traced(*layer) == ["gradients"]


def test_a_damaged_entry_is_made_again(traced):
    traced()
    for entry in cache.folder("modules").iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    assert traced() == ["gradients", "update"]
