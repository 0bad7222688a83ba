"""Detecting which column of a label table contains the image file names."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from cfimg.data.file_index import FileIndex, normalize_name
from cfimg.data.label_tables import KNOWN_HEADERS, Column

_GENERIC_HEADERS = ("id", "name")
# A candidate must match this fraction of the best column's image count. The numeric threshold is
# higher because ages and counts match numbered files by chance.
_MIN_TEXT_FRACTION, _MIN_NUMERIC_FRACTION = 0.5, 0.9
_UNKNOWN_HEADER, _GENERIC_HEADER, _FILE_HEADER = range(3)


@dataclass(frozen=True)
class _Candidate:
    """A column that may be the file column.

    Attributes:
        paths: Each row's image, matched by stem if its extension matches no file.
        is_numeric: Whether all matched cells are integers.
        has_suffixes: Whether most cells have an image extension.
        header_rank: How specifically the header denotes files; higher is more specific.
    """

    column: Column
    paths: list[Path | None]
    images: set[Path]
    is_numeric: bool
    has_suffixes: bool
    header_rank: int

    def is_plausible(self, max_image_count: int) -> bool:
        fraction = _MIN_NUMERIC_FRACTION if self.is_numeric else _MIN_TEXT_FRACTION
        return self.has_suffixes or len(self.images) >= max_image_count * fraction

    def is_outranked_by(self, other: "_Candidate") -> bool:
        overlaps = bool(self.images & other.images)
        if self.is_numeric and self.header_rank != _FILE_HEADER:  # IDs that match by chance
            return other.header_rank > self.header_rank or (overlaps and not other.is_numeric)
        has_better_header = other.header_rank > self.header_rank and (
            other.header_rank == _FILE_HEADER or not other.is_numeric
        )
        return has_better_header and not overlaps  # masks or thumbnails

    def conflicts_with(self, other: "_Candidate") -> bool:
        return any(a and b and a != b for a, b in zip(self.paths, other.paths, strict=True))


def find_file_columns(columns: list[Column], file_index: FileIndex) -> list[Column]:
    """Return the best file column, if any, followed by the candidates that conflict with it."""
    candidates = [c for column in columns if (c := _create_candidate(column, file_index)).images]
    max_image_count = max((len(candidate.images) for candidate in candidates), default=0)
    candidates = [c for c in candidates if c.is_plausible(max_image_count)]
    # Drop an outranked candidate only if it maps a row to a different image.
    candidates = [
        a
        for a in candidates
        if not any(a.conflicts_with(b) and a.is_outranked_by(b) for b in candidates)
    ] or candidates
    candidates.sort(key=_get_sort_key)
    return [c.column for c in candidates if c is candidates[0] or c.conflicts_with(candidates[0])]


def _create_candidate(column: Column, file_index: FileIndex) -> _Candidate:
    paths = []
    for cell, matches in zip(column.cells, column.images, strict=True):
        if not matches and file_index.has_image_suffix(cell):
            matches = file_index.find_matches(cell.rpartition(".")[0])
        paths.append(matches[0] if len(matches) == 1 else None)
    images = {path for path in paths if path} | {matches[0] for matches in column.images if matches}
    keys = [normalize_name(cell) for cell, path in zip(column.cells, paths, strict=True) if path]
    is_numeric = all(key.isdecimal() for key in keys)
    header_rank = _FILE_HEADER if column.key in KNOWN_HEADERS["file"] else _UNKNOWN_HEADER
    if column.key in _GENERIC_HEADERS:
        is_row_counter = is_numeric and all(int(b) > int(a) for a, b in pairwise(keys))
        header_rank = _UNKNOWN_HEADER if is_row_counter else _GENERIC_HEADER
    has_suffixes = 2 * sum(map(file_index.has_image_suffix, column.cells)) > len(column.cells)
    return _Candidate(column, paths, images, is_numeric, has_suffixes, header_rank)


def _get_sort_key(candidate: _Candidate) -> tuple[int, int]:
    """Sort by the number of unambiguous matches, then by the order of `KNOWN_HEADERS`."""
    known_headers, column = KNOWN_HEADERS["file"], candidate.column
    unambiguous_paths = {matches[0] for matches in column.images if len(matches) == 1}
    return -len(unambiguous_paths), [*known_headers, column.key].index(column.key)
