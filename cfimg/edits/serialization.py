"""Fitted edits and their results as JSON and tensors. Reading them imports and runs no code."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from cfimg.errors import CfimgError, require
from cfimg.runtime.hashing import hash_tensors


def encode_value(value: Any, tensors: dict[str, Tensor], classes: tuple[type, ...]) -> Any:
    """Return `value` as JSON. Tensors are added to `tensors`, once for each distinct content.

    An instance of `classes` is stored as its class name and its attributes. Any other object is
    only named, so that the rest of an audit can still be saved.
    """

    def encode(item: Any) -> Any:
        return encode_value(item, tensors, classes)

    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        tensors[key := f"{value.dtype}-{hash_tensors([value])}"] = value.detach()
        return {"tensor": key}
    if isinstance(value, classes):
        fields = value._asdict() if hasattr(value, "_asdict") else vars(value)
        return {"class": type(value).__name__, "fields": {k: encode(v) for k, v in fields.items()}}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [*map(encode, value)]}
    if isinstance(value, dict):
        return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
    return {"unsupported": type(value).__name__}


def decode_value(value: Any, tensors: Mapping[str, Tensor], classes: Iterable[type]) -> Any:
    """Invert `encode_value`. Only `classes` are instantiated, and the last of a name is used."""

    def decode(item: Any) -> Any:
        return decode_value(item, tensors, classes)

    match value:
        case {"tensor": key}:
            return tensors[key]
        case {"list": items}:
            return [*map(decode, items)]
        case {"tuple": items}:
            return tuple(map(decode, items))
        case {"dict": items}:
            return {decode(key): decode(item) for key, item in items}
        case {"unsupported": name}:
            raise CfimgError(
                f"an edit in the audit has an attribute of type {name}, which was not saved: "
                "keep its state in tensors, numbers, text and lists, and run the audit again"
            )
        case {"class": name, "fields": encoded_fields}:
            matches = [cls for cls in classes if cls.__name__ == name]
            require(matches, f"the audit uses the edit {name}: give load_audit edits=[{name}]")
            cls, fields = matches[-1], {k: decode(v) for k, v in encoded_fields.items()}
            if issubclass(cls, tuple):
                return cls(**fields)
            instance = object.__new__(cls)
            vars(instance).update(fields)
            return instance
    return value
