"""The Cats vs Dogs download, against a loopback server."""

import hashlib
import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import load_splits
from PIL import Image

from cfimg import CfimgError
from cfimg.data import cats_vs_dogs


def make_archive():
    def encode_jpeg(red, height):
        buffer = io.BytesIO()
        Image.new("RGB", (90, height), (red, 90, 0)).save(buffer, "JPEG")
        return buffer.getvalue()

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for animal in ("Cat", "Dog"):
            for number in range(7):
                archive.writestr(f"PetImages/{animal}/{number}.jpg", encode_jpeg(30 * number, 70))
            archive.writestr(f"PetImages/{animal}/666.jpg", b"")
            archive.writestr(f"PetImages/{animal}/667.jpg", encode_jpeg(5, 20))
            archive.writestr(f"PetImages/{animal}/668.jpg", encode_jpeg(0, 70))  # a copy of 0.jpg
            archive.writestr(f"PetImages/{animal}/Thumbs.db", b"x")
    return buffer.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.request_count += 1
        failure = server.failures.pop(0) if server.failures else None
        self.send_response(503 if failure == "unavailable" else 200)
        self.send_header("Content-Length", str(len(server.content)))
        self.end_headers()
        self.wfile.write(server.content[: 3000 if failure == "truncated" else None])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content, server.failures, server.request_count = make_archive(), [], 0
        monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda _: None))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(cats_vs_dogs, "URL", f"http://127.0.0.1:{server.server_port}/pets.zip")
        monkeypatch.setattr(cats_vs_dogs, "SHA256", hashlib.sha256(server.content).hexdigest())
        monkeypatch.setattr(cats_vs_dogs, "PER_CLASS", {"train": 5, "test": 2})
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_subset_excludes_empty_small_and_duplicate_files(server):
    data = load_splits("cats-vs-dogs", size=[64])
    assert (data.classes, data.skipped) == (["cat", "dog"], [])
    assert (len(data.train) + len(data.validation), len(data.test)) == (10, 4)
    cats = list(Path("data/cats-vs-dogs").rglob("cat.*"))
    assert len({path.read_bytes() for path in cats}) == 7
    assert not {"cat.666.jpg", "cat.667.jpg"} & {path.name for path in cats}
    load_splits("cats-vs-dogs")
    assert server.request_count == 1


def test_download_retries_transient_failures(server):
    server.failures = ["unavailable", "truncated"]
    Path("data").mkdir()
    Path("data/cats-vs-dogs.zip.part").write_bytes(2 * server.content)
    assert len(load_splits("cats-vs-dogs").test) == 4
    assert server.request_count == 3


def test_failed_download_leaves_no_data_set(server):
    server.failures = ["truncated"] * 4
    with pytest.raises(CfimgError, match="run the command again"):
        load_splits("cats-vs-dogs")
    assert not Path("data/cats-vs-dogs").exists()
    assert len(load_splits("cats-vs-dogs").test) == 4


def test_checksum_mismatch_raises(server):
    server.content += b"x"
    with pytest.raises(CfimgError, match="checksum"):
        load_splits("cats-vs-dogs")
    assert not Path("data/cats-vs-dogs").exists()
