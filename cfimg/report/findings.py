"""An audit's figures and output directory."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from cfimg.data.pixels import require_drawable, to_float
from cfimg.record import Record
from cfimg.report import tiles
from cfimg.report.figures import serialize_figure, use_figure_style
from cfimg.report.page import Overview, render_page
from cfimg.report.results_directory import encode_png_files, format_image_stem
from cfimg.report.rows import Row, build_result_rows, serialize_csv
from cfimg.report.tiles import CAPTION_LINE_HEIGHT, GAP, MARGIN, TILE_WIDTH, Canvas, Tile
from cfimg.runtime.files import hash_json
from cfimg.runtime.outputs import OutputDirectory

_AUDIT_FILES = ("findings.png", "report.html", "findings.csv")
_COLUMNS = "name source target flips low high control control_low control_high images sentence"
_MAX_PLOTTED_FINDINGS, _MAX_PROFILES = 6, 4
_HEADING_HEIGHT, _LABEL_WIDTH, _MIN_WIDTH = 80, 150, 1700  # pixels
_HEADING_CHARACTER_WIDTH = 2.1  # pixels per point of font size

# A heading, and rows of tiles by label.
Section = tuple[str, dict[str, list[Tile]]]


def draw_findings(findings: Sequence[Any]) -> Figure:
    """Draw each finding's sentence above its examples, before and after the edit."""
    sections: list[Section] = []
    for number, finding in enumerate(findings, 1):
        examples = finding.examples
        require_drawable(examples.domain.shape)
        before = tiles.create_reference_tiles(examples, len(examples))
        after = tiles.create_counterfactual_tiles(examples, len(examples))
        sections.append((f"{number}. {finding.sentence}", {"before": before, "after": after}))
    return _draw_sections(sections, tiles.get_tile_height(findings[0].examples))


def draw_cue_profiles(findings: Sequence[Any]) -> Figure:
    """Draw the real images that show each finding's cue least and most, with their labels."""
    sections: list[Section] = []
    for number, finding in enumerate(findings, 1):
        profile, classes = finding.profile, finding.context.classes
        row = [
            Tile(
                to_float(image).expand(3, -1, -1).permute(1, 2, 0).numpy(),
                tiles.truncate_name(classes[label]) + "\n✗ misclassified" * (prediction != label),
                failed=prediction != label,
            )
            for image, label, prediction in zip(
                profile.images, profile.labels.tolist(), profile.predictions.tolist(), strict=True
            )
        ]
        heading = f"{number}. Real images by the {finding.name} cue of {classes[finding.target]}"
        sections.append(
            (heading, {"most": row[len(row) // 2 :][::-1], "least": row[: len(row) // 2]})
        )
    return _draw_sections(sections, tiles.get_tile_height(findings[0].examples), min_width=0)


def _draw_sections(sections: list[Section], height: int, min_width: int = _MIN_WIDTH) -> Figure:
    column_count = max(len(row) for _, rows in sections for row in rows.values())
    row_height = height + 2 * CAPTION_LINE_HEIGHT + 16
    with use_figure_style():
        width = max(min_width, _LABEL_WIDTH + column_count * (TILE_WIDTH + GAP) + MARGIN)
        canvas = Canvas(width, len(sections) * (_HEADING_HEIGHT + 2 * row_height) + MARGIN, height)
        top, draw_text = 0, canvas.axes.text
        for heading, rows in sections:
            top += _HEADING_HEIGHT
            size = min(9, (width - _LABEL_WIDTH) / (_HEADING_CHARACTER_WIDTH * len(heading)))
            draw_text(_LABEL_WIDTH, top - 22, heading, size=size, weight="bold")
            for label, row in rows.items():
                draw_text(_LABEL_WIDTH - 20, top + height / 2, label, ha="right", va="center")
                for column, tile in enumerate(row):
                    canvas.draw_tile(tile, _LABEL_WIDTH + column * (TILE_WIDTH + GAP), top)
                top += row_height
    return canvas.figure


def write_findings(
    path: Path, audit: Any, shown: Sequence[Any], files: dict[str, bytes], overwrite: bool
) -> Path:
    """Write an `Audit`'s directory, with further `files`, and return the path of its report.

    findings.csv is written last, so it marks completion. It has a header even if it has no rows.

    Args:
        shown: The candidates that the report shows: the findings, or else the strongest others.
    """
    candidates = [
        candidate.to_csv_row() | {"number": number, "is_finding": number <= len(audit.findings)}
        for number, candidate in enumerate(audit.candidates, 1)
    ]
    files = files | {"candidates.csv": serialize_csv(candidates, ["number", *_COLUMNS.split()])}
    rows = [
        row
        for number, finding in enumerate(shown, 1)
        for row in _build_example_rows(f"{number}-{finding.name}", finding.examples, files)
    ]
    run_hash = hash_json(hashlib.sha256(b"".join(files.values())).hexdigest())
    output = OutputDirectory(path, "audit", run_hash, _AUDIT_FILES, overwrite, audit.input_paths)
    with output.acquire_lock():
        directory = output.reset_for_run()
        if plotted := audit.findings[:_MAX_PLOTTED_FINDINGS]:
            files["findings.png"] = serialize_figure(draw_findings(plotted))
            files["cues.png"] = serialize_figure(draw_cue_profiles(plotted[:_MAX_PROFILES]))
        output.write_files(files, sync=False)
        overview = Overview(
            "What the model relies on"
            if audit.findings
            else "No finding: the strongest candidates",
            [_format_finding(number, finding) for number, finding in enumerate(shown, 1)],
            audit.metadata,
            notes=audit.notes,
            plot=files.get("cues.png"),
        )
        table = serialize_csv(audit.table(), _COLUMNS.split())
        output.write_files(
            {"report.html": render_page(directory, overview, rows), "findings.csv": table}
        )
        output.commit_run()
    return path / "report.html"


def _build_example_rows(title: str, result: Record, files: dict[str, bytes]) -> list[Row]:
    """Return the report rows of one finding's examples, and add their PNGs to `files`."""
    require_drawable(result.domain.shape)
    stems = [format_image_stem(number, name) for number, name in enumerate(result.names)]
    subdirectory = "examples/" + re.sub(r"[^\w-]+", "_", title)
    reference_files = encode_png_files(f"{subdirectory}/before", stems, result.references)
    edited_files = encode_png_files(f"{subdirectory}/after", stems, result.images)
    files |= reference_files | edited_files
    change = result.change.flatten(1)
    rows = build_result_rows(result, {"l2": change.norm(dim=1), "linf": change.abs().amax(1)})
    return [
        row | {"method": title, "reference": reference, "counterfactual": edited}
        for row, reference, edited in zip(rows, reference_files, edited_files, strict=True)
    ]


def _format_finding(number: int, finding: Any) -> dict[str, str]:
    cells = {
        "number": str(number),
        "finding" if finding.profile else "candidate": finding.sentence,
        "flip rate": f"{finding.flip_proportion}",
        "control flip rate": f"{finding.control_proportion}",
        "held-out images": str(finding.flip_proportion.total),
    }
    if profile := finding.profile:
        cells["accuracy, cue agrees with label"] = f"{profile.aligned_accuracy}"
        cells["accuracy, cue disagrees"] = f"{profile.conflicting_accuracy}"
    return cells
