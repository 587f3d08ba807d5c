"""Downloads of models, from a stand-in for a mirror that serves files by name and has no listings."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import orjson
import pytest
from rig import until, write_team

from retinue.memory import embedders
from retinue.schemas.team_file.definition import Embedding

pytestmark = pytest.mark.slow

SMALL_FILES = {"config.json": b"{}", "tokenizer.json": b"{ }", "tokenizer_config.json": b"{  }"}
SINGLE = SMALL_FILES | {"model.safetensors": b"weights" * 1000}
SHARDS = {"model-1.safetensors": b"one" * 1000, "model-2.safetensors": b"two" * 1000}
INDEX = "model.safetensors.index.json"

# The hub's client reads its variables on import, so each download is a process.
DOWNLOAD = """
import sys
from retinue.embedded.ollama import _download
from retinue.schemas.errors import RetinueError
try:
    print(_download(sys.argv[1]))
except RetinueError as error:
    sys.exit(f"{type(error).__name__}: {error}")
"""
EMBED = "import retinue; print(retinue.embed(['a ticket'])[0])"


def index_of(*shards):
    return orjson.dumps({"weight_map": {f"layer.{n}": shard for n, shard in enumerate(shards)}})


SHARDED = SMALL_FILES | SHARDS | {INDEX: index_of(*SHARDS, *SHARDS)}


class Mirror(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), MirrorHandler)
        self.folder = folder
        self.files = {}
        """By name: the content, or a status to answer with."""
        self.not_found_headers = {}
        self.stalls_in, self.is_stalled, self.closing = None, False, threading.Event()
        self.asked, self.sent = [], []

    def start(self, code, *arguments, **variables):
        kept = {name: text for name, text in os.environ.items() if name in ("PATH", "LD_LIBRARY_PATH")}
        own = {"HOME": str(self.folder), "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}"}
        pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
        command = [sys.executable, "-c", code, *arguments]
        return subprocess.Popen(command, env=kept | own | variables, text=True, **pipes)

    def download(self, name="acme/tiny", **variables):
        """The files that it gave, and what was printed to standard error."""
        out, err = self.start(DOWNLOAD, name, **variables).communicate()
        files = Path(out.strip()).glob("[!.]*") if out else ()
        return {file.name: file.read_bytes() for file in files}, err


class MirrorHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.headers_for(self.path.partition("/resolve/main/")[2])

    def do_GET(self):
        mirror, name = self.server, self.path.partition("/resolve/main/")[2]
        content = self.headers_for(name)
        if name == mirror.stalls_in:
            self.wfile.write(content[:100])
            mirror.is_stalled = True
            mirror.closing.wait()
        elif content:
            mirror.sent.append(name)
            self.wfile.write(content)

    def headers_for(self, name):
        self.server.asked.append(self.path)
        found = self.server.files.get(name, 404)
        status, content = (found, b"") if isinstance(found, int) else (200, found)
        headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()}"', "X-Repo-Commit": "c" * 40}
        self.send_response(status)
        for key, text in (headers if status == 200 else self.server.not_found_headers).items():
            self.send_header(key, text)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(tmp_path):
    with Mirror(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.mark.parametrize("files", [SINGLE, SHARDED], ids=["single", "sharded"])
@pytest.mark.parametrize("headers", [{}, {"X-Error-Code": "EntryNotFound"}], ids=["mirror", "hub"])
def test_a_model_is_fetched_by_its_files_names_with_no_progress_bar(mirror, files, headers):
    mirror.files, mirror.not_found_headers = files | {"pytorch_model.bin": b"unwanted"}, headers
    assert mirror.download() == (files, "")


def test_a_whole_download_needs_no_hub_until_a_file_is_lost(mirror):
    mirror.files = SINGLE
    mirror.download()
    mirror.asked.clear()
    assert (mirror.download(), mirror.asked) == ((SINGLE, ""), [])

    next(mirror.folder.rglob("model.safetensors")).unlink()
    assert mirror.download() == (SINGLE, "")


async def test_a_download_that_was_killed_is_finished_and_never_taken_as_whole(mirror):
    mirror.files, mirror.stalls_in = SHARDED, "model-2.safetensors"
    with mirror.start(DOWNLOAD, "acme/tiny") as first:
        try:
            await until(lambda: mirror.is_stalled)
        finally:
            first.kill()
    files, error = mirror.download(HF_HUB_OFFLINE="1")
    assert (files, "DownloadError: cannot download" in error) == ({}, True)

    mirror.stalls_in = None
    assert mirror.download() == (SHARDED, "")
    assert sorted(mirror.sent) == sorted(SHARDED)


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_refused_model_names_the_ways_on(mirror, status):
    mirror.files = {"config.json": status}
    _, error = mirror.download()
    assert error.startswith(f"ModelRefused: `acme/tiny` is no folder, and the hub refuses it (HTTP {status})")
    assert "--model provider:name" in error
    assert "a folder of safetensors with --model local:FOLDER" in error


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        (SMALL_FILES, "has no safetensors weights"),
        (SINGLE | {"tokenizer.json": 404}, "has no tokenizer"),
        (SINGLE | {"tokenizer_config.json": 403}, "cannot download tokenizer_config.json"),
        (SHARDED | {"model-2.safetensors": 404}, "has no model-2.safetensors"),
        (SHARDED | {INDEX: b"<html>"}, "does not list safetensors files"),
        (SHARDED | {INDEX: index_of("../model-1.safetensors")}, "does not list safetensors files"),
    ],
)
def test_a_model_that_comes_in_part_is_an_error_and_no_refusal(mirror, files, problem):
    mirror.files = files
    _, error = mirror.download()
    assert error.startswith("DownloadError: ")
    assert problem in error


def test_a_misspelt_folder_is_not_asked_of_the_hub(mirror):
    _, error = mirror.download("./my/weights")
    assert ("is neither a folder nor a name on the hub" in error, mirror.asked) == (True, [])


def test_the_embedder_is_fetched_by_its_files_names_with_no_progress_bar(mirror):
    [expected] = embedders.embed(["a ticket"])
    real = embedders._download(Embedding().name)
    names = ["tokenizer.json", "tokenizer_config.json", "onnx/model_quantized.onnx"]
    mirror.files = {name: (real / name).read_bytes() for name in names}
    out, err = mirror.start(EMBED).communicate()
    assert (err, orjson.loads(out)) == ("", pytest.approx(expected, abs=1e-5))


def test_a_refused_embedder_names_the_way_on(mirror):
    _, err = mirror.start(EMBED).communicate()
    assert "the hub refuses it (HTTP 404); name another model or a folder in `memory.embedder`" in err


def test_a_command_shows_no_progress_bar_for_a_download_that_a_tool_makes(mirror, tmp_path):
    """The tool file does what fastembed does, which the illustrator's scorer uses."""
    tools = """
        from huggingface_hub.utils import enable_progress_bars, tqdm
        enable_progress_bars()
        list(tqdm(range(3), desc="Fetching 3 files"))
    """
    team = write_team(tmp_path, "flow: [{tool: echo}]", tools)
    out, err = mirror.start("from retinue.cli import main; main()", "check", team).communicate()
    assert ("has no faults" in out, err) == (True, "")
