"""Locating the header row and the columns of a label table in a sheet."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path

from cfimg.data.file_index import FileIndex
from cfimg.data.spreadsheets import Grid, read_sheets
from cfimg.errors import require
from cfimg.options import ColumnOptions
from cfimg.runtime.text import normalize_keyword

# In `normalize_header` form. File headers are in order of preference.
KNOWN_HEADERS = {
    role: headers.split()
    for role, headers in {
        "file": "file filename filepath path imagepath imagefile imagename image imageid "
        "imageindex img idcode fname imgpath imgfile imgname imgid photo picture id name",
        "label": "label labels class classname category diagnosis dx findinglabels findings "
        "finding target",
        "split": "split set subset partition",
        "group": "group groupid patient patientid subject subjectid lesionid caseid",
    }.items()
}
_MAX_TITLE_ROWS = 50


def normalize_header(header: str) -> str:
    """Return `header` without case, spaces or punctuation, for comparison."""
    return re.sub(r"[\W_]+", "", normalize_keyword(header))


@dataclass(frozen=True, eq=False)
class Column:
    """A column's header, its cells, and the images that match each cell."""

    header: str
    cells: list[str]
    images: list[list[Path]]

    @property
    def key(self) -> str:
        return normalize_header(self.header)


@dataclass(frozen=True)
class LabelTable:
    """A parsed label table.

    Attributes:
        line_numbers: The line number of each row.
        overlong_lines: The line numbers of rows with more cells than the header.
        has_header: If False, the columns are named `column 1`, `column 2` and so on.
    """

    name: str
    columns: list[Column]
    line_numbers: list[int]
    overlong_lines: list[int]
    has_header: bool

    def count_images(self) -> int:
        """Return the maximum number of distinct images that one column matches."""
        return max(len({paths[0] for paths in column.images if paths}) for column in self.columns)


def read_tables(path: Path, file_index: FileIndex, options: ColumnOptions) -> list[LabelTable]:
    """Return the table of each sheet that has one."""
    known_headers = {key for keys in KNOWN_HEADERS.values() for key in keys}
    known_headers |= {normalize_header(header) for header in vars(options).values() if header}

    def score_table(table: LabelTable) -> tuple[int, int]:
        return sum(column.key in known_headers for column in table.columns), table.count_images()

    tables = []
    for name, grids in read_sheets(path).items():
        candidates = [_parse_table(name, grid, file_index, known_headers) for grid in grids if grid]
        if candidates := [
            table for table in candidates if table.line_numbers and len(table.columns) > 1
        ]:
            tables.append(
                max(candidates, key=lambda table: (table.count_images() > 0, score_table(table)))
            )
    require(tables, f"{path} has no rows of an image and its label: list one image per row")
    return tables


def _parse_table(
    name: str, grid: Grid, file_index: FileIndex, known_headers: set[str]
) -> LabelTable:
    header_line = _find_header_line(grid, file_index, known_headers)
    headers = grid.get(header_line) or [
        f"column {n + 1}" for n in range(max(map(len, grid.values())))
    ]
    rows = {line: row for line, row in grid.items() if line > header_line and row != headers}
    cells = [list(column) for column in zip_longest(*rows.values(), fillvalue="")]
    cells += [[""] * len(rows)] * (len(headers) - len(cells))
    columns = [
        Column(header, column, file_index.find_column_matches(column))
        for header, column in zip(headers, cells, strict=False)
        if header
    ]
    overlong_lines = [line for line, row in rows.items() if any(row[len(headers) :])]
    return LabelTable(name, columns, list(rows), overlong_lines, header_line in grid)


def _find_header_line(grid: Grid, file_index: FileIndex, known_headers: set[str]) -> int:
    """Return the most header-like line above the first image row, or 0 if there is none.

    Titles, units and rows whose images are missing may also precede that row.
    """
    first_rows = dict(islice(grid.items(), 2 * _MAX_TITLE_ROWS))
    columns = list(zip_longest(*first_rows.values(), fillvalue=""))
    matches = [file_index.find_column_matches(column) for column in columns]
    best_index = max(range(len(columns)), key=lambda n: len({tuple(paths) for paths in matches[n]}))
    counts = [Counter(column) for column in columns]
    scores = {}
    for line, cell, paths in zip(first_rows, columns[best_index], matches[best_index], strict=True):
        known_count = sum(normalize_header(text) in known_headers for text in first_rows[line])
        if paths and normalize_header(cell) not in known_headers:
            break
        text_count = sum(
            count[text] == 1
            and any(map(str.isalpha, text))
            and not file_index.has_image_suffix(text)
            for text, count in zip(first_rows[line], counts, strict=False)
        )
        if sum(map(bool, first_rows[line])) > 1 and known_count + text_count:
            scores[line] = known_count + max(known_count, text_count)
    return max(scores, key=lambda line: (scores[line], line), default=0)
