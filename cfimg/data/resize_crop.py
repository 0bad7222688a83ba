"""Resize and center crop that reproduce the model libraries' transforms pixel for pixel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from PIL import Image

from cfimg.data.image_files import ImageDecodeError
from cfimg.runtime.limits import MAX_FILE_PIXELS

Size = tuple[int, int]  # (width, height), as in Pillow
Box = tuple[float, float, float, float]  # (left, top, right, bottom)


@dataclass(frozen=True)
class ResizeCropSpec:
    """The evaluation transform of timm, torchvision and Hugging Face: resize, then crop or pad.

    Attributes:
        scaled: (H, W) of the resize step. torchvision's `Resize(256)` is [256, 256].
        mode: `center` scales the image to cover `scaled`, `border` to fit inside it, and
            `squash` stretches it to `scaled`.
        fill: Padding color, as one or three uint8 values. Black by default.
        round_down: Whether half an odd margin is rounded down (Hugging Face) or to even.
    """

    scaled: list[int]
    mode: str = "center"
    fill: list[int] = field(default_factory=list)
    round_down: bool = False

    @classmethod
    def from_crop_fraction(
        cls, size: Sequence[int], crop_fraction: float, mode: str, fill: Sequence[int] = ()
    ) -> "ResizeCropSpec":
        """Create a spec from timm's input `size` (H, W), `crop_pct` and `crop_mode`."""
        return cls([math.floor(side / crop_fraction) for side in size], mode, list(fill))

    def apply(
        self, image: Image.Image, size: Size, resampling: Image.Resampling, name: str
    ) -> Image.Image:
        scaled_size, (left, top) = self._compute_layout(image.size, size)
        if math.prod(scaled_size) > MAX_FILE_PIXELS:
            raise ImageDecodeError(
                f"{name} has too extreme an aspect ratio ({image.width} × {image.height}) to "
                "resize: crop it first"
            )
        fill_color = tuple((self.fill or [0]) * 3)[:3]
        output = Image.new("RGB", size, fill_color).convert(image.mode)
        output.paste(image.resize(scaled_size, resampling), (-left, -top))
        return output

    def compute_crop_box(self, image_size: Size, size: Size) -> Box:
        """Return the region that `apply` keeps. With padding, it extends beyond the image."""
        scaled_size, (left, top) = self._compute_layout(image_size, size)
        scale_x, scale_y = image_size[0] / scaled_size[0], image_size[1] / scaled_size[1]
        return left * scale_x, top * scale_y, (left + size[0]) * scale_x, (top + size[1]) * scale_y

    def _compute_layout(self, image_size: Size, size: Size) -> tuple[Size, tuple[int, int]]:
        """Return the size after resizing and the (left, top) offset of the crop."""
        height, width = self.scaled
        if self.mode == "center" and height == width:  # torchvision truncates, where timm rounds
            width, height = (int(height * side / min(image_size)) for side in image_size)
        elif self.mode != "squash":
            ratios = image_size[0] / width, image_size[1] / height
            ratio = max(ratios) if self.mode == "border" else min(ratios)
            width, height = (max(1, round(side / ratio)) for side in image_size)
        offset = self._halve_margin(width - size[0]), self._halve_margin(height - size[1])
        return (width, height), offset

    def _halve_margin(self, margin: int) -> int:
        if self.round_down:
            return margin // 2
        return round(margin / 2) if margin > 0 else math.ceil(margin / 2)
