"""Detecting the file, label, split and group columns of a label table."""

from dataclasses import dataclass

from cfimg.data.file_column import find_file_columns
from cfimg.data.file_index import FileIndex
from cfimg.data.label_tables import KNOWN_HEADERS, Column, LabelTable, normalize_header
from cfimg.data.split_names import parse_split_name
from cfimg.data.spreadsheets import normalize_number
from cfimg.errors import CfimgError, require
from cfimg.options import ColumnOptions

# A column with one of these generic headers is the split if any cell is a split name.
_POSSIBLE_SPLIT_HEADERS = ("usage", "phase", "fold", "dataset", "stage")


class AmbiguousTableError(CfimgError):
    """A label table has several interpretations that give different labels."""


@dataclass(frozen=True)
class ColumnRoles:
    """The columns of a label table, by role.

    Attributes:
        alternative_files: Equally plausible file columns that name other images than `file`.
        indicators: If there is no `label`, the 0/1 columns: one-hot classes or findings.
    """

    file: Column
    alternative_files: list[Column]
    label: Column | None
    indicators: list[Column]
    split: Column | None
    group: Column | None


def assign_roles(
    table: LabelTable, file_index: FileIndex, options: ColumnOptions, finding: str | None
) -> ColumnRoles:
    """Detect the file and split columns by their cells, and the other roles by their headers."""
    headers = ", ".join(column.header for column in table.columns)
    specified = {
        role: _find_columns(table, role, name) for role, name in vars(options).items() if name
    }
    remaining = [
        c for c in table.columns if not any(c in columns for columns in specified.values())
    ]
    known = {role: [c for c in remaining if c.key in keys] for role, keys in KNOWN_HEADERS.items()}

    # Numeric labels and patient IDs can match numbered files, so try those columns last.
    file_candidates = [c for c in remaining if c not in known["label"] + known["group"]]
    file_matches = (
        specified.get("file")
        or find_file_columns(file_candidates, file_index)
        or find_file_columns(remaining, file_index)
    )
    require(
        file_matches,
        f"no column of {table.name} ({headers}) names the images in {file_index.directory}: "
        "list them by file name, or pass --labels none",
    )
    if "file" in specified:
        _select_column(table, "file", file_matches)
    file, alternatives = file_matches[0], [] if "file" in specified else file_matches[1:]
    remaining = [column for column in remaining if column not in file_matches]
    row_indices = [row for row, matches in enumerate(file.images) if matches]

    def assign_column(role: str, candidates: list[Column]) -> Column | None:
        selected = _select_column(
            table, role, specified.get(role, [c for c in candidates if c in remaining])
        )
        remaining[:] = [c for c in remaining if not selected or c.cells != selected.cells]
        return selected

    splits = [column for column in remaining if _is_split_column(column, row_indices)]
    label_candidates = [column for column in remaining if column not in splits] or remaining
    label = assign_column("label", known["label"] if table.has_header else label_candidates)
    splits = [column for column in splits if column in remaining]
    split = assign_column(
        "split", [c for c in splits if c in known["split"]] or splits or known["split"]
    )
    group = assign_column("group", known["group"])
    indicators = [
        c
        for c in ([] if label else remaining)
        if _get_unique_values(c, row_indices) <= {"0", "1"} or c.header == finding
    ]
    for indicator in indicators:
        _select_column(table, "label", [c for c in indicators if c.header == indicator.header])
    indicators = list({indicator.header: indicator for indicator in indicators}.values())
    return ColumnRoles(file, alternatives, label, indicators, split, group)


def _find_columns(table: LabelTable, role: str, header: str) -> list[Column]:
    columns = [column for column in table.columns if column.key == normalize_header(header)]
    require(
        columns or (header == "none" and role != "file"),
        f"{table.name} has no column {header!r}: give --columns.{role} one of "
        f"{', '.join(column.header for column in table.columns)}",
    )
    return [column for column in columns if column.header == header] or columns


def _select_column(table: LabelTable, role: str, columns: list[Column]) -> Column | None:
    """Return the column for `role`, or None. Raise if `columns` differ in their cells."""
    headers = [column.header for column in columns]
    fix = f"choose with --columns.{role}" if len(set(headers)) > 1 else "rename or delete one"
    if any(column.cells != columns[0].cells for column in columns):
        raise AmbiguousTableError(
            f"{table.name} has several columns that could be the {role} "
            f"({', '.join(headers)}): {fix}"
        )
    return columns[0] if columns else None


def _get_unique_values(column: Column, row_indices: list[int]) -> set[str]:
    return {normalize_number(cell) for cell in {column.cells[row] for row in row_indices}}


def _is_split_column(column: Column, row_indices: list[int]) -> bool:
    """Return whether the cells are split names.

    `train` among vehicles, `valid` beside `invalid` and words in free text do not count.
    """
    cells = _get_unique_values(column, row_indices) - {""}
    splits = [split for cell in cells if (split := parse_split_name(cell))]
    if column.key in (*KNOWN_HEADERS["split"], *_POSSIBLE_SPLIT_HEADERS):
        return bool(splits)
    if len(splits) == len(cells) and "test" in splits:
        return "train" in splits or all(cell.isalpha() for cell in cells)
    return "train" in splits and len(set(splits)) > 1 and 2 * len(splits) >= len(cells)
