"""Fetching models through huggingface_hub, from a mock of the hub on loopback."""

import hashlib
import http.server
import os
import shutil
import threading
import types

import family_models
import pytest
from hub_folders import HUB, WEIGHTS, copy, opened, peft_folder
from support import PAIRS, refuse, succeed, tiny_huggingface_model

from meshrun.errors import UsageError
from meshrun.models import hub, locate, sentence_modules

NAME = "someone/t5"


def commit_of(folder):
    return hashlib.sha1(str(folder).encode()).hexdigest()


class Files(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        state = self.server.state
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        folders = state.branches | {commit_of(one): one for one in state.branches.values()}
        state.asked += [revision]
        if state.is_down:
            return self.answer(503, {})
        if repository != NAME:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if state.is_gated:
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if revision not in folders:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        path, headers = folders[revision] / name, {"X-Repo-Commit": commit_of(folders[revision])}
        if not path.exists():
            return self.answer(404, headers | {"X-Error-Code": "EntryNotFound"})
        content = path.read_bytes()
        state.sent += [name] if self.command == "GET" else []
        self.answer(200, headers | {"ETag": hashlib.sha1(content).hexdigest()}, content)

    def do_GET(self):
        self.do_HEAD()

    def answer(self, code, headers, content=b""):
        self.send_response(code)
        for header in (headers | {"Content-Length": len(content)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    """`branches` maps each revision to a folder, and `sent` lists the files that were fetched."""
    from huggingface_hub import constants

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Files)
    address = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server.state = types.SimpleNamespace(branches={}, sent=[], is_gated=False, is_down=False)
    server.state.asked = []  # The revision of each request.
    server.state.go_offline = lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server.state
    server.shutdown()
    server.server_close()


def identity(name):
    return locate.open_weights(name).identity


def test_a_revision_is_named_and_a_branch_is_followed(mock_hub):
    first, second = HUB / "5_t5_1_0", HUB / "5_mt5"
    mock_hub.branches = {"main": first, "v1": first}
    assert identity(NAME) == opened(first).identity
    mock_hub.branches["main"] = second
    assert identity(NAME) == opened(second).identity
    assert identity(f"{NAME}@v1") == identity(f"{NAME}@{commit_of(first)}") != identity(NAME)
    assert mock_hub.sent.count("model.safetensors") == 2
    with pytest.raises(UsageError, match="has no branch, tag or commit 'v2'"):
        identity(f"{NAME}@v2")


def test_a_launch_asks_once_what_a_branch_holds(mock_hub, tmp_path):
    mock_hub.branches = {"main": tiny_huggingface_model(tmp_path / "model")}
    hub.download(NAME, True)
    for launches in (1, 2):
        mock_hub.asked.clear()
        flags = [f"--pretrained={NAME}", f"--train_file={PAIRS}", "--steps=1", "--cpu_devices=1"]
        succeed("train", *flags, "--batch_size=2", f"--model_dir={tmp_path}/{launches}")
        assert mock_hub.asked == ["main"]


def test_a_gated_or_private_model_gets_the_advice_to_log_in(mock_hub):
    with pytest.raises(UsageError, match="If it is private, log in"):
        identity("someone/else")
    mock_hub.is_gated = True
    with pytest.raises(UsageError, match=r"is gated\. Accept its terms.*hf auth login"):
        identity(NAME)


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(mock_hub, tmp_path):
    mock_hub.branches = {"main": copy("5_t5_1_0", tmp_path, model_type="longt5")}
    (tmp_path / "in.txt").write_text("red\n")
    assert "LongT5" in refuse("predict", f"--pretrained={NAME}", f"--input_file={tmp_path}/in.txt")
    assert not [name for name in mock_hub.sent if name.endswith(WEIGHTS)]


@pytest.mark.parametrize("name", ["5_t5_1_1_sharded", "4_bin_sharded", "5_byt5"])
def test_a_model_in_the_cache_loads_offline_unless_it_is_partial(name, mock_hub):
    mock_hub.branches = {"main": HUB / name}
    folder = hub.download(NAME, False)
    assert not [file for file in os.listdir(folder) if file.endswith(WEIGHTS)]
    hub.download(NAME, True)
    mock_hub.go_offline()
    assert identity(NAME) == opened(HUB / name).identity
    os.remove(os.path.join(folder, min(f for f in os.listdir(folder) if f.endswith(WEIGHTS))))
    with pytest.raises(UsageError, match=r"lacks the shards|has no"):
        identity(NAME)


def test_a_model_in_the_cache_loads_while_the_hub_is_down(mock_hub):
    mock_hub.branches = {"main": HUB / "5_t5_1_0"}
    expected = identity(NAME)
    mock_hub.is_down = True
    assert identity(NAME) == expected


def test_of_two_kinds_of_weights_only_safetensors_are_fetched(mock_hub, tmp_path):
    mock_hub.branches = {"main": copy("4_t5_1_0", tmp_path)}
    shutil.copy(HUB / "4_bin_legacy" / "pytorch_model.bin", tmp_path / "model")
    hub.download(NAME, True)
    assert "model.safetensors" in mock_hub.sent and "pytorch_model.bin" not in mock_hub.sent


def test_an_adapter_is_fetched_with_all_that_says_how_to_use_it(mock_hub, tmp_path):
    mock_hub.branches = {"main": tmp_path}
    small = ["adapter_config.json", "generation_config.json", "meshrun_base.json"]
    small += ["meshrun_usage.json"]
    for name in [*small, "adapter_model.safetensors"]:
        (tmp_path / name).write_text(f'{{"name": "{name}"}}')
    assert sorted(os.listdir(hub.download(NAME, False))) == small
    hub.download(NAME, True)
    mock_hub.go_offline()
    assert "adapter_model.safetensors" in os.listdir(hub.download(NAME, True))


def test_an_adapters_base_is_taken_at_its_revision(mock_hub, tmp_path):
    base = tiny_huggingface_model(tmp_path / "base")
    mock_hub.branches = {"main": HUB / "5_t5_1_0", "v1": base}
    adapted = locate.open_weights(str(peft_folder(tmp_path / "peft", NAME, revision="v1")))
    assert adapted.base.identity == opened(base).identity


@pytest.mark.parametrize("kind", ["longt5", "switch_transformers", "t5gemma"])
def test_a_family_that_cannot_run_is_refused_before_its_weights_are_fetched(
    kind, mock_hub, tmp_path
):
    mock_hub.branches["main"] = copy("5_t5_1_0", tmp_path, model_type=kind)
    for command in ("predict", "embed"):
        assert "cannot run it" in refuse(command, f"--pretrained={NAME}", f"--input_file={PAIRS}")
    assert not any(name.endswith(WEIGHTS) for name in mock_hub.sent)


def test_a_models_further_files_are_fetched(mock_hub, tmp_path):
    mock_hub.branches["main"] = family_models.FOLDER / "sentence_t5"
    mock_hub.branches["old"] = shutil.copytree(family_models.FOLDER / "codet5", tmp_path / "old")
    (tmp_path / "old" / "tokenizer.json").unlink()
    hub.download(NAME, False)
    assert (
        "2_Dense/config.json" in mock_hub.sent and "2_Dense/model.safetensors" not in mock_hub.sent
    )
    assert len(sentence_modules.read(hub.download(NAME, True), NAME).layers) == 2
    assert family_models.vocabulary(hub.download(f"{NAME}@old", False)).bos_ids == [2]
