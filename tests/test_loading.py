"""Finding and loading a model, against a mock hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

from needle import Needle
from needle.errors import DownloadError, ModelLoadError, ModelNotFoundError
from tests.helpers import gather


@pytest.fixture
def hub(qwen, tmp_path, monkeypatch):
    files = {path.name: path.read_bytes() for path in qwen.iterdir()} | {"evil.py": b""}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            name = self.path.rpartition("/")[2]
            if "test/tiny" not in self.path:
                self.send_response(404)
                self.send_header("X-Error-Code", "RepoNotFound")
                return self.end_headers()
            if name in server.failing_files:
                self.send_response(400)
                return self.end_headers()
            tree = [{"type": "file", "path": n, "size": len(b), "oid": n} for n, b in files.items()]
            info = json.dumps(tree if "/tree/" in self.path else {"id": "test/tiny"}).encode()
            body = info if self.path.startswith("/api/") else files[name]
            self.send_response(200)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_): ...

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.paths, server.failing_files = [], set()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("HF_TOKEN", "none")
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    yield server
    server.shutdown()
    server.server_close()
    huggingface_hub.close_session()


async def test_a_download_reports_progress_and_later_loads_send_no_request(hub):
    progress_events = []
    async with Needle([], model="test/tiny") as agent:
        await agent.load(on_progress=progress_events.append)
    download_events = [progress for progress in progress_events if progress.stage == "download"]
    assert download_events[0].done < download_events[-1].done == download_events[-1].total
    assert not any("evil.py" in path for path in hub.paths)
    hub.paths.clear()
    async with agent:
        assert (await agent.run("go", max_new_tokens=1))["stop_reason"] == "length"
    assert hub.paths == []


async def test_an_incomplete_download_raises_and_then_resumes(hub):
    hub.failing_files.add("tokenizer.json")
    async with Needle([], model="test/tiny") as agent:
        with pytest.raises(DownloadError, match="not complete on disk"):
            await agent.load()
        hub.failing_files.clear()
        assert (await agent.run("go", max_new_tokens=1))["stop_reason"] == "length"


async def test_an_unreachable_hub_raises_download_error(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(DownloadError, match="Check the network"):
        await Needle([], model="test/tiny").run("go")


@pytest.mark.parametrize("name", ["test/unknown", "not a/valid/id", "./no/such/folder"])
async def test_an_unknown_model_fails_each_run_with_its_own_error(hub, name, monkeypatch):
    monkeypatch.setenv("NEEDLE_MODEL", name)

    async def capture_error(query):
        with pytest.raises(ModelNotFoundError, match="directory") as raised:
            await Needle().run(query)
        return raised.value

    first, second = await gather(capture_error, "ab")
    assert first is not second
    assert first.response["results"] == []


@pytest.mark.parametrize(
    ("file", "kept_fraction", "cause"),
    [
        ("model.safetensors", None, "incomplete: it has no model"),
        ("model.safetensors", 0.5, "truncated"),
        ("config.json", 0.5, "damaged"),
        ("tokenizer.json", 0.5, "damaged"),
    ],
)
async def test_a_missing_or_truncated_file_raises_model_load_error(
    qwen, tmp_path, file, kept_fraction, cause
):
    path = shutil.copytree(qwen, tmp_path / "model") / file
    content = path.read_bytes()
    if kept_fraction:
        path.write_bytes(content[: int(len(content) * kept_fraction)])
    else:
        path.unlink()
    with pytest.raises(ModelLoadError, match=cause):
        await Needle([], model=path.parent).run("go")
