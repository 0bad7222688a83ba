"""Finding, opening and writing image files."""

import io
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import numpy as np
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from cfimg.errors import CfimgError, require
from cfimg.runtime.limits import MAX_FILE_PIXELS, check_image_count
from cfimg.runtime.outputs import OUTPUT_MARKERS, list_output_files

_COMMON_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")
_RARE_SUFFIXES = (".jfif", ".avif", ".pbm", ".pgm", ".ppm")
_DICOM_SUFFIXES = (".dcm", ".dicom")
_VOLUME_SUFFIXES = (".nii", ".nii.gz", ".nrrd", ".mha", ".mhd")
# Unsupported formats are listed too, so that they are reported and not silently ignored.
_SUFFIXES = (*_COMMON_SUFFIXES, *_RARE_SUFFIXES, ".heic", *_DICOM_SUFFIXES, *_VOLUME_SUFFIXES)
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_MAX_THUMBNAIL_AREA = 0.5  # as a fraction of the main page's area
_SOFTWARE_TAG = ("Software", "cfimg")


class ImageDecodeError(CfimgError):
    """A file is not a supported image. Such files are skipped when reading a directory."""


def is_hidden_or_metadata(name: str) -> bool:
    """Return whether a file or directory is hidden, or is archiver or file server metadata."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "lost+found")


def list_image_files(root: Path) -> list[Path]:
    """Return the sorted image files under `root`, recursively, except cfimg's outputs.

    Symbolic links to directories are followed unless they form a cycle.
    """
    paths: list[Path] = []
    output_paths: set[Path] = set()
    for parent, directories, files in os.walk(root, onerror=_raise_read_error, followlinks=True):
        current = Path(parent)
        if OUTPUT_MARKERS & {*directories, *files}:
            output_paths |= list_output_files(current)
        ancestors = {path.resolve() for path in (current, *current.parents)}
        children = (name for name in directories if not is_hidden_or_metadata(name))
        directories[:] = [name for name in children if (current / name).resolve() not in ancestors]
        for path in (current / n for n in files if "." not in n and not (current / n).exists()):
            raise CfimgError(f"{path} links to a directory that is missing: restore or remove it")
        names = (name for name in files if not is_hidden_or_metadata(name))
        paths += [current / name for name in names if name.lower().endswith(_SUFFIXES)]
        check_image_count(len(paths))
    return sorted(set(paths) - output_paths, key=lambda path: path.parts)


def _raise_read_error(error: OSError) -> NoReturn:
    raise CfimgError(
        f"cannot read {error.filename} ({error.strerror}): correct its permissions, or move it"
    ) from error


def find_images(names: Sequence[str]) -> dict[Path, bool]:
    """Expand files and directories to image paths, each mapped to whether it is in `names`."""
    is_explicit: dict[Path, bool] = {}
    for path in (Path(name).expanduser() for name in names):
        require(path.exists(), f"there is no file or folder {path}: check --images")
        if path.is_dir():
            image_paths = list_image_files(path)
            require(image_paths, f"{path} holds no images: give PNG, JPEG, BMP, TIFF or WebP files")
            is_explicit |= {file: is_explicit.get(file, False) for file in image_paths}
        else:
            is_explicit[path] = True
    return is_explicit


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Open an image and validate its header. Pixels are decoded lazily."""
    if path.name.lower().endswith(_VOLUME_SUFFIXES):
        raise ImageDecodeError(f"{path} is a volume: export the slices to explain as PNG or TIFF")
    try:
        with path.open("rb") as file:
            if file.read(132)[128:] == b"DICM" or path.name.lower().endswith(_DICOM_SUFFIXES):
                raise ImageDecodeError(f"{path} is DICOM: export it as a 16-bit PNG or TIFF")
            Image.init()
            formats = [name for name in _FORMATS if name in Image.OPEN]
            with Image.open(file, formats=formats) as image:
                _select_main_frame(image, path)
                _check_header(image, path)
                yield image
    except CfimgError:
        raise
    except PermissionError as error:  # skipping these could drop a whole class
        _raise_read_error(error)
    except UnidentifiedImageError as error:
        raise ImageDecodeError(
            f"{path} is not a PNG, JPEG, BMP, TIFF or WebP: save it again"
        ) from error
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
        raise ImageDecodeError(f"cannot read {path} ({error}): save it again") from error


def _select_main_frame(image: Image.Image, path: Path) -> None:
    """Seek to the only full-size frame. A TIFF's other pages may be thumbnails or a pyramid."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):  # MPO: a JPEG's preview
        return
    pages = ImageSequence.Iterator(image) if image.format == "TIFF" else ()
    areas = [page.width * page.height for page in pages]
    if not areas or sorted(areas)[-2] > _MAX_THUMBNAIL_AREA * max(areas):
        raise ImageDecodeError(f"{path} is a volume or an animation: save one frame per file")
    image.seek(areas.index(max(areas)))


def _check_header(image: Image.Image, path: Path) -> None:
    if image.width * image.height > MAX_FILE_PIXELS:
        raise ImageDecodeError(f"{path} has more than {MAX_FILE_PIXELS:,} pixels: scale it down")
    # Pillow keeps only the high byte of 16-bit RGB. A PPM's tile contains its maximum value.
    is_16_bit = re.search(r";16|, 65535\)", str([tile.args for tile in getattr(image, "tile", ())]))
    is_16_bit_rgb = image.mode in ("RGB", "RGBA") and is_16_bit
    max_12_bit_level = 16 if image.format == "PPM" else 15  # the PPM decoder rounds 4095 up
    if is_16_bit_rgb and np.asarray(image)[..., :3].max() <= max_12_bit_level:
        raise ImageDecodeError(
            f"{path} is 16-bit RGB that uses 12 bits or fewer: save it as grayscale or 8-bit"
        )


def apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Return a decoded copy with the EXIF orientation applied. Lab is converted to sRGB."""
    image = ImageOps.exif_transpose(image)
    return image.convert("RGB") if image.mode == "LAB" else image


def encode_png(pixels: Tensor) -> bytes:
    """Encode a uint8 image [C, H, W], with 1 or 3 channels, as PNG bytes."""
    buffer, info = io.BytesIO(), PngInfo()
    info.add_text(*_SOFTWARE_TAG)
    Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy()).save(buffer, "PNG", pnginfo=info)
    return buffer.getvalue()


def is_cfimg_png(image: Image.Image) -> bool:
    """Return whether `encode_png` wrote the image (a saved reference or counterfactual)."""
    key, value = _SOFTWARE_TAG
    return image.info.get(key) == value
