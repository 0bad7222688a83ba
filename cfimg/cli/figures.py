"""The generate command with --figure."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from cfimg.errors import CfimgError, require
from cfimg.options import GenerateOptions
from cfimg.options.generate import FIGURES
from cfimg.paper.posteriors import draw_posteriors
from cfimg.registry import METHODS, SEARCHES, find_spec
from cfimg.report.figures import serialize_figure
from cfimg.runtime.files import get_bundled_path, hash_json
from cfimg.runtime.outputs import OutputDirectory
from cfimg.runtime.yaml_files import read_yaml

_COMMON_OPTIONS = {"figure", "figure_config", "out", "overwrite"}
_TABLE_OPTIONS = {*_COMMON_OPTIONS, "device", "confidence", "seed"}
_COMPARISON_OPTIONS = {*_TABLE_OPTIONS, "checkpoint", "factory", "search", "steps", "plugins"}


class _MissingCheckpointError(CfimgError):
    """The checkpoint that a figure requires does not exist."""


def make_figures(options: GenerateOptions) -> None:
    _raise_on_unsupported_options(options, _COMPARISON_OPTIONS)
    require(
        options.figure != "all" or not (options.figure_config or options.checkpoint),
        "--figure-config and --checkpoint require one figure number, got --figure all",
    )
    for number in FIGURES if options.figure == "all" else (str(options.figure),):
        name = number if number == "table1" else f"figure{number}"
        path = Path(options.figure_config or get_bundled_path("configs") / f"figures/{name}.yaml")
        write_output = _write_table if number == "table1" else _write_figure
        try:
            write_output(name, read_yaml(path), options)
        except _MissingCheckpointError as error:
            if options.figure != "all":
                raise
            print(error)
        except (KeyError, TypeError) as error:
            if options.figure_config is None:
                raise
            raise CfimgError(
                f"{path} does not match the structure of the bundled {name}.yaml: {error!r}"
            ) from error


def _raise_on_unsupported_options(options: GenerateOptions, supported_names: set[str]) -> None:
    names = (name for name in options.get_non_default_names() if name not in supported_names)
    reason = f"on figure {options.figure}, whose config can be copied and edited"
    options.raise_if_set(names, reason)


def _get_overrides(options: GenerateOptions, *names: str) -> dict[str, Any]:
    return {key: getattr(options, key) for key in options.get_non_default_names() if key in names}


def _write_figure(name: str, config: dict[str, Any], options: GenerateOptions) -> None:
    draw_figure: Callable[[], Figure] = partial(draw_posteriors, config)
    if "pairs" in config:
        config |= _get_overrides(options, "search", "confidence", "seed")
        search = find_spec("search", SEARCHES, config["search"])
        require(
            search.name in config["steps"],
            f"{name} has no steps for search={search.name!r}: add them to a copy of its config",
        )
        if (step_count := _get_overrides(options, "steps").get("steps")) is not None:
            config["steps"][search.name] = step_count
        if options.checkpoint:
            config["checkpoints"] = [options.checkpoint]
        draw_figure = partial(_draw_comparison, config, options)
        name += "" if search is next(iter(SEARCHES.values())) else f"-{search.name}"
    elif options.figure != "all":
        _raise_on_unsupported_options(options, _COMMON_OPTIONS)

    def render_files() -> list[bytes]:
        figure = draw_figure()
        return [serialize_figure(figure, "png"), serialize_figure(figure, "pdf")]

    _write_files(name, ("png", "pdf"), render_files, config, options)


def _write_table(name: str, config: dict[str, Any], options: GenerateOptions) -> None:
    _raise_on_unsupported_options(options, _TABLE_OPTIONS)
    config |= _get_overrides(options, "confidence", "seed")

    def render_files() -> list[bytes]:
        from cfimg.paper import table1  # it trains, and Lightning takes seconds to import
        from cfimg.report.rows import serialize_csv

        rows = table1.compute_records(config, options.device)
        print(table1.summarize_ynn_changes(rows))
        return [table1.format_markdown(rows).encode(), serialize_csv(rows)]

    _write_files(name, ("md", "csv"), render_files, config, options)


def _write_files(
    name: str,
    extensions: tuple[str, str],
    render_files: Callable[[], list[bytes]],
    config: dict[str, Any],
    options: GenerateOptions,
) -> None:
    """Write a figure in two formats. A rerun with the same config may replace the files."""
    out, run_hash = Path(options.out or "figures").expanduser(), hash_json(config)
    names = [f"{name}.{extension}" for extension in extensions]
    directory = OutputDirectory(out, name, run_hash, names, options.overwrite)
    contents = render_files()
    with directory.acquire_lock():
        directory.reset_for_run()
        directory.write_files(dict(zip(names, contents, strict=True)))
        directory.commit_run()
    print(f"Wrote {out / names[0]} and .{extensions[1]}", flush=True)


def _draw_comparison(config: dict[str, Any], options: GenerateOptions) -> Figure:
    from cfimg import checkpoints  # Figures 1 and 4 need no torch
    from cfimg.paper.comparison_figures import draw_comparison_figure

    commands, names = config.get("train", []), config["checkpoints"]
    if commands and not options.checkpoint:
        names = [name for name in names if (Path(name) / checkpoints.MANIFEST).exists()]
    if not names:
        raise _MissingCheckpointError(
            f"{config['title']} requires training. Run: {' && '.join(commands)}"
        )
    checkpoint = checkpoints.load(names[0], options.factory)
    specs = [(row, find_spec("method", METHODS, row["method"])) for row in config["rows"]]
    rows = [row for row, spec in specs if {*spec.parts} <= {*checkpoint.prior}]
    if omitted := [row["method"] for row in config["rows"] if row not in rows]:
        print(
            f"{names[0]} has no prior component for {', '.join(omitted)}: row omitted.",
            *(f"To include it, run: {command}" for command in commands[1:]),
        )
    return draw_comparison_figure(config | {"rows": rows}, checkpoint, options.device)
