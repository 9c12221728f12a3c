"""A row in the table of families is all that a new kind of folder needs."""

import pytest
from hub_folders import HUB, cases, copy, opened, scores, toy_folder

from meshrun.checkpoints import digests
from meshrun.errors import UsageError
from meshrun.models import families
from meshrun.models.family import Family

TOY = Family(
    "toy_t5",
    config_names={"width": "d_model"},
    weight_name=lambda name: name.removeprefix("toy."),
)


@pytest.fixture
def table():
    before = list(families.FAMILIES)
    yield families.FAMILIES
    families.FAMILIES[:] = before


def test_an_appended_family_scores_as_transformers_does(table, tmp_path):
    folder = toy_folder(tmp_path)
    with pytest.raises(UsageError, match="model_type 'toy_t5', and meshrun imports only 't5' or"):
        opened(folder)
    table.append(TOY)
    expected = cases("5_t5_1_0")
    found = scores(f"--pretrained={folder}", [case["texts"] for case in expected], tmp_path)
    assert found == pytest.approx([case["score"] for case in expected], abs=1e-3)


def test_a_row_lifts_a_refusal_and_its_bindings_replace_t5s(table, tmp_path):
    every_layer = {"SelfAttention.relative_attention_type": "bias"}
    table.append(Family("longt5", bindings=every_layer))
    bindings = opened(copy("5_t5_1_0", tmp_path, model_type="longt5")).bindings(str)
    assert bindings == opened(HUB / "5_t5_1_0").bindings(str) | every_layer


def test_the_digest_that_adapters_store_stays_the_same():
    assert digests.of(opened(HUB / "5_mt5")) == (
        "all:6cd008d6181eb408c84ae7e94cb2de90b971cfffa837c44cb54fcc34d374bd05"
    )
