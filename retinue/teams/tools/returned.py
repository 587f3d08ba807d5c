"""Writes what a tool has returned as JSON. A value that JSON has no form for is refused, and never guessed at."""

import json
import sys
from dataclasses import fields, is_dataclass
from typing import Any

from pydantic_core import to_jsonable_python

from retinue.documents.document import Document
from retinue.schemas.values.image import Image


def json_of(returned: Any) -> str:
    """Half an emoji, or a byte of a file's name that is not UTF-8, becomes U+FFFD."""
    plain = to_jsonable_python(
        _prepared(returned), inf_nan_mode="constants", fallback=lambda it: _prepared(_plain(it))
    )
    return _whole(json.dumps(plain, ensure_ascii=False, separators=(",", ":")))


def _whole(text: str) -> str:
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _prepared(data: Any) -> Any:
    """Without what pydantic fails on: half a character in a key, and pandas' missing time, which is a `datetime`."""
    if type(data) is list or type(data) is tuple:
        return list(map(_prepared, data))
    if is_dataclass(data) and any(
        type(it).__name__ == "NaTType" for it in getattr(data, "__dict__", {}).values()
    ):
        return _prepared({field.name: getattr(data, field.name) for field in fields(data)})
    if type(data) is not dict:
        return None if type(data).__name__ == "NaTType" else data
    prepared = {_whole(key) if isinstance(key, str) else key: _prepared(it) for key, it in data.items()}
    if len({str(key) if type(key) is int else key for key in prepared}) < len(data):
        raise ValueError("two of its keys would be the same in JSON")
    return prepared


def _plain(unknown: Any) -> Any:
    # A library that nobody has imported cannot have made the value.
    numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
    if isinstance(unknown, Image | Document):
        return unknown.inline()
    if numpy and type(unknown).__name__ == "MaskedConstant":
        return None
    if numpy and isinstance(unknown, numpy.ndarray):
        return list(unknown) if unknown.ndim else unknown[()]
    if numpy and isinstance(unknown, numpy.generic):
        return _of_numpy(unknown)
    if pandas and unknown is pandas.NA:
        return None
    if pandas and isinstance(unknown, pandas.DataFrame | pandas.Series | pandas.Index):
        return _of_pandas(unknown, pandas)
    raise ValueError(
        f"it holds an object of the class {type(unknown).__name__}; "
        "return text, numbers, lists, dicts, a dataclass or a pydantic model"
    )


def _of_numpy(scalar: Any) -> Any:
    match scalar.dtype.kind:
        case "f":
            # The shortest digits of a `float32`. As a Python float, 0.1 would be 0.10000000149.
            return float(str(scalar))
        case "M":
            return None if str(scalar) == "NaT" else str(scalar)
        case "m":
            return scalar.astype("timedelta64[us]").item()
        case "V" if scalar.dtype.names:
            return {name: scalar[name] for name in scalar.dtype.names}
    return scalar.item()


def _of_pandas(data: Any, pandas: Any) -> Any:
    """A table is its records. An index that is more than the rows' numbers is kept."""

    def cells(values: Any) -> list[Any]:
        return list(values.array)

    if isinstance(data, pandas.Index):
        return cells(data.to_flat_index())
    is_numbered = data.index.name is None and data.index.dtype.kind in "iu"
    if isinstance(data, pandas.Series):
        if is_numbered:
            return cells(data)
        if data.index.is_unique and data.index.nlevels == 1:
            return dict(zip(data.index, cells(data), strict=True))
    is_a_column = isinstance(data, pandas.DataFrame) and any(
        name == data.index.name and cells(column) == cells(data.index) for name, column in data.items()
    )
    table = data if is_numbered or is_a_column else data.reset_index()
    if not table.columns.is_unique:
        raise ValueError("it holds a DataFrame with two columns of one name; rename one")
    columns = [cells(column) for _, column in table.items()]
    return [dict(zip(table.columns, row, strict=True)) for row in zip(*columns, strict=True)]
