"""Downloads, from a hub of our own on the loopback interface."""

import contextlib
import hashlib
import http.server
import json
import sys
import threading
from types import SimpleNamespace

import pytest
from gguf_models import small_llama, write_gguf
from huggingface_hub import constants
from language_models import save, tiny

import gingham
from gingham.llm import footprint, placement

COMMIT = "c" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, **headers):
        self.send_response(status)
        for name, value in {"X_Repo_Commit": COMMIT, "Content_Length": 0, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()

    def do_GET(self):
        hub, parts = self.server, self.path.split("/")
        if self.path.partition("?")[0] == "/api/models/our/tiny":
            files = [{"rfilename": file.name} for file in hub.folder.iterdir()]
            body = json.dumps({"id": "our/tiny", "sha": COMMIT, "siblings": files}).encode()
            self.answer(200, Content_Length=len(body))
            return self.wfile.write(body)
        if parts[2] != "tiny":
            return self.answer(
                401, X_Error_Code="GatedRepo" if parts[2] == "gated" else "RepoNotFound"
            )
        file = hub.folder / parts[-1]
        if not file.exists():
            return self.answer(404, X_Error_Code="EntryNotFound")
        whole = file.read_bytes()
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        body, is_weights = whole[start:], file.suffix == ".safetensors" and self.command == "GET"
        if is_weights:
            hub.starts.append(start)
            if hub.is_down and start:
                return self.answer(400)
        facts = {"ETag": hashlib.sha256(whole).hexdigest(), "Content_Length": len(body)}
        span = {"Content_Range": f"bytes {start}-{len(whole) - 1}/{len(whole)}"} if start else {}
        self.answer(206 if start else 200, **facts, **span)
        if self.command == "GET":
            self.wfile.write(hub.spoil(body) if is_weights else body)
        return None

    do_HEAD = do_GET  # noqa: N815


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder = save(tiny("llama"), tmp_path / "served", shard="1GB")
    server.starts, server.is_down, server.spoil = [], False, bytes
    address = f"http://127.0.0.1:{server.server_port}"
    changes = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "DOWNLOAD_CHUNK_SIZE": 1024,
    }
    for name, value in changes.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def load(name="our/tiny"):
    return gingham.load_model(name, 32, "cpu")


def test_a_dropped_connection_resumes(hub):
    hub.spoil = lambda body: body if hub.starts[-1] else body[:4096]
    assert load().lm_head.weight.equal(tiny("llama").lm_head.weight)
    assert hub.starts == [0, 4096]


def test_a_full_disk_is_refused_before_the_weights_are_fetched(hub, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=9999))
    with pytest.raises(gingham.GinghamError, match="GiB of disk"):
        load()
    assert not hub.starts


@pytest.mark.parametrize("has_links", [False] if sys.platform == "win32" else [True, False])
def test_a_disk_without_links_needs_room_for_one_file_more(hub, monkeypatch, has_links):
    room = (hub.folder / "model.safetensors").stat().st_size * 3 // 2
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=room))
    monkeypatch.setattr(
        "huggingface_hub.file_download.are_symlinks_supported", lambda *_, **__: has_links
    )
    with contextlib.suppress(gingham.GinghamError):
        load()
    assert bool(hub.starts) is has_links


def test_a_second_run_keeps_the_whole_shards_and_then_needs_no_network(hub, tmp_path):
    hub.folder = save(tiny("llama"), tmp_path / "sharded", shard="100KB")
    shards = len(list(hub.folder.glob("*.safetensors")))
    hub.is_down, hub.spoil = True, lambda body: body[:4096] if hub.starts[1:] else body
    with pytest.raises(gingham.GinghamError, match="run this again, which keeps"):
        load()
    hub.is_down, hub.spoil, hub.starts = False, bytes, []
    assert load().lm_head.weight.equal(tiny("llama").lm_head.weight)
    assert hub.starts == [0] * (shards - 1)
    hub.shutdown()
    hub.server_close()
    assert load(" https://huggingface.co/our/tiny/").config.vocab_size == 200
    with pytest.raises(gingham.GinghamError, match=r"cannot be downloaded .* check the network"):
        load("our/other")


def test_a_shard_that_arrives_damaged_is_not_kept(hub):
    hub.spoil = lambda body: body[:-4] + b"oops"
    with pytest.raises(gingham.GinghamError, match="arrived damaged"):
        load()
    hub.spoil = bytes
    assert load().lm_head.weight.equal(tiny("llama").lm_head.weight)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("our/gated", "is gated: accept its terms"),
        ("our/tinny", "neither a folder nor a model"),
        ("./no/such/folder", "neither a folder nor a model"),
    ],
)
def test_a_model_that_cannot_be_had(hub, name, message):
    with pytest.raises(gingham.GinghamError, match=message):
        load(name)


def test_what_cannot_fit_is_refused_before_its_weights_are_fetched(hub, monkeypatch):
    monkeypatch.setattr(placement, "room_on", lambda device: 200_000)
    with pytest.raises(gingham.GinghamError, match=r"does not fit on cpu; .*--device \S+ --bits 8"):
        load()
    assert not hub.starts


@pytest.fixture
def gguf_hub(hub, tmp_path):
    hub.folder = tmp_path / "ggufs"
    hub.folder.mkdir()
    for name, kind in (("Q4_K_M", "Q4_0"), ("Q8_0", "Q8_0")):
        write_gguf(hub.folder / f"tiny-{name}.gguf", small_llama(), kind)
    return hub


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("our/tiny", 4),
        (" our/tiny: q8_0", 8),
        ("https://huggingface.co/our/tiny/blob/main/tiny-Q8_0.gguf", 8),
    ],
)
def test_a_gguf_file_is_found_by_its_quantisation(device, gguf_hub, name, words):
    assert gingham.load_model(name, 4, device).lm_head.packed.codes.shape[2] == words


def test_fit_reads_only_a_gguf_files_header_and_a_second_start_needs_no_hub(gguf_hub, tmp_path):
    assert footprint.of_name("our/tiny:Q8_0").is_quantized
    assert not [*(tmp_path / "cache").glob("**/*.gguf")]
    with pytest.raises(gingham.GinghamError, match=r"no GGUF file for Q2_K.*tiny-Q8_0\.gguf"):
        load("our/tiny:Q2_K")
    wanted = load("our/tiny:Q8_0").lm_head.weight
    gguf_hub.folder = tmp_path / "gone"
    assert load("our/tiny:Q8_0").lm_head.weight.equal(wanted)
