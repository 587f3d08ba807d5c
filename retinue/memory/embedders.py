"""Turns texts into vectors, on this machine or at an endpoint that speaks OpenAI's API."""

import asyncio
import hashlib
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from retinue import hub
from retinue.endpoints import Endpoint, SignInError
from retinue.schemas.errors import RetinueError, clip
from retinue.schemas.limits import MIB
from retinue.schemas.team_file.definition import Embedding
from retinue.schemas.values.value import digest
from retinue.settings import downloads
from retinue.teams.variables import redacted

Vectors = NDArray[np.float32]

_DEFAULT = Embedding()
_WEIGHTS = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model.onnx")
_SAFETENSORS = ("model.safetensors",)
_BATCH = 64
_SMALLER_BATCHES = {"alibaba": 10}
# A batch of vectors with 8,192 dimensions, as indented JSON, takes half of this.
_BODY_BYTES = 32 * MIB

_loading = threading.Lock()
_encoding = threading.Lock()


class EmbedderError(RetinueError):
    pass


class Embedder:
    def __init__(self, embedding: Embedding, folder: Path) -> None:
        """`folder` is the base for a local model's relative path."""
        self._embedding = embedding
        self._path = folder / embedding.name if not embedding.provider else None
        self.english_only = "all-MiniLM" in embedding.name or "-en" in embedding.name

    @cached_property
    def id(self) -> str:
        """An id that differs whenever the vectors may differ."""
        provider = self._embedding.provider
        library = self._embedding.library
        if self._path and self._path.is_dir():
            file = _weights_in(self._path, _SAFETENSORS if library else _WEIGHTS)
            with (self._path / file).open("rb") as weights:
                return hashlib.file_digest(weights, "sha256").hexdigest()[:16]
        return digest(provider.base_url if provider else library, self._embedding.name)[:16]

    async def vectors(self, texts: list[str]) -> Vectors:
        """One vector for each text. Each has length 1, so that a dot product is a cosine."""
        if self._embedding.provider is not None:
            return unit(np.array(await self._embed_remotely(texts), dtype=np.float32))
        name = str(self._path) if self._path and self._path.is_dir() else self._embedding.name
        embed = _embed_with_pytorch if self._embedding.library else _embed_locally
        return await asyncio.to_thread(embed, name, texts)

    async def _embed_remotely(self, texts: list[str]) -> list[list[float]]:
        import openai

        from retinue.http_limits import BodyTooLarge, cut_off_in

        provider, name, found = self._embedding.provider, self._embedding.name, []
        assert provider is not None
        endpoint = Endpoint.of("the embedder", provider, name)
        batch_size = _SMALLER_BATCHES.get(endpoint.vendor, _BATCH)
        try:
            async with endpoint.openai_client(_BODY_BYTES, "embeddings") as client:
                client.max_retries, client.timeout = 2, 60
                for start in range(0, len(texts), batch_size):
                    batch = [text or "." for text in texts[start : start + batch_size]]
                    reply = await client.embeddings.create(model=name, input=batch, encoding_format="float")
                    # Gemini leaves out an `index` of 0.
                    ordered = sorted(reply.data, key=lambda item: item.index or 0)
                    found += [item.embedding for item, _ in zip(ordered, batch, strict=True)]
        except (
            openai.OpenAIError,
            BodyTooLarge,
            AttributeError,
            TypeError,
            ValueError,
            SignInError,
        ) as error:
            said = clip(redacted(str(cut_off_in(error) or error), endpoint.secrets), 500)
            raise EmbedderError(f"the embedder `{name}` failed: {said}") from None
        return found


def embed(texts: Iterable[str]) -> list[list[float]]:
    """One vector of length 1 for each text, from the default embedder, which knows only English.

    The first call downloads it, which is 23 MB.
    """
    listed = [texts] if isinstance(texts, str) else list(texts)
    return [vector.tolist() for vector in _embed_locally(_DEFAULT.name, listed)] if listed else []


def unit(vectors: Vectors) -> Vectors:
    lengths = np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return np.asarray(vectors / lengths, dtype=np.float32)


def _embed_locally(name: str, texts: list[str]) -> Vectors:
    with _loading_model(name):
        model = _load_model(name, 1 if len(texts) == 1 else None)
    # A batch is padded to its longest text.
    order = np.argsort([len(text) for text in texts])
    vectors = np.array(
        list(model.embed([texts[position] for position in order], batch_size=_BATCH)), dtype=np.float32
    )
    return unit(vectors[np.argsort(order)])


def _embed_with_pytorch(name: str, texts: list[str]) -> Vectors:
    with _loading_model(name):
        model = _load_pytorch_model(name)
    # Its tokenizer cannot be used by two threads at once.
    with _encoding:
        return unit(model.encode(texts, batch_size=_BATCH, show_progress_bar=False))


@contextmanager
def _loading_model(name: str) -> Iterator[None]:
    try:
        with _loading:
            yield
    except EmbedderError:
        raise
    except Exception as error:
        raise EmbedderError(f"the embedder `{name}` cannot be loaded: {clip(str(error), 300)}") from None


@cache
def _load_pytorch_model(name: str) -> Any:
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError:
        raise EmbedderError(
            f"the embedder `{name}` needs an extra: pip install 'retinue[sentence-transformers]'"
        ) from None
    return SentenceTransformer(name, cache_folder=str(downloads() / "embedders"))


def _weights_in(folder: Path, names: tuple[str, ...] = _WEIGHTS) -> str:
    if (found := next((name for name in names if (folder / name).is_file()), None)) is None:
        raise EmbedderError(f"{folder} has no weights; it needs one of {', '.join(names)}")
    return found


@cache
def _load_model(name: str, threads: int | None) -> Any:
    """Load a model.

    Extra threads spin for a while after a run, so for one query they would only take a core from ClickHouse.
    """
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    is_folder = Path(name).is_absolute()
    if all(known["model"].lower() != name.lower() for known in TextEmbedding.list_supported_models()):
        TextEmbedding.add_custom_model(
            model=name,
            pooling=PoolingType.MEAN,
            normalization=True,
            sources=ModelSource(hf=name),
            dim=384,  # Only reported, and never used.
            model_file=_weights_in(Path(name)) if is_folder else _WEIGHTS[0],
        )
    folder = Path(name) if is_folder else _download(name)
    return TextEmbedding(
        name, threads=threads, cache_dir=str(downloads() / "embedders"), specific_model_path=str(folder)
    )


def _download(name: str) -> Path:
    """Download a model, unless it is cached. fastembed's own download needs the hub's listings, and turns progress
    bars on.
    """
    from fastembed import TextEmbedding
    from huggingface_hub import try_to_load_from_cache

    known = next(
        model for model in TextEmbedding.list_supported_models() if model["model"].lower() == name.lower()
    )
    repository, weights = known["sources"]["hf"], [known["model_file"], *known["additional_files"]]
    embedders = downloads() / "embedders"
    # Release 0.1.0 left the download to fastembed. Its copy still serves, so an upgrade needs no network.
    kept = [
        try_to_load_from_cache(repository, name, embedders) for name in (*hub.EMBEDDER_TOKENIZER, *weights)
    ]
    if all(isinstance(file, str) for file in kept):
        return Path(str(kept[0])).parent
    try:
        return hub.embedder(repository, embedders / name.replace("/", "--"), weights)
    except hub.DownloadError as error:
        remedy = f"name another model or a folder in `memory.embedder`, or try `sentence-transformers:{name}`"
        raise EmbedderError(f"{error}; {remedy}") from error
