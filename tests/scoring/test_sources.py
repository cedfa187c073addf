import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants
from tiny_models import save_tiny_checkpoint, tiny_model
from transformers import BloomConfig, Gemma3Config, GPT2Config, MptConfig, RobertaConfig

from pplflow.config.errors import InputError
from pplflow.scoring.limits import context_limit, saved_dtype
from pplflow.scoring.sources import (
    Source,
    check_exists,
    is_complete,
    locate,
    locate_tokenizer,
    model_files,
    tokenizer_files,
    tokenizer_folder,
)

COMMIT = "c0ffee" + "0" * 34


def names(paths):
    return [path.name for path in paths]


@pytest.fixture
def sharded(tmp_path):
    folder = save_tiny_checkpoint(tmp_path / "sharded")
    (folder / "model.safetensors").unlink()
    tiny_model().save_pretrained(folder, max_shard_size="100KB")
    return folder


def save_adapter(folder, base):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    torch.save({}, folder / "adapter_model.bin")
    return folder


@pytest.fixture
def hub(sharded, tmp_path, monkeypatch):
    """A Hub on this machine that has one repository, team/model. Yields the files it sent."""
    for extra in ("pytorch_model.bin", "optimizer.pt", "onnx/tokenizer.json"):
        (sharded / extra).parent.mkdir(exist_ok=True)
        (sharded / extra).write_text("unused")
    files = [str(path.relative_to(sharded)) for path in sharded.rglob("*") if path.is_file()]
    listing = {"id": "team/model", "sha": COMMIT, "siblings": [{"rfilename": f} for f in files]}
    revisions = ("main", "v1", COMMIT)
    lists = ["/api/models/team/model", *(f"/api/models/team/model/revision/{r}" for r in revisions)]
    routes = {route: json.dumps(listing).encode() for route in lists}
    for file in files:
        content = (sharded / file).read_bytes()
        routes |= {f"/team/model/resolve/{revision}/{file}": content for revision in revisions}
    sent = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = routes.get(self.path.partition("?")[0])
            self.send_response(404 if body is None else 200)
            self.send_header("Content-Length", str(len(body or b"")))
            self.send_header("ETag", f'"{hash(body) % 16**15:040x}"')
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            return body or b""

        def do_GET(self):
            if "/resolve/" in self.path:
                sent.append(self.path.split("/", 5)[-1])
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield sent
        server.shutdown()


def test_a_hub_model_resolves_to_a_commit_and_brings_one_weight_format(hub, sharded):
    source = locate("team/model@v1")
    assert source.revision == COMMIT
    assert is_complete(source.folder)
    needed = {*model_files(Source(sharded)), *tokenizer_files(sharded)}
    assert sorted(hub) == sorted(names(needed))


def test_checking_a_name_downloads_nothing_and_a_tokenizer_no_weights(hub):
    check_exists("team/model")
    assert hub == []
    assert "tokenizer.json" in names(tokenizer_files(locate_tokenizer("team/model")))
    assert not [file for file in hub if "safetensors" in file or file.endswith(".bin")]


def test_offline_the_cache_serves_what_it_has_in_full(hub, monkeypatch):
    locate_tokenizer("team/model")
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(InputError, match="missing or cut short"):
            locate("team/model")
    online = locate("team/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate("team/model") == locate(f"team/model@{COMMIT}") == online
    with pytest.raises(InputError, match="cannot be reached"):
        check_exists("team/other")


@pytest.mark.parametrize(
    "name", ["team/other", "team/model@v2", "./missing", "/no/such/folder", "a/b/c", "a--b", ""]
)
@pytest.mark.parametrize("find", [check_exists, locate])
def test_an_unknown_model_gets_one_line_that_names_it(hub, find, name):
    with pytest.raises(InputError, match="folder") as caught:
        find(name)
    assert name in str(caught.value)
    assert "\n" not in str(caught.value)
    assert "cannot be reached" not in str(caught.value)


def test_only_files_that_decide_the_losses_belong_to_the_model(tmp_path):
    folder = save_tiny_checkpoint(tmp_path)
    for name in ("optimizer.pt", "rng_state.pth", "training_args.bin", "pytorch_model.bin", "a.py"):
        (folder / name).touch()
    assert names(model_files(locate(str(folder)))) == ["config.json", "model.safetensors"]
    (folder / "config.json").write_text('{"auto_map": {"AutoConfig": "a.Config"}}')
    assert "a.py" in names(model_files(locate(str(folder))))


def test_an_adapter_brings_its_base_and_borrows_its_tokenizer(tmp_path):
    base = save_tiny_checkpoint(tmp_path / "base", window=48)
    adapter = save_adapter(tmp_path / "adapter", base)
    source = locate(str(adapter))
    assert source == Source(adapter, base, None)
    assert is_complete(adapter)
    assert {base / "model.safetensors", adapter / "adapter_model.bin"} < set(model_files(source))
    assert tokenizer_folder(source) == locate_tokenizer(str(adapter)) == base
    assert context_limit(source) == 48
    shutil.rmtree(base)
    with pytest.raises(InputError, match="base_model_name_or_path"):
        locate(str(adapter))


def test_a_folder_without_a_tokenizer_asks_for_one(tmp_path):
    folder = save_tiny_checkpoint(tmp_path, with_tokenizer=False)
    assert tokenizer_files(folder) == []
    with pytest.raises(InputError, match="--tokenizer"):
        tokenizer_folder(locate(str(folder)))


def test_a_checkpoint_being_written_or_deleted_is_incomplete(sharded):
    files = model_files(Source(sharded))
    assert len(files) > 3
    for path in files:
        content = path.read_bytes()
        for size in (0, 5, 20, len(content) - 3):
            path.write_bytes(content[:size])
            assert not is_complete(sharded)
        path.unlink()
        assert not is_complete(sharded)
        path.write_bytes(content)
        assert is_complete(sharded)
    assert not is_complete(sharded / "gone")


def test_pickled_weights_that_are_cut_short_are_incomplete(tmp_path):
    model, weights = tiny_model(), tmp_path / "pytorch_model.bin"
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), weights)
    assert is_complete(tmp_path)
    weights.write_bytes(weights.read_bytes()[:-100])
    assert not is_complete(tmp_path)


@pytest.mark.parametrize(
    ("config", "limit"),
    [
        (GPT2Config(n_positions=77), 77),
        (Gemma3Config(text_config={"max_position_embeddings": 99}), 99),
        (MptConfig(max_seq_len=55), 55),
        (RobertaConfig(max_position_embeddings=514), 512),
        (BloomConfig(), None),
    ],
    ids=lambda value: getattr(value, "model_type", None),
)
def test_the_limit_is_the_model_s_and_not_the_tokenizer_s(tmp_path, config, limit):
    config.save_pretrained(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"model_max_length": 1e30}')
    assert context_limit(Source(tmp_path)) == limit


def test_a_model_s_own_code_is_not_run_to_read_its_limit(tmp_path):
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "custom.py").write_text("raise SystemExit('ran')")
    with pytest.raises(InputError, match="--trust-remote-code"):
        context_limit(Source(tmp_path))


@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        ({"dtype": "bfloat16"}, "bfloat16"),
        ({"torch_dtype": "float16"}, "float16"),
        ({"text_config": {"dtype": "bfloat16"}}, "bfloat16"),
        ({}, "float32"),
    ],
)
def test_the_saved_dtype_is_read_from_the_config(tmp_path, config, dtype):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert saved_dtype(Source(tmp_path)) == dtype
