"""`export`, which renders saved results as a figure, a table or an animation."""

import glob
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cfimg.data.class_lookup import get_class_index
from cfimg.domains.images import ImageDomain
from cfimg.errors import require
from cfimg.models.black_box import Model
from cfimg.models.loading import load_model
from cfimg.objectives import compute_class_probability
from cfimg.options.export import ANIMATION_SUFFIXES, FIGURE_SUFFIXES, TABLE_SUFFIXES, ExportOptions
from cfimg.options.fields import require_known
from cfimg.options.models import ModelOptions
from cfimg.report.animation import render_animation
from cfimg.report.figures import serialize_figure
from cfimg.report.labels import format_method_key
from cfimg.report.paper_figure import draw_result_grid
from cfimg.report.paper_tables import build_interval_table, format_as_latex, format_as_markdown
from cfimg.report.rows import Row, group_rows, read_rows
from cfimg.runtime.files import hash_json
from cfimg.runtime.outputs import OutputDirectory
from cfimg.runtime.torch_state import use_default_tensor_type

_DEFAULT_FIGURE_REFERENCES, _MAX_FIGURE_IMAGES, _MAX_ANIMATION_IMAGES = 4, 400, 8
_PROBABILITY_TOLERANCE = 0.01  # a larger difference in p(target) means a different model


@use_default_tensor_type()
def export(folder: str | Path, out: str | Path, model: Model = None, **options: Any) -> Path:
    """Render saved results without repeating the search, and return the output path.

    Args:
        folder: Results directory that `save` or generate.py wrote.
        out: Output file. Its suffix selects a figure (.pdf, .svg, .png), a table (.tex, .md) or an
            animation (.gif, .webp).
        model: The model of the run, as for `explain`. Only for animations, which show p(target).
        options: The fields of `ModelOptions`, and:
            rows: References, by input name or index. Defaults to the first 4 for a figure, the
                first for an animation, and all for a table.
            method: Methods, by name or by subdirectory ("joint-0.99"). Defaults to all.
            width: Figure width in inches, default 5.5.
            maps: Whether a figure shows each change beside its counterfactual, default True.
            overwrite: Whether to replace an earlier export at `out`.
    """
    require_known(options, [*ExportOptions.get_fields(), *ModelOptions.get_fields()])
    list_options = {
        k: options[k] if isinstance(options[k], list | tuple | range) else [options[k]]
        for k in options.keys() & {"rows", "method"}
    }
    export_options = ExportOptions.from_dict(
        options | {name: [*map(str, values)] for name, values in list_options.items()}
    )
    folder, out = Path(folder).expanduser(), Path(out).expanduser()
    suffix, suffixes = out.suffix.lower(), (*FIGURE_SUFFIXES, *TABLE_SUFFIXES, *ANIMATION_SUFFIXES)
    require(suffix in suffixes, f"cannot write {out.name}: end its name in {', '.join(suffixes)}")
    unused = ({"width", "maps"} if suffix not in FIGURE_SUFFIXES else set()) & {
        *export_options.get_non_default_names()
    }
    unused |= {"model"} if model is not None and suffix not in ANIMATION_SUFFIXES else set()
    require(not unused, f"{' and '.join(sorted(unused))} has no effect on a {suffix} file: omit it")
    default_count = (
        None
        if suffix in TABLE_SUFFIXES
        else _DEFAULT_FIGURE_REFERENCES
        if suffix in FIGURE_SUFFIXES
        else 1
    )
    rows = _select_references(
        _select_methods(read_rows(folder), export_options.method),
        export_options.rows,
        default_count,
    )
    if suffix in TABLE_SUFFIXES:
        require(
            lines := build_interval_table(rows), "every reference is of its target class already"
        )
        content = (format_as_latex if suffix == ".tex" else format_as_markdown)(lines).encode()
    elif suffix in FIGURE_SUFFIXES:
        require(
            len(rows) <= _MAX_FIGURE_IMAGES,
            f"a figure is limited to {_MAX_FIGURE_IMAGES} images, got {len(rows)}: choose fewer",
        )
        content = serialize_figure(
            draw_result_grid(folder, rows, export_options.width, export_options.maps), suffix[1:]
        )
    else:
        require(
            len(rows) <= _MAX_ANIMATION_IMAGES,
            f"an animation is limited to {_MAX_ANIMATION_IMAGES} images, got {len(rows)}: "
            "choose fewer",
        )
        content = _render_animation(
            folder, rows, model, ModelOptions.from_dict(options), suffix[1:]
        )
    job_name, run_id = f"export-{hash_json(out.name)}", hashlib.sha256(content).hexdigest()[:12]
    output_directory = OutputDirectory(
        out.parent, job_name, run_id, [out.name], export_options.overwrite
    )
    with output_directory.acquire_lock():
        output_directory.reset_for_run()
        output_directory.write_files({out.name: content})
        output_directory.commit_run()
    return out


def _select_methods(rows: list[Row], requested: Sequence[str]) -> list[Row]:
    """Return the rows of the `requested` methods in that order, or of all if it is empty."""
    groups = group_rows(format_method_key, rows)
    selected: dict[str, list[Row]] = {}
    for name in requested:
        keys = (
            [name]
            if name in groups
            else [k for k in groups if name in (groups[k][0]["method"], groups[k][0]["search"])]
        )
        require(keys, f"the results have no method {name!r}: use {', '.join(groups)}")
        selected |= {key: groups[key] for key in keys}
    return [row for group in (selected or groups).values() for row in group]


def _select_references(
    rows: list[Row], requested: Sequence[str], default_count: int | None
) -> list[Row]:
    """Return the rows of the `requested` references, or of the first `default_count`."""
    groups = list(group_rows(lambda row: row["reference"], rows).values())
    selected: dict[int, list[Row]] = {}
    for name in requested:
        matches = [
            n
            for n, group in enumerate(groups)
            if Path(name).match(glob.escape(group[0]["input"]))
            or name == Path(group[0]["input"]).name
        ]
        if not matches and name.isdecimal() and int(name) < len(groups):
            matches = [int(name)]
        require(
            matches,
            f"the results have no reference {name!r}: "
            f"pass an input name, or 0 to {len(groups) - 1}",
        )
        selected |= {index: groups[index] for index in matches}
    return [
        row
        for group in (selected.values() if selected else groups[:default_count])
        for row in group
    ]


def _render_animation(
    directory: Path, rows: list[Row], model: Model, options: ModelOptions, file_format: str
) -> bytes:
    require(
        "prediction" not in rows[0], "an animation shows p(target), so it requires a classifier"
    )
    require(model is not None, "an animation shows the model's p(target): give the model")
    loaded = load_model(model, options, False)

    def compute_probabilities(images: Tensor, row: Row) -> Tensor:
        with loaded.get_adapter(ImageDomain(images.shape[1:]), torch.device("cpu")) as classifier:
            names = loaded.synonyms or loaded.get_class_names(classifier)
            target = torch.tensor([get_class_index(row["target"], names)]).expand(len(images))
            probabilities = compute_class_probability(classifier.compute_outputs(images), target)
        require(
            abs(probabilities[-1] - row["probability"]) < _PROBABILITY_TOLERANCE,
            f"p(target) of {row['input']} is {probabilities[-1]:.3f} with this model, but was "
            f"{row['probability']:.3f} in the run: pass the run's model, with its settings",
        )
        return probabilities

    return render_animation(directory, rows, compute_probabilities, file_format)
