"""Converting PIL images to classifier inputs."""

from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from cfimg.data.image_files import apply_exif_orientation, is_cfimg_png
from cfimg.data.intensity import (
    HIGH_BIT_DEPTH_RGB_KEY,
    get_raw_values,
    has_inverted_intensity,
    infer_unambiguous_range,
    is_high_bit_depth,
    rescale_to_uint8,
)
from cfimg.data.pixels import Shape
from cfimg.data.resize_crop import Box, ResizeCropSpec, Size
from cfimg.errors import require


@dataclass(frozen=True)
class Preprocessing:
    """The transform applied to both training images and images to explain.

    Attributes:
        shape: Output (C, H, W).
        resize: Whether to resize images of another size, and convert color images if C is 1.
            If False, such images raise an error.
        crop: Fraction to keep of each side of the largest center crop with the aspect ratio of
            `shape`. None stretches the entire image.
        intensity: The [black, white] values of 16-bit and floating-point images.
        interpolation: Name of the Pillow resampling filter.
        framing: A model library's resize and crop transform. Overrides `crop`.
        legacy: Whether to reproduce cfimg 0.2.0, which did not crop images of the output size,
            and applied `intensity` only to grayscale images, ignoring WhiteIsZero.
    """

    shape: Shape
    resize: bool = False
    crop: float | None = None
    intensity: list[float] | None = None
    interpolation: str = "bicubic"
    framing: ResizeCropSpec | None = None
    legacy: bool = field(default=True, compare=False)

    def __post_init__(self) -> None:
        if isinstance(self.framing, dict):  # as a checkpoint stores it
            object.__setattr__(self, "framing", ResizeCropSpec(**self.framing))

    @property
    def size(self) -> Size:
        return self.shape[2], self.shape[1]

    @property
    def always_crops(self) -> bool:
        """Whether images that already have the output size are cropped too."""
        return self.framing is not None or (self.crop is not None and not self.legacy)

    def apply(self, original: Image.Image, name: str) -> np.ndarray:
        """Return uint8 [C, H, W]: the result of `to_8bit_image`, resized and cropped."""
        channels, height, width = self.shape
        image = self.to_8bit_image(original, name)
        require(
            self.resize or channels == 3 or not has_color(image),
            f"{name} is in colour but the classifier takes grey: pass --resize to convert it",
        )
        require(
            self.resize or image.size == self.size,
            f"{name} is {image.width} × {image.height} pixels but the classifier takes "
            f"{width} × {height}: pass --resize, or give images of that size",
        )
        image = image.convert("L" if channels == 1 else "RGB")
        if not self._is_preprocessed(image.size, is_cfimg_png(original)):
            resampling = Image.Resampling[self.interpolation.upper()]
            if self.framing:
                image = self.framing.apply(image, self.size, resampling, name)
            else:
                image = image.resize(self.size, resampling, self.compute_crop_box(image.size))
        return np.ascontiguousarray(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1))

    def compute_crop_box(self, image_size: Size, is_cfimg_output: bool = False) -> Box:
        """Return the region of an image that the classifier receives.

        It is (left, top, right, bottom) in image pixels, and extends beyond an image that is
        padded. `image_size` is (width, height) after EXIF orientation.
        """
        width, height = image_size
        is_preprocessed = self._is_preprocessed(image_size, is_cfimg_output)
        if self.framing and not is_preprocessed:
            return self.framing.compute_crop_box(image_size, self.size)
        if is_preprocessed or self.crop is None:
            return 0, 0, width, height
        scale = self.crop * min(width / self.size[0], height / self.size[1])
        left = max(0, width - scale * self.size[0]) / 2
        top = max(0, height - scale * self.size[1]) / 2
        return left, top, width - left, height - top

    def to_8bit_image(self, original: Image.Image, name: str) -> Image.Image:
        """Return the full-size image in 8 bits, EXIF-oriented and alpha-composited onto white."""
        image = apply_exif_orientation(original)
        # Pillow's conversion would clip high-bit-depth values to white or black.
        if is_high_bit_depth(image) and not (self.legacy and HIGH_BIT_DEPTH_RGB_KEY in image.info):
            values = get_raw_values(image)
            black, white = self.intensity or infer_unambiguous_range(values, name)
            image_uint8 = rescale_to_uint8(values, black, white)
            if has_inverted_intensity(original) and not (self.legacy and self.intensity):
                image_uint8 = 255 - image_uint8
            if image.mode == "RGBA":
                image_uint8 = np.dstack([image_uint8, np.asarray(image.getchannel("A"))])
            image = Image.fromarray(image_uint8)
        if image.has_transparency_data:
            background = Image.new("RGBA", image.size, "white")
            return Image.alpha_composite(background, image.convert("RGBA"))
        return image

    def _is_preprocessed(self, image_size: Size, is_cfimg_output: bool) -> bool:
        # A saved reference or counterfactual is already cropped.
        return image_size == self.size and (is_cfimg_output or not self.always_crops)


def has_color(image: Image.Image) -> bool:
    """Return whether the channels of an 8-bit image differ by more than JPEG rounding error."""
    if image.mode == "L":
        return False
    return bool(np.ptp(np.asarray(image.convert("RGB").resize((32, 32))), axis=2).max() > 3)
