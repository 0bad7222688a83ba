"""Size limits, checked before memory is allocated."""

from cfimg.errors import require

MAX_PIXELS = 512 * 512  # per channel, at the classifier's size
MAX_FILE_PIXELS = 80_000_000
MAX_IMAGES = 2_000_000
MAX_FACTOR_ELEMENTS = 2**27  # d × rank; fitting holds a few float64 arrays of this size
MAX_ARRAY_BYTES = 8 * 2**30  # an .npz is read into memory
MAX_REPORT_BYTES = 64 * 2**20  # images in report.html are truncated to this total
MAX_FEATURES = 512  # of a table, with categories one-hot
MIN_CLASS_IMAGES = 10  # no per-class statistic is stored for a smaller class
MAX_TRIALS = 10_000
MAX_TENSOR_ELEMENTS = 2**30  # elements of a tensor whose size scales with an option


def check_image_size(height: int, width: int) -> None:
    require(
        height * width <= MAX_PIXELS,
        f"{height} × {width} is past the limit of {MAX_PIXELS:,} pixels (512 × 512): "
        "use a smaller size",
    )


def check_element_count(element_count: int, option_names: str) -> None:
    require(
        element_count <= MAX_TENSOR_ELEMENTS,
        f"a tensor would have {element_count:,} elements, "
        f"past the limit of {MAX_TENSOR_ELEMENTS:,}: lower {option_names}",
    )


def check_image_count(count: int) -> None:
    require(count <= MAX_IMAGES, f"there are more than {MAX_IMAGES:,} images: use a subset")


def check_factor_size(dimension: int, rank: int) -> None:
    require(
        dimension * rank <= MAX_FACTOR_ELEMENTS,
        f"rank {rank} is past the limit for {dimension:,} values per image: "
        f"use at most {MAX_FACTOR_ELEMENTS // dimension}",
    )
