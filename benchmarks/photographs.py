"""graft on photographs of cats and dogs at 224 px, with an ImageNet model and no labels."""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

import cfimg
from benchmarks.common import describe_hardware
from cfimg.data.splits import create_permutation
from cfimg.metrics.image_metrics import compute_changed_pixel_fraction, compute_cout
from cfimg.report.parts import format_parts, summarize_parts

MODEL, CLASSES = "timm/resnet50.a1_in1k", ("cat", "dog")
ORACLES = (
    "timm/convnext_tiny.fb_in22k_ft_in1k",
    "timm/vit_small_patch16_224.augreg_in21k_ft_in1k",
)
_SKIPPED_COUNT = 16  # of each class's first test images, which informed the method's design
_DONORS, _REAL_IMAGES = slice(60, 340), slice(340, 440)  # of each class's training images
_C2ST_COUNT = 100


def list_photographs(directory: Path, selection: slice) -> tuple[list[Path], Tensor]:
    """Return the `selection` of each class's sorted files, and their labels."""
    paths = [path for name in CLASSES for path in sorted((directory / name).iterdir())[selection]]
    return paths, torch.tensor([CLASSES.index(path.parent.name) for path in paths])


def load_center_crops(paths: list[Path]) -> Tensor:
    crops = [ImageOps.fit(Image.open(path), (224, 224), Image.Resampling.LANCZOS) for path in paths]
    return torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2).contiguous()


def print_mean(title: str, values: Tensor) -> None:
    print(f"{title}: {values.float().mean():.3f} (n = {len(values)})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="contains {train,test}/{cat,dog}")
    parser.add_argument("--originals", type=Path, help="full-size photographs in {cat,dog}")
    parser.add_argument("--limit", type=int, help="test images; by default all")
    parser.add_argument("--cout", type=int, default=8, help="results for which to compute COUT")
    parser.add_argument("--out", type=Path, help="file for the references and counterfactuals")
    arguments = parser.parse_args()
    print(describe_hardware("auto"))
    donors = load_center_crops(list_photographs(arguments.directory / "train", _DONORS)[0])
    paths, labels = list_photographs(arguments.directory / "test", slice(_SKIPPED_COUNT, None))
    order = create_permutation(len(paths), 0)[: arguments.limit]
    paths, labels = [paths[index] for index in order], labels[order]
    explainer = cfimg.Explainer(MODEL, data=donors, class_groups=[*CLASSES])
    explainer.explain(paths[:1], 1 - labels[:1])  # builds the index
    start = time.process_time()
    result = explainer.explain(paths, 1 - labels)
    print(f"{(time.process_time() - start) / len(paths):.1f} CPU seconds each; {result.threshold}")
    if arguments.out:
        torch.save((result.stored_references, result.stored_images), arguments.out)
    print_mean("valid", result.valid)
    print_mean("gradient steps", result.steps)
    print_mean("pixels changed", compute_changed_pixel_fraction(result))
    columns = zip(format_parts(result), result.target.tolist(), result.valid.tolist(), strict=True)
    print(summarize_parts({"parts": p, "target": CLASSES[t], "valid": v} for p, t, v in columns))
    for name in ORACLES:
        scores = cfimg.score(
            name, result.references, result.images, result.target, class_groups=[*CLASSES]
        )
        print_mean(f"{name}, p(target) > 0.5", scores.probability > 0.5)
        is_recognized = (scores.source == labels) & (scores.source_probability > 0.5)
        print_mean("  the references, for their own class", is_recognized)
    real_paths, real_labels = list_photographs(arguments.directory / "train", _REAL_IMAGES)
    real = result.domain.load_inputs(real_paths, result.preprocessing).images_uint8
    print(cfimg.realism(result[:_C2ST_COUNT], real, real_labels), flush=True)
    if arguments.originals:
        paths, labels = list_photographs(arguments.originals, slice(None))
        resized = explainer.explain(paths, 1 - labels)
        print_mean("originals, valid", resized.valid)
        print_mean("at full size", torch.tensor([image.valid for image in resized.full_size()]))
    with result.get_adapter(result.model) as model:
        print_mean("COUT", compute_cout(model, result[: arguments.cout]))


if __name__ == "__main__":
    main()
