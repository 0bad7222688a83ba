"""`save` and `plot`: results as a directory like that of generate.py, and as one figure."""

import io
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from cfimg.api.full_size import iterate_full_size_images, was_resized
from cfimg.data.pixels import require_drawable
from cfimg.errors import require
from cfimg.metrics.attribution import ZeroGradientError, evidence
from cfimg.metrics.per_sample import measure
from cfimg.models.adapter import ModelAdapter
from cfimg.models.black_box import Model
from cfimg.models.networks import Network
from cfimg.options.fields import require_known
from cfimg.record import Record
from cfimg.report.figures import serialize_figure
from cfimg.report.grid import draw_grid
from cfimg.report.labels import (
    format_method_key,
    format_method_title,
    get_model_metadata,
    serialize_settings,
)
from cfimg.report.outcomes import format_targets, format_thresholds
from cfimg.report.parts import draw_part_maps
from cfimg.report.results_directory import Chunk, ResultsDirectory, format_image_stem
from cfimg.report.rows import build_result_rows
from cfimg.report.verdicts import Evaluator
from cfimg.runtime.distributed import SINGLE_PROCESS
from cfimg.runtime.files import hash_json
from cfimg.runtime.hashing import hash_tensors
from cfimg.runtime.torch_state import use_default_tensor_type

_MAX_DEFAULT_MAP_PIXELS = 128 * 128  # above this, attribution takes longer than the search


@dataclass(frozen=True)
class SaveOptions:
    """The keyword options of `save`, which documents them."""

    oracle: Model = None
    data: Any = None
    labels: Any = None
    probes: int = 16
    cout: bool = False
    seed: int = 0
    rows: int = 8
    evidence: bool | None = None
    decompose: bool = False
    full_size: bool = True
    whole_donors: bool = False


@use_default_tensor_type()
def plot(
    results: Record | Sequence[Record],
    rows: int = 8,
    *,
    decompose: bool = False,
    evidence: bool = False,
) -> Figure:
    """Return a matplotlib figure of references, with each result's counterfactuals and changes.

    Args:
        results: One result, or several with the same references.
        rows: Maximum number of grid rows.
        decompose: Whether to split each change into the prior shift and classifier-driven shift.
        evidence: Whether to add attribution maps (integrated gradients).
    """
    aligned = _align_results(_prepare_results(results), rows)
    maps = [_compute_attribution(result) for result in aligned] if evidence else []
    return draw_grid(aligned, rows, decompose=decompose, attribution_maps=maps)


@use_default_tensor_type()
def save(
    results: Record | Sequence[Record],
    output_directory: str | Path,
    *,
    overwrite: bool = False,
    **options: Any,
) -> Path:
    """Write images, results.csv, grid.png and report.html, and return the path of report.html.

    Args:
        results: One result, or several with the same references.
        output_directory: Created if it does not exist.
        overwrite: Whether to replace the results of another run in it.
        options: Any of:
            oracle: An independent classifier, for the oracle agreement.
            data, labels: M training images and their classes [M], for yNN and implausibility.
            probes: Changed pixels per image that the redundancy metric tests, default 16.
            cout: Whether to compute COUT, which takes 51 forward passes per image.
            seed: Random seed of the metrics.
            rows: Number of references in grid.png, default 8.
            evidence: Whether to compute attribution maps for every row. By default they are
                computed for the rows of the grid, if the images have at most 128 × 128 pixels.
            decompose: As for `plot`.
            full_size: Whether to also save at the original resolution, default True.
            whole_donors: Whether to save entire donor images, not only their pasted pixels.
    """
    require_known(options, SaveOptions.__dataclass_fields__)
    records, save_options = _prepare_results(results), SaveOptions(**options)
    _require_equal_thresholds(records)
    if save_options.oracle is not None:
        save_options = replace(save_options, oracle=records[0].get_adapter(save_options.oracle))
    input_paths = [path for path in records[0].originals or () if isinstance(path, Path)]
    run_id = _hash_results(records, save_options)
    directory = ResultsDirectory(
        Path(output_directory).expanduser(), run_id, {}, overwrite, SINGLE_PROCESS, input_paths
    )
    with directory.open_run():
        chunk, evaluator = (
            write_chunk(directory, records, save_options),
            create_evaluator(records[0], save_options.oracle),
        )
        metadata = get_model_metadata(records[0].model)
        metadata["Valid"] = format_thresholds(chunk.rows, records[0].threshold_origin)
        directory.write_report("Counterfactuals", chunk, metadata, evaluator)
    return directory.path / "report.html"


def _hash_results(results: Sequence[Record], options: SaveOptions) -> str:
    """Return a hash of everything that determines the saved images and metrics."""
    first = results[0]
    tensors = [
        t for r in results for t in (r.stored_images, r.stored_references, r.target, r.probability)
    ]
    tensors += [result.prediction for result in results if result.prediction is not None]
    if options.oracle is not None:
        with first.get_adapter(options.oracle) as oracle:
            tensors += [oracle.compute_outputs(result.images).argmax(1) for result in results]
    data = None if options.data is None else first.domain.load_data(options.data, options.labels)
    tensors += [] if data is None else [data.labels]
    settings = [serialize_settings(result.settings) for result in results]
    option_values = (options.probes, options.cout, options.seed, options.whole_donors)
    return hash_json(
        hash_tensors(tensors), settings, first.classes, data and data.digest, option_values
    )


def create_evaluator(result: Record, oracle: Model) -> Evaluator:
    """Return the evaluator of verdicts, with the oracle's accuracy if a checkpoint stores it."""
    oracle = oracle.model if isinstance(oracle, ModelAdapter) else oracle
    return Evaluator(len(result.classes), oracle.accuracy if isinstance(oracle, Network) else None)


def write_chunk(
    directory: ResultsDirectory,
    results: Sequence[Record],
    options: SaveOptions,
    reference_indices: Sequence[int] | None = None,
    is_first: bool = True,
) -> Chunk:
    """Write the files of one chunk of a run, and return its CSV rows and pixels.

    Args:
        reference_indices: Index of each reference in the whole run.
        is_first: Whether this is the first chunk, which also writes grid.png.
    """
    metric_options = {
        k: getattr(options, k) for k in ("oracle", "data", "labels", "probes", "cout", "seed")
    }
    metrics = [measure(result, result.model, **metric_options) for result in results]
    maps = [_compute_requested_maps(result, options, is_first) for result in results]
    directory.write_config_once([serialize_settings(result.settings) for result in results])

    first_samples = results[0].select(results[0].sample_indices == 0)
    stems = {
        i: format_image_stem(
            reference_indices[i] if reference_indices else i, first_samples.names[i]
        )
        for i in first_samples.index.tolist()
    }
    reference_paths = directory.write_images(
        "references", [*stems.values()], first_samples.stored_references
    )
    references, rows = dict(zip(stems, reference_paths, strict=True)), []
    pixels = dict(zip(reference_paths, first_samples.stored_references.cpu(), strict=True))
    for result, result_metrics, result_maps in zip(results, metrics, maps, strict=True):
        key, sample_indices = format_method_key(result.settings), result.sample_indices.tolist()
        names = [
            stems[i] + f"-{sample}" * any(sample_indices)
            for i, sample in zip(result.index.tolist(), sample_indices, strict=True)
        ]
        columns: dict[str, Sequence[Any]] = {
            "reference": [references[index] for index in result.index.tolist()],
            "counterfactual": directory.write_images(
                f"counterfactuals/{key}", names, result.stored_images
            ),
            "evidence": directory.write_arrays(
                f"counterfactuals/{key}", names[: len(result_maps)], result_maps
            ),
        }
        pixels |= zip(columns["counterfactual"], result.stored_images.cpu(), strict=True)
        donor_images = result.donor_images
        if donor_images is not None and result.mask is not None and not options.whole_donors:
            donor_images = result.images * result.mask
        extras = {"donor_image": donor_images, "mask": result.mask}
        for column, images in (extras | {"part_map": draw_part_maps(result)}).items():
            if images is not None:
                columns[column] = directory.write_images(f"{column}s/{key}", names, images)
        if options.full_size and was_resized(result):
            columns |= _write_full_size(
                directory, [f"full-size/{key}/{n}.png" for n in names], result
            )
        rows += [
            row | {column: cells[n] for column, cells in columns.items() if n < len(cells)}
            for n, row in enumerate(build_result_rows(result, result_metrics))
        ]
    if is_first:
        aligned = _align_results(results, options.rows)
        grid_maps = [_compute_attribution(result) for result in aligned] if options.evidence else []
        grid = draw_grid(
            aligned,
            options.rows,
            decompose=options.decompose,
            attribution_maps=grid_maps,
        )
        directory.write_files({"grid.png": serialize_figure(grid)})
    return Chunk(rows, pixels=pixels)


def _write_full_size(
    directory: ResultsDirectory, paths: list[str], result: Record
) -> dict[str, Any]:
    validities = []
    for path, upsampled in zip(paths, iterate_full_size_images(result), strict=True):
        upsampled.image.save(buffer := io.BytesIO(), "PNG", compress_level=1)
        directory.write_files({path: buffer.getvalue()}, sync=False)
        validities.append(upsampled.valid)
    return {"full_size": paths, "full_size_valid": validities}


def _compute_attribution(result: Record) -> Tensor:
    return evidence(result, result.model)


def _compute_requested_maps(result: Record, options: SaveOptions, is_first: bool) -> Tensor:
    """Return attribution maps for all rows, the rows of the grid, or none: see `save`."""
    if options.evidence:
        return _compute_attribution(result)
    is_small = math.prod(result.domain.shape[1:]) <= _MAX_DEFAULT_MAP_PIXELS
    if (
        is_first
        and options.evidence is None
        and is_small
        and result.get_adapter(result.model).is_differentiable
    ):
        with suppress(ZeroGradientError):
            return _compute_attribution(
                result.select((result.sample_indices == 0).cumsum(0) <= options.rows)
            )
    return torch.empty(0)


def _prepare_results(results: Record | Sequence[Record]) -> list[Record]:
    """Check that the results share their references, and return them with unique titles."""
    records = [results] if isinstance(results, Record) else list(results)
    require(records and all(map(len, records)), "there are no counterfactuals to show")
    records[0].domain.require_images("drawing or saving")
    require_drawable(records[0].domain.shape)
    first, *others = (record.select(record.sample_indices == 0) for record in records)
    require(
        all(
            torch.equal(o.index, first.index)
            and torch.equal(o.stored_references, first.stored_references)
            for o in others
        ),
        "the results are of different references: use the same images and row selection for each",
    )
    return number_duplicates(records)


def _require_equal_thresholds(results: Sequence[Record]) -> None:
    """Raise if two results have one target at different thresholds, which no table may compare."""
    thresholds: dict[str, str] = {}
    for result in results:
        for target, threshold in zip(
            format_targets(result), result.objective.describe_thresholds(), strict=True
        ):
            require(
                thresholds.setdefault(target, threshold) == threshold,
                f"the results have different thresholds for {target!r} ({thresholds[target]} and "
                f"{threshold}): give each call the same prior=, confidence= or margins=",
            )


def number_duplicates(results: Sequence[Record]) -> list[Record]:
    """Give a `variant` number to each result whose directory name or title an earlier one has."""
    numbered: list[Record] = []
    for result in results:
        settings, number = result.settings, 1
        while any(
            format_method_key(settings).casefold() == format_method_key(earlier.settings).casefold()
            or format_method_title(settings) == format_method_title(earlier.settings)
            for earlier in numbered
        ):
            settings = result.settings | {"variant": str(number := number + 1)}
        numbered.append(replace(result, settings=settings))
    return numbered


def _align_results(results: Sequence[Record], row_count: int) -> list[Record]:
    """Return the first `row_count` rows, with one per reference if the sample counts differ."""
    if not all(torch.equal(result.index, results[0].index) for result in results):
        results = [result.select(result.sample_indices == 0) for result in results]
    return [result.select(slice(row_count)) for result in results]
