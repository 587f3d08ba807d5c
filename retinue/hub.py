"""Downloads models from the Hugging Face hub.

Each file is asked for by its name, as `transformers` does, because a mirror may serve a model's files and
not its listing.
"""

import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import orjson
from filelock import FileLock

from retinue.schemas.errors import RetinueError, clip

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_OPTIONAL = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
)

EMBEDDER_TOKENIZER = ("tokenizer.json", "tokenizer_config.json")
_EMBEDDER_OPTIONAL = ("config.json", "special_tokens_map.json")

# Written last, with the size of each file. A folder without it is a download that was cut short.
_RECEIPT = ".complete"

log = logging.getLogger("retinue")


class DownloadError(RetinueError):
    """A download failed.

    The message says why, and the caller adds the remedy, which depends on the model's use.
    """


class ModelRefused(DownloadError):
    """The hub answered, and does not have the model or does not give it to this user."""


def language_model(repository: str, folder: Path) -> Path:
    """Download a model's configuration, tokenizer and safetensors, in one file or in shards."""

    def fetch(download: _Download) -> None:
        download.require("config.json")
        vocabularies = [name for name in _VOCABULARIES if download.optional(name)]
        if not vocabularies:
            raise DownloadError(f"`{repository}` has no tokenizer on the hub")
        for name in _OPTIONAL:
            download.optional(name)
        if download.optional(_WEIGHTS):
            return
        if not download.optional(_INDEX):
            raise DownloadError(f"`{repository}` has no safetensors weights on the hub")
        for shard in _shards(repository, folder / _INDEX):
            download.require(shard)

    return _download_once(repository, folder, fetch)


def embedder(repository: str, folder: Path, weights: Sequence[str]) -> Path:
    """Download an embedder's tokenizer, and the ONNX files that `weights` names."""

    def fetch(download: _Download) -> None:
        for name in (*EMBEDDER_TOKENIZER, *weights):
            download.require(name)
        for name in _EMBEDDER_OPTIONAL:
            download.optional(name)

    return _download_once(repository, folder, fetch)


class _Download:
    def __init__(self, repository: str, folder: Path) -> None:
        self._repository = repository
        self._folder = folder
        self.sizes: dict[str, int] = {}

    def require(self, name: str) -> None:
        if not self.optional(name):
            raise DownloadError(f"`{self._repository}` has no {name} on the hub")

    def optional(self, name: str) -> bool:
        """Download a file. False if the hub says that there is no such file; any other fault is an error."""
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import HFValidationError

        try:
            file = hf_hub_download(self._repository, name, local_dir=self._folder)
        except HFValidationError:
            raise DownloadError(f"`{self._repository}` is neither a folder nor a name on the hub") from None
        except Exception as error:
            status = _status_of(error)
            # Every model has the first file that is requested, so a refusal of it is a refusal of the model.
            if status in (401, 403, 404) and not self.sizes:
                problem = f"`{self._repository}` is no folder, and the hub refuses it (HTTP {status})"
                raise ModelRefused(problem) from error
            if status == 404:
                return False
            said = str(error.__cause__ or error).strip().partition("\n")[0]
            reason = f"HTTP {status}" if status else clip(said, 200)
            raise DownloadError(f"cannot download {name} of `{self._repository}` ({reason})") from error
        self.sizes[name] = Path(file).stat().st_size
        return True


def _download_once(repository: str, folder: Path, fetch: Callable[[_Download], None]) -> Path:
    """Download a model unless it is complete. An interrupted download keeps the files that it had finished."""
    if _is_complete(folder):
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if not _is_complete(folder):
            log.info("Downloading %s from the Hugging Face hub, once for this user.", repository)
            if not sys.stderr.isatty():
                from huggingface_hub.utils.tqdm import disable_progress_bars

                disable_progress_bars()
            fetch(download := _Download(repository, folder))
            (folder / _RECEIPT).write_bytes(orjson.dumps(download.sizes))
    return folder


def _is_complete(folder: Path) -> bool:
    try:
        sizes = orjson.loads((folder / _RECEIPT).read_bytes())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (FileNotFoundError, orjson.JSONDecodeError):
        return False


def _shards(repository: str, index: Path) -> list[str]:
    try:
        names: list[str] = sorted(set(orjson.loads(index.read_bytes())["weight_map"].values()))
        if names and all(name == Path(name).name and name.endswith(".safetensors") for name in names):
            return names
    except (orjson.JSONDecodeError, AttributeError, KeyError, TypeError):
        pass
    raise DownloadError(f"the {_INDEX} of `{repository}` does not list safetensors files beside it")


def _status_of(error: BaseException | None) -> int | None:
    """The HTTP status among an error's causes.

    A mirror's 404 lacks the hub's own headers, so the client wraps it as if the network were down.
    """
    while error is not None:
        if (response := getattr(error, "response", None)) is not None:
            return int(response.status_code)
        error = error.__cause__
    return None
