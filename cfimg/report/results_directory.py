"""The results directory, written chunk by chunk so that an interrupted run can resume."""

import io
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from torch import Tensor

from cfimg.data.image_files import encode_png
from cfimg.data.pixels import to_float, to_uint8
from cfimg.metrics.verdict import Verdict
from cfimg.migrations import RESULT_FILES
from cfimg.report.labels import format_method_title
from cfimg.report.page import Overview, render_page
from cfimg.report.parts import summarize_parts
from cfimg.report.rows import Row, serialize_csv
from cfimg.report.tables import build_summary_table
from cfimg.report.verdicts import Evaluator
from cfimg.runtime.distributed import DistributedContext
from cfimg.runtime.files import hash_json, open_atomically, read_json_if_intact, write_atomically
from cfimg.runtime.outputs import RUN_HEADER_PREFIX, OutputDirectory


@dataclass
class Chunk:
    """The results of a batch of references.

    Attributes:
        skipped: The error message of each unreadable file.
        seconds: Wall time by method title.
        pixels: uint8 [C, H, W] by PNG path, for the metrics that are computed over the whole run.
    """

    rows: list[Row] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    pixels: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def concatenate(cls, chunks: Iterable["Chunk"]) -> "Chunk":
        merged = cls()
        for chunk in chunks:
            merged.rows += chunk.rows
            merged.skipped += chunk.skipped
            merged.seconds |= {k: merged.seconds.get(k, 0) + v for k, v in chunk.seconds.items()}
            merged.pixels |= chunk.pixels
        return merged

    @property
    def rows_with_pixels(self) -> list[Row]:
        return [row for row in self.rows if row["counterfactual"] in self.pixels]

    def get_images(self, rows: Sequence[Row]) -> tuple[Tensor, Tensor]:
        """Return the rows' references and counterfactuals, each [N, C, H, W] in [0, 1]."""
        references, images = (
            to_float(torch.stack([self.pixels[row[column]] for row in rows]))
            for column in ("reference", "counterfactual")
        )
        return references, images


class ResultsDirectory(OutputDirectory):
    """config.yaml, written first, identifies the run. results.csv, written last, completes it.

    `run_hash` is equal for two runs only if they have the same checkpoint, images and settings.
    """

    def __init__(
        self,
        path: Path,
        run_hash: str,
        config: dict[str, Any],
        overwrite: bool,
        distributed: DistributedContext,
        inputs: Collection[Path] = (),
    ) -> None:
        super().__init__(path, "generate", run_hash, RESULT_FILES, overwrite, inputs)
        self._config, self._distributed, self._has_started = config, distributed, False
        self._chunk_directory = self.get_resume_directory(hash_json(config))

    def load_chunk(self, indices: range) -> Chunk | None:
        if not (fields := read_json_if_intact(path := self._get_chunk_path(indices))):
            return None
        pixels = torch.from_numpy(np.load(path.with_suffix(".npy")))
        return Chunk(**fields | {"pixels": dict(zip(fields["pixels"], pixels, strict=True))})

    @contextmanager
    def open_run(self) -> Iterator[None]:
        """Lock the directory, and give every process the same `write_directory`."""
        with self._distributed.enter_on_rank_zero(self.acquire_lock()):
            self.write_directory = self._distributed.run_on_rank_zero(self.reset_for_run)
            yield

    def write_config_once(self, method_settings: Sequence[dict[str, Any]]) -> None:
        """Write config.yaml, with each method's resolved settings, once the run has results.

        Every rank must call this. A rank without results passes an empty list.
        """
        if not self._has_started:
            self._has_started = True
            gathered = self._distributed.all_gather_object(method_settings)
            if method_settings := next(filter(None, gathered), []):
                self._distributed.run_on_rank_zero(lambda: self._write_config(method_settings))

    def _write_config(self, method_settings: Sequence[dict[str, Any]]) -> None:
        text = f"{RUN_HEADER_PREFIX}{self._run}\n"
        if self._config:
            text += yaml.safe_dump(self._config, sort_keys=False, allow_unicode=True)
        text += "".join(f"# used: {json.dumps(settings)}\n" for settings in method_settings)
        self.write_files({"config.yaml": text.encode()})

    def write_images(self, subdirectory: str, names: Sequence[str], images: Tensor) -> list[str]:
        """Write PNGs, and return their paths relative to the results directory."""
        files = encode_png_files(subdirectory, names, images)
        self.write_files(files, sync=False)
        return list(files)

    def write_arrays(self, subdirectory: str, names: Sequence[str], arrays: Tensor) -> list[str]:
        files = {}
        for name, array in zip(names, arrays.cpu().numpy(), strict=True):
            np.save(buffer := io.BytesIO(), array)
            files[f"{subdirectory}/{name}.npy"] = buffer.getvalue()
        self.write_files(files, sync=False)
        return list(files)

    def save_chunk(self, indices: range, chunk: Chunk) -> None:
        with open_atomically(self._get_chunk_path(indices).with_suffix(".npy")) as file:
            np.save(file, [image.numpy() for image in chunk.pixels.values()])
        fields = vars(chunk) | {"pixels": list(chunk.pixels)}
        write_atomically(self._get_chunk_path(indices), json.dumps(fields).encode())

    def _get_chunk_path(self, indices: range) -> Path:
        return self._chunk_directory / f"{indices.start}-{indices.stop}.json"

    def write_report(
        self, title: str, chunk: Chunk, metadata: Mapping[str, str], evaluator: Evaluator
    ) -> dict[str, Verdict]:
        verdicts = evaluator.compute_verdicts(chunk.rows, chunk.get_images, chunk.rows_with_pixels)
        rows = evaluator.add_flags(chunk.rows)
        counts = {"References": f"{len({row['reference'] for row in rows}):,}"}
        counts |= {"Parts replaced": parts} if (parts := summarize_parts(rows)) else {}
        page = render_page(
            self.write_directory,
            Overview(title, build_summary_table(rows), {**metadata, **counts}, verdicts),
            rows,
        )
        # Storing the titles lets `export` read the table without the methods' plugins.
        table = serialize_csv([row | {"title": format_method_title(row)} for row in rows])
        self.write_files({"report.html": page, "results.csv": table})
        self.commit_run()
        return verdicts


def encode_png_files(subdirectory: str, names: Sequence[str], images: Tensor) -> dict[str, bytes]:
    named_images = zip(names, to_uint8(images).cpu(), strict=True)
    return {f"{subdirectory}/{name}.png": encode_png(image) for name, image in named_images}


def format_image_stem(number: int, name: str) -> str:
    """Return a safe file stem. `number` distinguishes equal names from different directories."""
    return f"{number:05d}-" + re.sub(r"[^\w.-]+", "_", Path(name).stem)[:48]
