"""Text decoding and normalization."""

import io
import unicodedata
from pathlib import Path

from cfimg.errors import require

_ENCODINGS = ["utf-8", "windows-1252"]  # tried in this order, unless there is a byte-order mark


def decode_text(content: bytes, name: object) -> str:
    """Decode `content`, detecting its encoding. `name` identifies the source in errors."""
    from bs4 import UnicodeDammit  # its import would slow every command's start

    if not content:  # UnicodeDammit reports it as undecodable
        return ""
    decoded = UnicodeDammit(content, user_encodings=_ENCODINGS)
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
    require(
        encoding.startswith(("utf-16", *_ENCODINGS))
        and "\0" not in text
        and not decoded.contains_replacement_characters,
        f"{name} is not in UTF-8, UTF-16 or Windows-1252: save it as UTF-8",
    )
    return text


def read_text(path: Path) -> str:
    """Return a file's text, with universal newlines."""
    return io.StringIO(decode_text(path.read_bytes(), path), newline=None).read()


def normalize_keyword(text: str) -> str:
    """Return `text` in NFKC, case-folded, without extra whitespace or a final period."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).removesuffix(".")
