"""Image datasets whose labels are in a table."""

import re
from dataclasses import replace
from functools import cache
from pathlib import Path

from cfimg.data.directories import read_directory
from cfimg.data.file_index import FileIndex
from cfimg.data.findings import parse_finding
from cfimg.data.image_files import is_hidden_or_metadata
from cfimg.data.label_columns import ColumnRoles, assign_roles
from cfimg.data.label_tables import KNOWN_HEADERS, LabelTable, read_tables
from cfimg.data.sources import SampleRecord, Source, create_file_source
from cfimg.data.split_names import find_split_directories, parse_split_name
from cfimg.data.spreadsheets import TABLE_SUFFIXES, normalize_number
from cfimg.errors import CfimgError, require
from cfimg.options import DataOptions
from cfimg.runtime.files import hash_json
from cfimg.runtime.outputs import list_output_files
from cfimg.runtime.text import normalize_keyword

_MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "null"}


def find_candidate_tables(directory: Path) -> list[Path]:
    """Return the files in `directory` that may be label tables, except cfimg's outputs."""
    return [
        path
        for path in sorted(set(directory.iterdir()) - list_output_files(directory))
        if path.suffix.lower() in TABLE_SUFFIXES
        and path.is_file()
        and not is_hidden_or_metadata(path.name)
    ]


def read_labels(directory: Path, path: Path, options: DataOptions) -> Source:
    """Read the images under `directory` that the table at `path` lists. Skip missing images."""
    file_index = FileIndex(directory)
    return _merge_tables(_select_tables(path, file_index, options), file_index, options)


def read_labeled_directory(directory: Path, options: DataOptions) -> Source:
    """Read a directory, with labels from a table in it, or else from the image paths.

    A CSV is assumed to be a label table. Other files may be a README or a class list, so they
    must pass `_is_label_table`.
    """
    paths = find_candidate_tables(directory)
    if not paths:
        return read_directory(directory)
    file_index = FileIndex(directory)
    csv_files = [path for path in paths if path.suffix.lower() == ".csv"]
    by_path = {path: _find_label_tables(path, file_index, options) for path in paths}
    other_tables = [table for path in paths if path not in csv_files for table in by_path[path]]
    if csv_files and (not other_tables or any(by_path[path] for path in csv_files)):
        csv_files = [path for path in csv_files if by_path[path]] or csv_files
        tables = [
            t
            for path in csv_files
            for t in by_path[path] or _select_tables(path, file_index, options)
        ]
        return _merge_tables(tables + other_tables, file_index, options)
    if other_tables:
        source = _merge_tables(other_tables, file_index, options)
        return _use_directory_labels(source, directory) if _has_numeric_labels(source) else source
    source = read_directory(directory)
    if any(record.labels for record in source.records):  # labels.txt is then a class list
        paths = [path for path in paths if _has_label_name(path) and path.suffix.lower() != ".txt"]
    messages = [f"{path.name} is not a table of the images' labels: see --labels" for path in paths]
    return replace(source, skipped=messages)


def _select_tables(path: Path, file_index: FileIndex, options: DataOptions) -> list[LabelTable]:
    """Return the sheets that are label tables, or else the one that matches the most images."""
    tables = read_tables(path, file_index, options.columns)
    label_tables = [
        table for table in tables if len(tables) > 1 and _is_label_table(table, options)
    ]
    return label_tables or [max(tables, key=LabelTable.count_images)]


def _find_label_tables(path: Path, file_index: FileIndex, options: DataOptions) -> list[LabelTable]:
    try:
        tables = _select_tables(path, file_index, options)
    except CfimgError:
        return []
    return [table for table in tables if _is_label_table(table, options, _has_label_name(path))]


def _has_label_name(path: Path) -> bool:
    return "label" in path.stem.lower()


def _is_label_table(table: LabelTable, options: DataOptions, has_label_name: bool = False) -> bool:
    """Return whether `table` names images and has a class column.

    A class column has repeated values, unlike a list of class names.
    """
    categorical = [c for c in table.columns if any(c.cells) and len(set(c.cells)) < len(c.cells)]
    indicators = [c for c in categorical if set(map(normalize_number, set(c.cells))) == {"0", "1"}]
    label_columns = [
        c
        for c in (table.columns if options.is_regression else categorical)
        if c.key in KNOWN_HEADERS["label"] or options.columns.label
    ]
    label_columns += [c for c in categorical if c.header == options.finding]
    has_classes = (
        label_columns
        or (table.has_header and len(indicators) > 1)
        or (has_label_name and categorical)
    )
    return bool(has_classes) and table.count_images() > 1


def _merge_tables(tables: list[LabelTable], file_index: FileIndex, options: DataOptions) -> Source:
    """Read the first table, and record an ambiguity if another table gives other records."""
    source = _read_table(tables[0], file_index, options)
    for other in tables[1:]:
        try:
            is_equal = _read_table(other, file_index, options).records == source.records
        except CfimgError:
            is_equal = False
        if not is_equal:
            ambiguity = (
                f"{tables[0].name} and {other.name} label the images differently: "
                "keep one, choose a file with --labels, or pass --labels none"
            )
            return replace(source, ambiguities=[ambiguity, *source.ambiguities])
    return source


def _has_numeric_labels(source: Source) -> bool:
    return all(label.isdecimal() for record in source.records for label in record.labels)


def _use_directory_labels(source: Source, directory: Path) -> Source:
    """Use the directory names as labels if the labels of `source` only number them."""
    try:
        alternative = read_directory(directory)
    except CfimgError:
        return source
    unlabeled = [[replace(e, labels=()) for e in s.records] for s in (source, alternative)]
    pairs = {
        (a.labels, b.labels) for a, b in zip(source.records, alternative.records, strict=False)
    }
    is_one_to_one = all(
        len(set(labels)) == len(pairs) and all(labels) for labels in zip(*pairs, strict=True)
    )
    is_equivalent = is_one_to_one and unlabeled[0] == unlabeled[1]
    return alternative if is_equivalent and not source.ambiguities else source


def _read_table(table: LabelTable, file_index: FileIndex, options: DataOptions) -> Source:
    if table.overlong_lines:
        raise CfimgError(
            f"{table.name} line {table.overlong_lines[0]} has more cells than the header: "
            "put quotes around text that contains the separator"
        )
    roles = assign_roles(table, file_index, options.columns, options.finding)
    require(
        roles.label
        or len(roles.indicators) > 1
        or options.finding in [c.header for c in roles.indicators],
        f"{table.name} has no column called label: give --columns.label one of "
        f"{', '.join(column.header for column in table.columns)}, or pass --labels none",
    )
    records_by_path, skipped = _read_rows(table, roles, options)
    require(
        records_by_path,
        f"no row of {table.name} is usable ({''.join(skipped[:1])}): check its columns",
    )
    directory = file_index.directory
    if unlisted_count := len(file_index.paths) - len(records_by_path):
        skipped.append(
            f"{unlisted_count} of the images in {directory} have no usable row in {table.name}"
        )
    records = sorted(records_by_path.values(), key=lambda record: Path(record.name).parts)
    source = create_file_source(
        directory, records if roles.split else _assign_splits(records, directory)
    )
    return replace(
        source,
        version=hash_json(source.version, [(e.labels, e.split, e.group) for e in records]),
        classes=[indicator.header for indicator in roles.indicators] or None,
        multilabel=any(len(record.labels) != 1 for record in records),
        table=table.name,
        skipped=skipped,
        ambiguities=[
            f"the columns {roles.file.header} and {alternative.header} of {table.name} name "
            "different images: choose with --columns.file"
            for alternative in roles.alternative_files
        ],
    )


def _read_rows(
    table: LabelTable, roles: ColumnRoles, options: DataOptions
) -> tuple[dict[Path, SampleRecord], list[str]]:
    """Return the record of each image, and a message for each skipped row."""
    records: dict[Path, SampleRecord] = {}
    skipped = []
    parse_split = cache(parse_split_name)
    for row, line in enumerate(table.line_numbers):
        location = f"{table.name} line {line}"
        name, matches = roles.file.cells[row], roles.file.images[row]
        labels = _parse_row_labels(roles, row, options, location) if matches or roles.label else ()
        if len(matches) > 1:
            raise CfimgError(
                f"{location}: {name!r} could be {matches[0]} or {matches[1]}: include its directory"
            )
        if not matches or labels is None:
            if matches:
                skipped.append(f"{location}: {name!r} has no label")
            elif labels is not None:  # otherwise it is a row of units or totals
                skipped.append(f"{location}: there is no image {name!r}")
            continue
        split_name = roles.split.cells[row] if roles.split else "train"
        if not (split := parse_split(split_name)):
            raise CfimgError(
                f"{location}: the split is {split_name!r}: use train, val or test, or "
                "--columns.split none"
            )
        group = normalize_keyword(normalize_number(roles.group.cells[row])) if roles.group else None
        require(group != "", f"{location}: the group is empty: give every image one")
        record = SampleRecord(str(matches[0]), labels, split, group)
        require(
            records.setdefault(matches[0], record) == record,
            f"{location}: {name!r} is listed again with other values: keep one row for it",
        )
    return records, skipped


def _parse_row_labels(
    roles: ColumnRoles, row: int, options: DataOptions, location: str
) -> tuple[str, ...] | None:
    """Return a row's labels, or None if it is to be skipped."""
    if roles.label is None:
        values = {
            indicator.header: parse_finding(
                indicator.cells[row], f"{location}: column {indicator.header}", options
            )
            for indicator in roles.indicators
        }
        return None if None in values.values() else tuple(filter(values.get, values))
    cell = roles.label.cells[row]
    if cell.casefold() in _MISSING_VALUES:
        return () if options.finding and not cell else None
    return tuple(
        normalize_number(label.strip()) for label in re.split(r"[|;]", cell) if label.strip()
    )


def _assign_splits(records: list[SampleRecord], directory: Path) -> list[SampleRecord]:
    """Return the records with splits from their directory names, ignoring class directories."""
    parents = [Path(record.name).relative_to(directory).parts[:-1] for record in records]
    innermost = {parts[-1:] for parts in parents}
    classes = {(parts[-1:], record.labels) for parts, record in zip(parents, records, strict=True)}
    names = {name for parts in innermost for name in parts}
    has_uniform_depth = len(set(map(len, parents))) == 1
    if (
        has_uniform_depth
        and len(classes) == len(innermost)
        and names - find_split_directories(names).keys()
    ):
        parents = [parts[:-1] for parts in parents]
    splits = find_split_directories({name for parts in parents for name in parts})
    return [
        replace(record, split=next((splits[name] for name in parts if name in splits), "train"))
        for record, parts in zip(records, parents, strict=True)
    ]
