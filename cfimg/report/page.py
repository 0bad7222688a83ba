"""report.html: a self-contained page, with its images, style and script embedded."""

import base64
import hashlib
import io
import json
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
from matplotlib import colormaps
from PIL import Image

from cfimg.metrics.verdict import Verdict
from cfimg.report.change_maps import ATTRIBUTION_COLORMAP, CHANGE_COLORMAP
from cfimg.report.glossary import GLOSSARY, INTERVAL_NOTE, METRICS, PROBABILITY, REGRESSION_GLOSSARY
from cfimg.report.labels import describe_method, format_method_title
from cfimg.report.outcomes import format_output
from cfimg.report.rows import Row, group_rows
from cfimg.report.verdicts import build_verdict_table
from cfimg.runtime.limits import MAX_REPORT_BYTES
from cfimg.runtime.path_names import strip_directories

_ASSETS = Path(__file__).with_name("assets")
# In dependency order, because they are concatenated into one inline module.
_MODULES = ("dom", "data", "state", "selection", "tiles", "gallery", "detail", "overview", "main")
_SORTABLE_METRICS = {"probability": PROBABILITY} | METRICS


@dataclass(frozen=True)
class Overview:
    """The content above the gallery.

    Attributes:
        summary: The rows of the summary table, each by heading.
        metadata: What was run, by heading.
        row_classes: The CSS class of each summary row: "best", "failed" or "".
        plot: A PNG.
    """

    title: str
    summary: Sequence[Mapping[str, str]]
    metadata: Mapping[str, str] = field(default_factory=dict)
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    notes: Sequence[str] = ()
    row_classes: Sequence[str] = ()
    plot: bytes | None = None


def render_page(directory: Path, overview: Overview, rows: Sequence[Row]) -> bytes:
    """Return report.html for `rows`, whose paths are relative to `directory`.

    A row's optional `variant` distinguishes it from others with the same method and α.
    """
    gallery = _Gallery(directory, rows)
    series = group_rows(_format_series_title, rows)
    data = {
        "title": overview.title,
        "metadata": overview.metadata,
        "methods": _describe_methods(rows, overview.verdicts),
        "verdicts": _to_cell_lists(build_verdict_table(overview.verdicts)),
        "summary": _to_cell_lists(overview.summary),
        "rowClasses": overview.row_classes,
        "notes": [*overview.notes, *gallery.format_notes()],
        "intervalNote": INTERVAL_NOTE,
        "plot": overview.plot and _encode_base64(overview.plot),
        "glossary": GLOSSARY
        | (REGRESSION_GLOSSARY if any("prediction" in row for row in rows) else {})
        | {title: describe_method(series[title][0]) for title in series},
        "metrics": {
            name: {"heading": heading, "digits": int(format_spec[1]), "percent": "%" in format_spec}
            for name, (heading, format_spec, _) in _SORTABLE_METRICS.items()
            if any(name in row for row in rows)
        },
        "references": gallery.references,
        "images": [_encode_base64(png) for png in gallery.image_indices],
        "limits": gallery.limits,
        "colormaps": {
            kind: _encode_base64(colormaps[name](np.arange(256), bytes=True).tobytes())
            for kind, name in (("change", CHANGE_COLORMAP), ("attribution", ATTRIBUTION_COLORMAP))
        },
    }
    page, style = ((_ASSETS / f"page.{suffix}").read_text("utf-8") for suffix in ("html", "css"))
    modules = "".join((_ASSETS / f"script/{name}.js").read_text("utf-8") for name in _MODULES)
    script = re.sub(r"^(import .*\n|export )", "", modules, flags=re.MULTILINE)
    page = Template(page).substitute(
        # With "<" escaped, no user-supplied name can close the script element.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        style=style,
        script=script,
        script_hash=_encode_base64(hashlib.sha256(script.encode()).digest()),
    )
    return page.encode()


def _describe_methods(
    rows: Sequence[Row], verdicts: dict[str, Verdict]
) -> list[tuple[str, str, str]]:
    """Return (title, description, verdict) for each method. A sweep has no verdicts."""
    key = (
        format_method_title
        if verdicts
        else lambda row: _format_series_title(row | {"variant": None})
    )
    methods = ((title, describe_method(group[0])) for title, group in group_rows(key, rows).items())
    summaries = {title: strip_directories(v.format_summary()) for title, v in verdicts.items()}
    return [
        (title, description, summaries.get(title, ""))
        for title, description in methods
        if description or verdicts
    ]


def _format_series_title(row: Row) -> str:
    return format_method_title(row | {"alpha": None})


class _Gallery:
    """Rows grouped by reference, until their images exceed `MAX_REPORT_BYTES`."""

    def __init__(self, directory: Path, rows: Sequence[Row]) -> None:
        self.directory = directory
        self.image_indices: dict[bytes, int] = {}
        self.limits = {"change": 1 / 255, "attribution": 0.0}
        self.references: list[dict[str, Any]] = []
        self._byte_count = 0
        self._read_file = cache(lambda path: (directory / path).read_bytes())
        groups = group_rows(lambda row: (row["input"], Path(row["reference"]).name), rows)
        self._reference_count = len(groups)
        for (name, _), group in groups.items():
            # Each trial of a sweep has a copy of the reference, and their sizes may differ.
            rows_by_png = group_rows(lambda row: self._read_file(row["reference"]), group)
            for png, reference_rows in rows_by_png.items():
                self._add_reference(name, png, reference_rows)
            if self._byte_count > MAX_REPORT_BYTES:
                break

    def _add_reference(self, name: str, png: bytes, rows: Sequence[Row]) -> None:
        width, height = Image.open(io.BytesIO(png)).size
        entries = [self._build_entry(row) for row in rows]
        title_counts, sample_counts = Counter(entry["title"] for entry in entries), Counter[str]()
        for entry in (entry for entry in entries if title_counts[entry["title"]] > 1):
            sample_counts[entry["title"]] += 1
            entry["sample"] = sample_counts[entry["title"]]
        size = {"width": width, "height": height}
        self.references.append(
            {"input": name, "image": self._add_image(png), "size": size, "rows": entries}
        )

    def _add_image(self, png: bytes) -> int:
        """Store the PNG unless it is a duplicate, and return its index."""
        self._byte_count += len(png) * (png not in self.image_indices)
        return self.image_indices.setdefault(png, len(self.image_indices))

    def _build_entry(self, row: Row) -> dict[str, Any]:
        copied_keys = ("source", "target", "label", "alpha", "valid", "reason", "other_labels")
        entry = {key: row.get(key) for key in copied_keys} | {
            "series": _format_series_title(row),
            "title": format_method_title(row),
            "output": format_output(row.get("probability", math.nan), row.get("prediction")),
            "flags": [flag for flag in row.get("flags", "").split("; ") if flag],
            "values": {k: row[k] for k in _SORTABLE_METRICS if math.isfinite(row.get(k, math.nan))},
            "image": self._add_image(self._read_file(row["counterfactual"])),
        }
        self.limits["change"] = max(self.limits["change"], row["linf"])
        if row.get("donor"):
            entry["donor"] = self._add_image(self._read_file(row["donor_image"]))
        if row.get("mask"):
            entry["mask"] = self._add_image(self._read_file(row["mask"]))
        if row.get("parts") and row.get("part_map"):
            entry["parts"] = self._add_image(self._read_file(row["part_map"]))
        if row.get("evidence"):
            values = np.nan_to_num(np.load(self.directory / row["evidence"])).astype("<f4")
            limit = max(self.limits["attribution"], float(abs(values).max()), 1e-9)
            self.limits["attribution"] = limit
            self._byte_count += values.nbytes
            entry["attribution"] = _encode_base64(values.tobytes())
        return entry

    def format_notes(self) -> list[str]:
        notes, count = [], len(self.references)
        if count < self._reference_count:
            notes.append(
                f"The gallery is limited to the first {count:,} of {self._reference_count:,} "
                "references. results.csv lists them all."
            )
        map_count = sum(any("attribution" in row for row in r["rows"]) for r in self.references)
        if 0 < map_count < count:
            notes.append(f"{map_count} references have attribution maps; --evidence computes all.")
        return notes


def _to_cell_lists(table: Sequence[Mapping[str, str]]) -> list[list[str]]:
    return [[*table[0]], *([*row.values()] for row in table)] if table else []


def _encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
