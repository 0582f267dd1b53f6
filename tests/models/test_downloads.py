"""Weights by name, from a server on loopback."""

import hashlib
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO

import pytest
import torch

from flowsiege import InputError, load_model
from flowsiege.models.published import WEIGHTS, Published
from flowsiege.models.registry import NETWORKS


def encode_checkpoint(name):
    content = BytesIO()
    torch.save(load_model(name, "random").state_dict(), content)
    return content.getvalue()


def create_archive(name, content):
    archive = BytesIO()
    with zipfile.ZipFile(archive, "w") as members:
        members.writestr(name, content)
    return archive.getvalue()


VALID_CHECKPOINT = encode_checkpoint("raft-small")


@pytest.fixture
def serve_weights(monkeypatch):
    """Serve content as the default weights of raft-small; return the record and the list of requests."""
    response, requests = {}, []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(response["status"])
            if response["length"] is not None:
                self.send_header("Content-Length", response["length"] or len(response["content"]))
            self.end_headers()
            self.wfile.write(response["content"])

        def log_message(self, *_):
            pass

    def set_response(content, status=200, length=0, **fields):
        response.update(content=content, status=status, length=length)
        url = f"http://127.0.0.1:{server.server_port}/file"
        monkeypatch.setitem(WEIGHTS, "raft-small", Published("raft-small", "small.pth", url, "MIT", **fields))
        return WEIGHTS["raft-small"], requests

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield set_response
        server.shutdown()


@pytest.mark.parametrize("member", [None, "models/small.pth"])
def test_weights_are_downloaded_once(serve_weights, capsys, member):
    content = create_archive(member, VALID_CHECKPOINT) if member else VALID_CHECKPOINT
    record, requests = serve_weights(
        content, member=member, sha256=hashlib.sha256(VALID_CHECKPOINT).hexdigest()[:8]
    )
    for weights in None, "raft-small", "small.pth":
        load_model("raft-small", weights)
    assert (len(requests), record.path.read_bytes()) == (1, VALID_CHECKPOINT)
    assert list(record.path.parent.iterdir()) == [record.path]
    assert "license: MIT" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (VALID_CHECKPOINT[:5000], {"length": len(VALID_CHECKPOINT)}, "cut off after 5,000"),
        (VALID_CHECKPOINT[:5000], {"length": None}, "cut off"),
        (VALID_CHECKPOINT, {"sha256": "0" * 64}, "SHA-256"),
        (VALID_CHECKPOINT, {"length": 2**40}, "larger than the limit"),
        (b"<!DOCTYPE html>Quota exceeded", {}, "web page"),
        (encode_checkpoint("spynet"), {}, "not a checkpoint of raft-small"),
        (b"", {"status": 404}, "Not Found"),
        (create_archive("other.pth", VALID_CHECKPOINT), {"member": "small.pth"}, "lacks small.pth"),
        (b"no archive", {"member": "small.pth"}, "not a zip file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_download_never_enters_the_cache(serve_weights, content, options, message):
    record, _ = serve_weights(content, **options)
    with pytest.raises(InputError, match=message) as error:
        load_model("raft-small")
    assert record.url in str(error.value)
    assert not list(record.path.parent.iterdir())


def test_offline_error_names_the_url_and_cache_path():
    record = WEIGHTS["raft-small"]
    with pytest.raises(InputError) as error:
        load_model("raft-small")
    assert all(str(part) in str(error.value) for part in (record.url, record.member, record.path))
    record.path.write_bytes(VALID_CHECKPOINT)
    assert load_model("raft-small").name == "raft-small"


def test_weight_names_are_validated():
    assert {record.network for record in WEIGHTS.values()} <= set(NETWORKS)
    with pytest.raises(InputError, match="Did you mean 'raft-things'"):
        load_model("raft", "raft-thing")
    with pytest.raises(InputError, match="Give `model` pwcnet"):
        load_model("raft", "pwcnet-things")
    with pytest.raises(InputError, match="network-kitti-final"):
        load_model("spynet:variant=K")
