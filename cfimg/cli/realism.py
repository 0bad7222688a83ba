"""The --realism option: set-level metrics of each method's counterfactuals."""

import torch

from cfimg.data.splits import Split
from cfimg.metrics.realism import compute_set_metrics
from cfimg.report.labels import format_method_key
from cfimg.report.results_directory import Chunk
from cfimg.report.rows import Row

MAX_REALISM_IMAGES = 5000  # per method; bounds memory and the C2ST training time


def add_realism_metrics(
    chunk: Chunk, data: Split, classes: list[str], seed: int, device: str
) -> list[Row]:
    """Return the chunk's rows, each extended with the realism metrics of its method."""
    metrics, rows = {}, chunk.rows_with_pixels
    for key in dict.fromkeys(map(format_method_key, rows)):
        method_rows = [row for row in rows if format_method_key(row) == key and not row["already"]]
        method_rows = method_rows[:MAX_REALISM_IMAGES]
        if len(method_rows) >= 5:
            references, images = chunk.get_images(method_rows)
            targets = torch.tensor([classes.index(row["target"]) for row in method_rows])
            metrics[key] = compute_set_metrics(
                images, targets, references, data, seed, torch.device(device)
            )
    return [row | metrics.get(format_method_key(row), {}) for row in chunk.rows]
