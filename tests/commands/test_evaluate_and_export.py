"""Metrics, and models that leave meshrun."""

import json

import numpy as np
import pytest
import sacrebleu
import support
from support import CASES, REFERENCE, TOY, bind, copy_of, lines, refuse, succeed

from meshrun.libraries.compat import tf1

VALIDATION, HARD = REFERENCE / "validation.tsv", REFERENCE / "hard_inputs.txt"


@pytest.fixture
def model(tmp_path):
    return copy_of("t5_1_0", tmp_path)


def as_the_original(model, gin_file, *bindings):
    files = [f"--gin_file={model}/operative_config.gin", f"--gin_file={gin_file}"]
    settings = bind("run.dataset_split = 'validation'", "run.batch_size = 16", *bindings)
    return [*TOY, f"--model_dir={model}", *files, *settings, "--cpu_devices=1"]


def subcommand(name, model):
    return [name, *TOY, f"--model_dir={model}", "--cpu_devices=1"]


def test_eval_writes_the_originals_files(model):
    succeed(*as_the_original(model, "eval.gin", "Bitransformer.decode.max_decode_length = 32"))
    folder = model / "validation_eval"
    inputs, targets = zip(*(line.split("\t") for line in lines(VALIDATION)), strict=True)
    assert (lines(folder / "toy_inputs"), lines(folder / "toy_targets")) == (
        list(inputs),
        list(targets),
    )
    accuracy = 100 * np.mean(np.array(lines(folder / "toy_1200_predictions")) == targets)
    (events,) = folder.glob("events.out.tfevents.*")
    scalars = [
        (e.step, v.tag, v.simple_value)
        for e in tf1.train.summary_iterator(str(events))
        for v in e.summary.value
    ]
    assert accuracy > 90 and scalars == [
        (1200, "eval/toy/sequence_accuracy", pytest.approx(accuracy))
    ]


def test_score_eval_hands_scores_to_the_metrics(model):
    import toy_task

    from meshrun.libraries.compat import seqio

    toy = seqio.TaskRegistry.get("toy")
    metrics = [lambda targets, scores: {"worst": min(scores)}]
    seqio.TaskRegistry.add(
        "ranked", toy.source, toy.output_features, toy.preprocessors, metric_fns=metrics
    )
    assert toy_task.VOCABULARY is toy.output_features["targets"].vocabulary
    succeed(*as_the_original(model, "score_eval.gin", "MIXTURE_NAME = 'ranked'"))
    scores = np.loadtxt(model / "validation_eval" / "ranked_1200_predictions")
    recorded = json.loads((model / "validation_eval" / "ranked_1200_metrics.json").read_text())
    assert recorded == {"worst": pytest.approx(scores.min())} and scores.max() < 0


def test_perplexity_agrees_with_the_loss_on_a_file(model):
    succeed(*as_the_original(model, "perplexity_eval.gin"))
    values = json.loads((model / "eval_toy_validation_1600" / "toy_1200_metrics.json").read_text())
    outputs = [f"--output_file={model}/m.json", f"--save_predictions={model}/p.txt"]
    succeed(*subcommand("eval", model), f"--eval_file={VALIDATION}", *outputs)
    on_file = json.loads((model / "m.json").read_text())
    assert -values["neg_log_perplexity"] == pytest.approx(on_file["loss"], abs=1e-5)
    assert 100 * values["sequence_accuracy"] == pytest.approx(on_file["exact_match"])
    targets = [line.split("\t")[1] for line in lines(VALIDATION)]
    expected = sacrebleu.corpus_bleu(lines(model / "p.txt"), [targets]).score
    assert on_file["bleu"] == pytest.approx(expected) and expected > 50
    assert on_file["rouge1"] > 90 and on_file["step"] == 1200


def test_an_inherited_mixture_is_never_evaluated_unasked(model):
    config = model / "operative_config.gin"
    config.write_text(
        config.read_text().replace(
            "MIXTURE_NAME = 'toy'", "MIXTURE_NAME = 'super_glue_v102_proportional'"
        )
    )
    assert "does not download or evaluate one unasked" in refuse(
        *as_the_original(model, "eval.gin")
    )


def test_a_saved_model_gives_meshruns_predictions_in_plain_tensorflow(model):
    mesh = support.mesh("batch:2,model:2", 4)
    files = [f"--gin_file={model}/operative_config.gin", "--gin_file=beam_search.gin"]
    succeed(
        *TOY,
        f"--model_dir={model}",
        *files,
        *mesh,
        *bind("run.mode = 'export_infer'", "run.batch_size = 16", f"run.export_path = '{model}/x'"),
    )
    (folder,) = (model / "x").iterdir()
    served = support.serve_in_plain_tensorflow(folder, inputs=lines(HARD))
    assert folder.name.isdecimal() and served["outputs"] == lines(model / "hard_beam.txt")
    assert served["inputs"][2] == lines(HARD)[2]


def test_a_scoring_saved_model(model):
    from meshrun.libraries.compat import tf

    succeed(*subcommand("export", model), "--format=scoring", f"--export_dir={model}/x")
    texts = {name: tf.constant(lines(REFERENCE / f"{name}.txt")) for name in ("inputs", "targets")}
    loaded = tf.saved_model.load(str(model / "x"))
    scores = loaded.signatures["serving_default"](**texts)["scores"]
    np.testing.assert_allclose(scores, np.loadtxt(model / "scores.txt"), atol=1e-3)
    assert "not empty" in refuse(*subcommand("export", model), f"--export_dir={model}/x")


@pytest.mark.parametrize("case", CASES)
def test_a_hugging_face_folder_comes_back_as_the_same_model(case, tmp_path):
    model = copy_of(case, tmp_path)
    succeed(*subcommand("export", model), "--format=huggingface", f"--export_dir={tmp_path}/hf")
    config = json.loads((tmp_path / "hf" / "config.json").read_text())
    assert (config["d_kv"], config["tie_word_embeddings"]) == (12, case == "t5_1_0")
    files = [f"--input_file={HARD}", f"--output_file={tmp_path}/out", "--input_sequence_length=32"]
    succeed(
        "predict",
        f"--pretrained={tmp_path}/hf",
        "--cpu_devices=1",
        "--max_decode_length=32",
        *files,
    )
    assert lines(tmp_path / "out") == lines(model / "hard_greedy.txt")


def test_2019_names_export_to_hugging_face(tmp_path):
    start = [*TOY, f"--pretrained={support.DATA}/recorded/names_2019", "--gin_file=names_2019.gin"]
    succeed("export", *start, "--format=huggingface", f"--export_dir={tmp_path}/hf")
    assert (
        b"decoder.final_layer_norm.weight" in (tmp_path / "hf" / "model.safetensors").read_bytes()
    )


def test_a_model_that_transformers_lacks_is_not_exported_as_t5(model):
    """This one has the variables of a T5, and other arithmetic."""
    arguments = [
        "--format=huggingface",
        f"--export_dir={model}/hf",
        *bind("DenseReluDense.activation = 'tanh'"),
    ]
    assert "this is none of them" in refuse(*subcommand("export", model), *arguments)


def test_a_model_is_not_used_without_some_of_its_layers(model):
    export = [*subcommand("export", model), "--format=huggingface"]
    assert "does not use" not in succeed(*export, f"--export_dir={model}/whole")
    fewer = refuse(*export, f"--export_dir={model}/cut", *bind("num_layers = 1"))
    assert "layers that the model lacks: decoder/block_001" in fewer
    assert not (model / "cut").exists()


@pytest.mark.hub
@pytest.mark.parametrize("name", [support.thorough("google-t5/t5-small"), "google/flan-t5-small"])
@pytest.mark.usefixtures("flan_t5_small")
def test_imported_models_give_transformers_logits(name):
    """tools/checks/parity.py recorded these: every 1000th logit, on Transformers' own decodes."""
    recorded = np.load(support.DATA / "transformers" / f"{name.split('/')[1]}.npz")
    with support.text_model(f"--pretrained={name}") as model:
        logits = support.logits(model, recorded["inputs"], recorded["ids"])
    real = recorded["ids"] != 0
    np.testing.assert_allclose(logits[..., ::1000][real], recorded["logits"][real], atol=1e-3)
    np.testing.assert_array_equal(logits.argmax(-1)[real], recorded["ids"][real])
