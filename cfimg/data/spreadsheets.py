"""Reading cells from workbooks and delimited text files."""

import csv
import io
import re
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path

from cfimg.data.sources import clean_name
from cfimg.errors import CfimgError, require
from cfimg.runtime.text import read_text

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *_WORKBOOK_SUFFIXES)
_SEPARATORS = ",;\t|"

Grid = dict[int, list[str]]  # the rows that are not empty, by line number


def read_sheets(path: Path) -> dict[str, list[Grid]]:
    """Return the candidate grids of each sheet by name. A text file has one per separator."""
    if path.suffix.lower() not in _WORKBOOK_SUFFIXES:
        return {path.name: _read_text_grids(path)}
    # Imported lazily, because `make gpu` runs on hosts without it.
    from python_calamine import CalamineError, CalamineWorkbook

    grids = {}
    try:
        with path.open("rb") as file:
            workbook = CalamineWorkbook.from_filelike(file)
        for name in workbook.sheet_names:
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
            rows = enumerate(sheet.to_python(skip_empty_area=False), start=1)
            grids[f"{path.name} [{name}]"] = [_create_grid(rows)]
    except CalamineError as error:
        raise CfimgError(f"cannot read {path} ({error}): save it again, or as CSV") from error
    return grids


def normalize_number(cell: str) -> str:
    """Normalize integers as spreadsheets and pandas write them: 10.0, 10,00, 1.00E+01 become 10."""
    if re.fullmatch(r"-?\d\.\d+E\+\d\d", cell):
        return f"{Decimal(cell).normalize():f}"
    match = re.fullmatch(r"(-?\d+)[.,]0{1,2}", cell)
    return match[1] if match else cell


def _read_text_grids(path: Path) -> list[Grid]:
    text, grids = read_text(path), []
    separators = _SEPARATORS + " " * (path.suffix.lower() == ".txt")
    for separator in filter(text.__contains__, separators):
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        try:
            grids.append(_create_grid((reader.line_num, row) for row in reader))
        except csv.Error as error:  # a wrong separator can leave a quote open
            require(grids, f"{path} line {reader.line_num}: {error}: check its quotes")
    return grids


def _format_cell(value: object) -> str:
    is_integer = isinstance(value, float) and value.is_integer()
    return f"{value:.0f}" if is_integer else clean_name(str(value))


def _create_grid(rows: Iterable[tuple[int, Iterable[object]]]) -> Grid:
    return {line: cells for line, row in rows if any(cells := list(map(_format_cell, row)))}
