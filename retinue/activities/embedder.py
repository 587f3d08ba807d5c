"""Turns texts into vectors on this machine, for tools that search."""

import threading
from collections.abc import Iterable
from functools import cache
from typing import Any

from retinue.settings import downloads

MODEL = "Xenova/all-MiniLM-L6-v2"

_loading = threading.Lock()


def embed(texts: Iterable[str]) -> list[list[float]]:
    """One vector of length 1 for each text, so that a dot product is a cosine. English only.

    The first call downloads the model, which is 23 MB.
    """
    with _loading:
        model = _model()
    return [vector.tolist() for vector in model.embed([texts] if isinstance(texts, str) else list(texts))]


@cache
def _model() -> Any:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    if all(known["model"] != MODEL for known in TextEmbedding.list_supported_models()):
        TextEmbedding.add_custom_model(
            model=MODEL,
            pooling=PoolingType.MEAN,
            normalization=True,
            sources=ModelSource(hf=MODEL),
            dim=384,
            model_file="onnx/model_quantized.onnx",
        )
    return TextEmbedding(MODEL, cache_dir=str(downloads() / "embedders"))
