"""Released configs and published commands, with local files and a tiny model in their place."""

import pytest
import sentencepiece
import support
from support import (
    PAIRS,
    REFERENCE,
    TOY,
    VOCABULARY,
    bind,
    copy_of,
    lines,
    refuse,
    succeed,
    tiny,
    training_step,
)

from meshrun.libraries.compat import seqio, tf
from meshrun.runtime.devices import hardware

CONFIGS = [
    "t5.1.0_base",
    "t5.1.0_11B",
    "t5.1.1_large",
    "t5.1.0_small_finetune_2021",
    "byt5_small_derived",
]
SHRUNK = bind(
    "d_model = 16", "d_ff = 32", "d_kv = 4", "num_heads = 4", "make_layer_stack.num_layers = 1"
)
TSV = (
    "utils.run.train_dataset_fn = @t5.models.mesh_transformer.tsv_dataset_fn",
    f"tsv_dataset_fn.filename = '{PAIRS}'",
)
ON_A_TPU = ["--tpu=my-tpu", "--gcp_project=my-project", "--tpu_zone=us-central1-b"]


@pytest.fixture(autouse=True)
def no_accelerators(monkeypatch):
    monkeypatch.setattr(hardware, "inspect_host", hardware.Host)


@pytest.fixture
def model(tmp_path):
    return copy_of("t5_1_0", tmp_path)


def released(name, tmp_path):
    config = support.shared(f"operative_configs/{name}.gin")
    data = [f"--train_file={PAIRS}", f"--vocabulary={'bytes' if 'byt5' in name else VOCABULARY}"]
    return [
        f"--gin_file={config}",
        f"--model_dir={tmp_path}",
        "--cpu_devices=1",
        *data,
        *SHRUNK,
        *bind("run.init_checkpoint = None"),
    ]


@pytest.mark.parametrize("name", CONFIGS)
def test_every_vintage_loads(name, tmp_path, capsys):
    with training_step(*released(name, tmp_path), "--steps=1") as run:
        uses_2019_names = "encoder/final_layer_norm/scale" in run.training.weights
        assert run.training.weights["shared/embedding"].shape == (
            384 if "byt5" in name else 256,
            16,
        )
    assert uses_2019_names == ("byt5" not in name)
    assert len(capsys.readouterr().out.splitlines()) <= 8


def test_inherited_traps_are_warned_of(tmp_path, capsys):
    with training_step(*released("t5.1.0_base", tmp_path), "--steps=1"):
        assert "sized for a TPU pod" in capsys.readouterr().out
    small = [
        *released("t5.1.0_base", tmp_path),
        "--batch_size=2",
        "--input_sequence_length=32",
        "--target_sequence_length=32",
    ]
    out = succeed(*small, "--steps=1")
    assert "Dropped obsolete names: SentencePieceVocabulary.sentencepiece_model_file" in out
    assert "warning: loss_denominator = 233472" in out and "TPU pod" not in out
    with training_step(*small, "--steps=2", *bind("Unitransformer.loss_denominator = None")):
        assert "warning: loss_denominator" not in capsys.readouterr().out


def test_a_binding_that_nothing_reads_is_reported(tmp_path):
    unread = bind(
        "Bitransformer.decode.beam_size = 2", "num_layer = 2", "pack_dataset.use_custom_ops = True"
    )
    out = succeed(*tiny(tmp_path), "--steps=1", *unread)
    assert (
        "num_layer (--gin_param) has no effect: nothing in this run reads "
        "it. The nearest name that is read is num_layers." in out
    )
    assert out.count("has no effect") == 2 and "using plain packing" in out


def test_a_vocabulary_must_fit(model, tmp_path):
    start = [
        "train",
        f"--pretrained={model}",
        f"--train_file={PAIRS}",
        f"--model_dir={tmp_path}/out",
        "--steps=1",
        "--cpu_devices=1",
    ]
    assert "vocabulary is of another size" in refuse(
        *start, f"--vocabulary={VOCABULARY}", "--extra_ids=100"
    )
    sentencepiece.SentencePieceTrainer.train(
        input=PAIRS, model_prefix=tmp_path / "plain", vocab_size=60, minloglevel=2
    )
    assert "pad id -1 and EOS id 2" in refuse(*start, f"--vocabulary={tmp_path}/plain.model")


def test_a_task_with_t5s_default_vocabulary_uses_the_local_one(tmp_path, monkeypatch):
    opened = tf.io.gfile.GFile

    def local_only(path, *arguments):
        assert not str(path).startswith("gs://")
        return opened(path, *arguments)

    monkeypatch.setattr(tf.io.gfile, "GFile", local_only)
    import t5.data.mixtures

    built_in = seqio.TaskRegistry.get("glue_cola_v002")
    rows = {"idx": [0, 1], "label": [0, 1], "sentence": ["green house", "tiger river"]}
    source = seqio.FunctionDataSource(
        lambda split, shuffle_files, seed=None: tf.data.Dataset.from_tensor_slices(rows), ["train"]
    )
    monkeypatch.setattr(built_in, "_source", source)
    assert (
        built_in.output_features["inputs"].vocabulary.sentencepiece_model_file
        == t5.data.DEFAULT_SPM_PATH
    )
    task = ["--gin_file=dataset.gin", *bind("MIXTURE_NAME = 'glue_cola_v002'"), "--steps=1"]
    succeed(*tiny(tmp_path / "a", file=None), *task)
    assert (tmp_path / "a" / "spiece.model").read_bytes() == VOCABULARY.read_bytes()
    without = [a for a in tiny(tmp_path / "b", file=None) if "--vocabulary" not in a]
    assert "Give --vocabulary" in refuse(*without, *task)


def test_a_byte_vocabulary_trains_predicts_and_exports(tmp_path):
    (tmp_path / "pairs.tsv").write_text("añ\tü\n")
    succeed(
        *tiny(tmp_path / "m", tmp_path / "pairs.tsv"),
        "--vocabulary=bytes",
        "--steps=150",
        *bind("dropout_rate = 0.0"),
    )
    with support.text_model(f"--model_dir={tmp_path}/m") as loaded:
        assert loaded.predict(["añ"]) == ["ü"]
    succeed("export", f"--model_dir={tmp_path}/m", f"--export_dir={tmp_path}/x")
    exported = tf.saved_model.load(str(tmp_path / "x"))
    assert exported.signatures["serving_default"](tf.constant(["añ"]))["outputs"].numpy() == [
        "ü".encode()
    ]


def saved(model):
    return [*TOY, f"--gin_file={model}/operative_config.gin"]


def rehearsed(arguments):
    """A TPU command says what to run instead, and runs as it is on a CPU device."""
    message = refuse(*ON_A_TPU, *arguments, code=3)
    assert "meshrun tpu my-tpu --zone=us-central1-b --project=my-project -- meshrun " in message
    return succeed(*ON_A_TPU, *arguments, "--cpu_devices=1")


def test_t5_readme_six_gpus(model, tmp_path):
    arguments = [
        f"--model_dir={tmp_path}/out",
        f"--t5_tfds_data_dir={tmp_path}",
        "--gin_file=dataset.gin",
        *saved(model),
    ]
    arguments += bind("utils.run.mesh_shape = 'model:3,batch:2'", "MIXTURE_NAME = 'toy'")
    assert "A GPU was asked for" in refuse(
        *arguments, *bind(f"utils.run.mesh_devices = {[f'gpu:{i}' for i in range(6)]}"), code=3
    )
    assert "does not divide over model:3" in refuse(*arguments, "--cpu_devices=6")


def test_doctttttquery_samples(model, tmp_path):
    (model / "checkpoint").unlink()
    out = rehearsed(
        [
            f"--model_dir={model}",
            *saved(model),
            "--gin_file=infer.gin",
            "--gin_file=sample_decode.gin",
            *bind(
                "infer_checkpoint_step = 1200",
                "utils.run.sequence_length = {'inputs': 32, 'targets': 8}",
                "Bitransformer.decode.max_decode_length = 8",
                f"input_filename = '{REFERENCE}/inputs.txt'",
                f"output_filename = '{tmp_path}/queries.txt0'",
                "tokens_per_batch = 131072",
                "Bitransformer.decode.temperature = 1.0",
                "Unitransformer.sample_autoregressive.sampling_keep_top_k = 10",
            ),
        ]
    )
    assert "sampling from the top 10 at temperature 1" in out
    assert len(lines(tmp_path / "queries.txt0-1200")) == len(lines(REFERENCE / "inputs.txt"))


def test_monot5_fine_tunes_on_a_tsv(model):
    files = [
        "--gin_file=dataset.gin",
        "--gin_file=models/bi_v1.gin",
        *saved(model),
        "--gin_file=learning_rate_schedules/constant_0_001.gin",
    ]
    out = rehearsed(
        [
            f"--model_dir={model}",
            *files,
            *bind(
                f"init_checkpoint = '{model}/model.ckpt-1200'",
                "utils.tpu_mesh_shape.model_parallelism = 1",
                "utils.tpu_mesh_shape.tpu_topology = '2x2'",
                *TSV,
                "run.train_steps = 1202",
                "run.save_checkpoints_steps = 10000",
                "utils.run.batch_size=('tokens_per_batch', 512)",
            ),
        ]
    )
    assert "1,200 to 1,202, resuming" in out


def test_monot5_reranks_on_four_devices(model, tmp_path):
    arguments = [
        f"--model_dir={model}",
        *saved(model),
        "--gin_file=infer.gin",
        "--gin_file=beam_search.gin",
        *bind(
            "utils.run.mesh_shape = 'model:1,batch:4'",
            "infer_checkpoint_step = 1200",
            "utils.run.sequence_length = {'inputs': 32, 'targets': 2}",
            "Bitransformer.decode.max_decode_length = 2",
            f"input_filename = '{REFERENCE}/inputs.txt'",
            f"output_filename = '{tmp_path}/scores.txt'",
            "utils.run.batch_size=('tokens_per_batch', 65536)",
            "Bitransformer.decode.beam_size = 1",
            "Bitransformer.decode.temperature = 0.0",
            "Unitransformer.sample_autoregressive.sampling_keep_top_k = -1",
        ),
    ]
    refuse(*arguments, *bind("utils.run.mesh_devices = ['gpu:0','gpu:1','gpu:2','gpu:3']"), code=3)
    succeed(*arguments, *bind("utils.run.mesh_devices = ['cpu:0','cpu:1','cpu:2','cpu:3']"))
    assert lines(tmp_path / "scores.txt-1200") == [
        " ".join(line.split()[:2]) for line in lines(model / "greedy.txt")
    ]


def test_mt5_pre_training_names_what_was_never_released(tmp_path):
    arguments = [
        *ON_A_TPU,
        *TOY,
        f"--model_dir={tmp_path}",
        "--gin_file=models/t5.1.1.large.gin",
        *bind("MIXTURE_NAME = 'toy'"),
    ]
    assert "no flag --eval_mode" in refuse(*arguments, "--eval_mode=perplexity_eval")
    schedule = bind("utils.run.learning_rate_schedule=@learning_rate_schedules.rsqrt_no_ramp_down")
    assert "nothing is called learning_rate_schedules.rsqrt_no_ramp_down" in refuse(
        *arguments, *schedule
    )


@pytest.mark.parametrize(
    "lengths",
    [
        ["--gin_file=sequence_lengths/xnli.gin"],
        bind("utils.run.sequence_length = {'inputs': 32, 'targets': 24}"),
    ],
    ids=["mt5", "byt5"],
)
def test_mt5_and_byt5_fine_tune(lengths, model, tmp_path):
    (tmp_path / "sequence_lengths").mkdir()
    (tmp_path / "sequence_lengths" / "xnli.gin").write_text(
        "utils.run.sequence_length = {'inputs': 32, 'targets': 24}"
    )
    arguments = [
        f"--model_dir={tmp_path}/out",
        *saved(model),
        f"--gin_location_prefix={tmp_path}",
        *lengths,
        *bind(
            "utils.tpu_mesh_shape.tpu_topology = 'v3-256'",
            "MIXTURE_NAME = 'toy'",
            f"utils.run.init_checkpoint='{model}/model.ckpt-1200'",
            "utils.run.batch_size = ('tokens_per_batch', 512)",
        ),
    ]
    assert "no steps to train: the run starts at step 1,200" in refuse(
        *arguments, "--cpu_devices=1"
    )
    assert "1,200 to 1,202" in rehearsed([*arguments, *bind("utils.run.train_steps=1202")])


def test_t0_trains_and_ranks(model, tmp_path):
    common = [
        f"--additional_task_cache_dirs={tmp_path}",
        *bind(
            "MIXTURE_NAME = 'toy'",
            "utils.tpu_mesh_shape.tpu_topology = 'v3-512'",
            "pack_dataset.use_custom_ops = False",
            "run.sequence_length = {'inputs': 32, 'targets': 24}",
            f"model_info = '{model}/model-info.txt'",
            "serialize_num_microbatches.tokens_per_microbatch_per_replica = 2048",
            "tpu_mesh_shape.model_parallelism = 8",
        ),
    ]
    training = [
        f"--model_dir={model}",
        "--gin_file=dataset.gin",
        *saved(model),
        "--gin_file=learning_rate_schedules/constant_0_001.gin",
        *common,
        *bind("run.train_steps = 1201", "tokens_per_batch=1048576"),
    ]
    out = rehearsed([*training, *bind("mesh_train_dataset_fn.use_cached = True")])
    assert (
        "model_info (--gin_param) has no effect" in out
        and "tokens_per_batch (--gin_param) has no effect" in out
    )
    rehearsed(
        [
            f"--model_dir={model}",
            *saved(model),
            "--gin_file=score_eval.gin",
            *common,
            *bind(
                "run.batch_size = ('tokens_per_batch', 262144)",
                "eval_checkpoint_step = 1201",
                "run.dataset_split = 'validation'",
            ),
        ]
    )
    assert float(lines(model / "validation_eval" / "toy_1201_predictions")[0]) < 0


def test_unifiedqa_on_two_devices(model, tmp_path):
    config = model / "operative_config.gin"
    config.write_text(
        config.read_text().replace(
            "run.init_checkpoint = None", f"run.init_checkpoint = '{model}/model.ckpt-1200'"
        )
    )
    out = succeed(
        f"--model_dir={tmp_path}/out",
        *saved(model),
        *bind(
            "utils.run.mesh_devices = ['cpu:0','cpu:1']",
            *TSV,
            "utils.run.mesh_shape = 'model:1,batch:2'",
            "run.train_steps = 1201",
        ),
    )
    assert "47 variables and 47 optimizer slots from" in out and "ran on 2 CPU devices" in out


def test_export_with_an_old_vocabulary_binding(model, tmp_path):
    own = bind(f"SentencePieceVocabulary.sentencepiece_model_file = '{VOCABULARY}'")
    arguments = [f"--model_dir={model}", "--use_model_api", f"--export_dir={tmp_path}/x", *own]
    assert "invalid choice: 'export'" in refuse(*arguments, "--mode=export")
    out = succeed(*arguments, "--mode=export_predict", "--verbose")
    assert "SentencePieceVocabulary.sentencepiece_model_file to meshrun/vocabulary" in out
    assert len(list(tmp_path.glob("x/*/saved_model.pb"))) == 1
