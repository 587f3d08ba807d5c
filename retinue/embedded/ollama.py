"""Serves a `local:` model: weights from the Hugging Face hub or a folder, run by Ollama on the CPU."""

import hashlib
import logging
import subprocess
import sys
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from urllib.error import HTTPError

import orjson
from filelock import FileLock

from retinue import hub
from retinue.embedded.home import HOST, Home, Record, Service, is_listening, plain_environment
from retinue.embedded.programs import program
from retinue.schemas.errors import RetinueError
from retinue.schemas.limits import LOCAL_CONTEXT_TOKENS
from retinue.settings import downloads

_OTHER_MODELS = (
    "name another model with --model provider:name, or a folder of safetensors with --model local:FOLDER "
    "(or in `llm`, if the team file names this one)"
)

log = logging.getLogger("retinue")


@dataclass(frozen=True)
class LocalModel:
    base_url: str
    name: str
    calls_tools: bool


class Ollama(Service):
    name = "ollama"
    title = "the local model's server"
    usual_ports = (11435,)

    def program(self) -> list[str]:
        # On Apple's chips conda-forge has one build. Elsewhere the default is CUDA's, at many times the size.
        return [str(program("ollama", "ollama 0.24.*" + ("" if sys.platform == "darwin" else " cpu*")))]

    def arguments(self, record: Record, folder: Path) -> tuple[list[str], dict[str, str]]:
        return ["serve"], {
            "HOME": str(folder),
            "OLLAMA_HOST": f"{HOST}:{record.ports[0]}",
            "OLLAMA_MODELS": str(downloads() / "ollama"),
            "OLLAMA_CONTEXT_LENGTH": str(LOCAL_CONTEXT_TOKENS),
            "OLLAMA_NO_CLOUD": "1",
            # Another home's server may be importing into the same folder.
            "OLLAMA_NOPRUNE": "1",
        }

    def is_ready(self, record: Record) -> bool:
        return is_listening(record.ports[0])


def url(record: Record) -> str:
    return f"http://{HOST}:{record.ports[0]}"


def serve(home: Home, model: str, team_folder: Path) -> LocalModel:
    """Start Ollama with a model.

    `model` is a name on the hub, or a folder of safetensors relative to the team's file or to the current
    folder.
    """
    folders = [base / Path(model).expanduser() for base in (team_folder, Path.cwd())]
    source = next((str(found.resolve()) for found in folders if found.is_dir()), model)
    address = url(home.ensure(Ollama()))
    name = _name_for(source)
    with FileLock(downloads() / "models.lock"):
        if (capabilities := _capabilities(address, name)) is None:
            _import(home, address, name, Path(source) if Path(source).is_absolute() else _download(source))
            capabilities = _capabilities(address, name) or []
    return LocalModel(f"{address}/v1", name, "tools" in capabilities)


def _name_for(source: str) -> str:
    """A model's name in Ollama. New weights in the same folder get a new name, and so are imported again."""
    files = sorted(Path(source).glob("*.safetensors")) if Path(source).is_absolute() else []
    return (
        "retinue-"
        + hashlib.sha256(repr([source, [file.stat().st_mtime for file in files]]).encode()).hexdigest()[:16]
    )


def _capabilities(address: str, name: str) -> list[str] | None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"{address}/api/show", orjson.dumps({"model": name}), timeout=60) as reply:
            return list(orjson.loads(reply.read()).get("capabilities", []))
    except HTTPError:
        return None


def _download(repository: str) -> Path:
    try:
        # Ollama refuses the links that the hub's own cache is made of.
        return hub.language_model(repository, downloads() / "weights" / repository.replace("/", "--"))
    except hub.DownloadError as error:
        raise type(error)(f"{error}; {_OTHER_MODELS}") from error


def _import(home: Home, address: str, name: str, weights: Path) -> None:
    log.info("Importing the model into Ollama.")
    recipe = home.path / "ollama" / "Modelfile"
    recipe.write_text(f'FROM """{weights}"""\n', encoding="utf-8")
    environment = plain_environment() | {"OLLAMA_HOST": address, "HOME": str(recipe.parent)}
    command = [*Ollama().program(), "create", name, "--file", str(recipe)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RetinueError(
            f"Ollama cannot import {weights}: {done.stderr.rpartition('Error: ')[2].strip()[:300]}"
        )
