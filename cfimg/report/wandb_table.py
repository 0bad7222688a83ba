"""The table of images that is logged to W&B."""

from collections.abc import Iterator
from typing import Any

from PIL import Image
from torch import Tensor

from cfimg.data.pixels import to_uint8
from cfimg.report.change_maps import compute_signed_map, create_color_scale
from cfimg.report.labels import format_method_title
from cfimg.report.results_directory import Chunk

_MAX_ROWS = 256
_COLUMNS = ("source", "target", "valid", "probability", "prediction", "l2")


def build_image_rows(chunk: Chunk) -> Iterator[dict[str, Any]]:
    """Yield reference, counterfactual and change map for each method of the first references."""
    rows = chunk.rows_with_pixels
    order = {path: n for n, path in enumerate(dict.fromkeys(row["reference"] for row in rows))}
    rows = sorted(rows, key=lambda row: order[row["reference"]])[:_MAX_ROWS]
    references, images = chunk.get_images(rows)
    change = images - references
    maps = create_color_scale([change]).to_rgba(
        compute_signed_map(change).flatten(1).numpy(), bytes=True
    )
    for row, reference, image, rgba in zip(rows, references, images, maps, strict=True):
        yield {
            "input": row["input"],
            "method": format_method_title(row),
            "reference": _to_pil_image(reference),
            "counterfactual": _to_pil_image(image),
            "change": Image.fromarray(rgba[:, :3].reshape(*reference.shape[1:], 3)),
            **{key: row[key] for key in _COLUMNS if key in row},
        }


def _to_pil_image(image: Tensor) -> Image.Image:
    return Image.fromarray(to_uint8(image).expand(3, -1, -1).permute(1, 2, 0).numpy())
