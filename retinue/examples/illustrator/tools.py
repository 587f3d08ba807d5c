"""Draws through an endpoint that speaks OpenAI's images API, which IMAGE_URL, IMAGE_KEY and IMAGE_MODEL name."""

import base64
import io
import os
from functools import cache

from pydantic import BaseModel

from retinue import Image, ToolError, tool

CLIP = ("Qdrant/clip-ViT-B-32-vision", "Qdrant/clip-ViT-B-32-text")


class Constraints(BaseModel):
    subject: str
    style: str
    must_show: list[str]
    must_not_show: list[str]


class Drawing(BaseModel):
    picture: Image
    number: int


class Score(BaseModel):
    score: float
    advice: str


@tool("image.generate", effect="idempotent", retries=1, timeout="3m")
def generate(constraints: Constraints, advice: str, earlier: int) -> Drawing:
    """Draw one picture. What the endpoint charges is in no budget."""
    import openai

    if not (url := os.environ.get("IMAGE_URL")):
        raise ToolError("set IMAGE_URL for the worker, and IMAGE_KEY if the endpoint needs one")
    prompt = (
        f"{constraints.subject}, in the style of {constraints.style}. Show: {', '.join(constraints.must_show)}. "
        f"Leave out: {', '.join(constraints.must_not_show)}. {advice}"
    )
    model = os.environ.get("IMAGE_MODEL", "gpt-image-2.6-flare")
    # OpenAI's newer models always send the picture itself, and refuse to be asked for that.
    inline = {} if model.startswith("gpt-image") else {"response_format": "b64_json"}
    with openai.OpenAI(base_url=url, api_key=os.environ.get("IMAGE_KEY", "none"), max_retries=0) as client:
        try:
            [drawn] = client.images.generate(model=model, prompt=prompt.strip(), **inline).data
        except openai.BadRequestError as error:
            raise ToolError(error.message) from None
    if not drawn.b64_json:
        raise ToolError("the endpoint gave a link, and not the picture")
    return Drawing(picture=Image(base64.b64decode(drawn.b64_json)), number=earlier + 1)


@cache
def clip_models():
    from fastembed import ImageEmbedding, TextEmbedding

    return ImageEmbedding(CLIP[0]), TextEmbedding(CLIP[1])


@tool("image.clip", effect="read", timeout="10m")
def clip(constraints: Constraints, picture: Image) -> Score:
    """The share of the constraints that CLIP finds met. The first call downloads it."""
    import PIL.Image

    eye, reader = clip_models()
    [seen] = eye.embed([PIL.Image.open(io.BytesIO(picture.content)).convert("RGB")])
    wanted = dict.fromkeys([constraints.subject, *constraints.must_show], True) | dict.fromkeys(
        constraints.must_not_show, False
    )
    # A thing is there if naming it describes the picture better than saying nothing does.
    nothing, *things = (
        float(seen @ vector)
        for vector in reader.embed(["a picture", *(f"a picture of {thing}" for thing in wanted)])
    )
    unmet = [
        name
        for (name, is_wanted), fit in zip(wanted.items(), things, strict=True)
        if (fit > nothing) != is_wanted
    ]
    advice = " ".join(f"{'Show' if wanted[name] else 'Leave out'} {name}." for name in unmet)
    return Score(score=1 - len(unmet) / len(wanted), advice=advice)
