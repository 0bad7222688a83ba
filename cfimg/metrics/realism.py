"""Set-level metrics, which compare counterfactuals with real images of the same classes."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from cfimg.data.pixels import to_float
from cfimg.data.splits import Split, create_permutation
from cfimg.errors import CfimgError, require
from cfimg.models.adapter import ModelAdapter
from cfimg.models.networks import Network, NetworkSpec, create_timm_model
from cfimg.record import Record
from cfimg.runtime.torch_state import use_default_tensor_type

FEATURE_NETWORK = "timm/resnet18.a1_in1k"
_MIN_FID_IMAGES = 1000  # with fewer, the estimator's bias dominates
_MIN_SIDE, _MAX_SIDE = 64, 224  # below 64 the last feature map is 1 × 1; it was trained at 224
_FOLD_COUNT = 5
_MIN_MEAN_GRADIENT = 0.02  # keeps the texture distance finite on constant images


@use_default_tensor_type()
def realism(result: Record, data: Any, labels: Any = None, *, seed: int = 0) -> dict[str, float]:
    """Compare the counterfactuals with equally many real images of their target classes.

    Both metrics use the pooled features of timm/resnet18.a1_in1k, which is downloaded, and both
    depend on the number of images. References are excluded from the real images.

    Args:
        result: At least 5 counterfactual images.
        data, labels: Real images [M, C, H, W] and their classes [M].
        seed: Seeds the choice of real images and the cross-validation folds.

    Returns:
        c2st_accuracy: Accuracy of a linear classifier two-sample test; 0.5 is indistinguishable.
        fid: The Fréchet distance, only for 1,000 images or more.
    """
    result.domain.require_images("realism")
    result.require_classes("realism")
    selected, device = result.select(~result.already), torch.device(result.settings["device"])
    real_data = result.domain.load_data(data, labels)
    return compute_set_metrics(
        selected.images, selected.target, selected.references, real_data, seed, device
    )


def compute_set_metrics(
    images: Tensor,
    targets: Tensor,
    references: Tensor,
    data: Split,
    seed: int,
    device: torch.device,
) -> dict[str, float]:
    indices, real_images = match_real_images(targets.cpu(), references, data, seed)
    require(
        len(indices) >= _FOLD_COUNT,
        f"realism requires at least {_FOLD_COUNT} counterfactuals with a real image of their "
        f"target class in `data`, got {len(indices)}: pass more images, and labeled data",
    )
    with ModelAdapter(_load_feature_network(data.shape), data.shape, device) as network:
        generated, real = (network.compute_outputs(x).cpu() for x in (images[indices], real_images))
    metrics = {"c2st_accuracy": compute_c2st_accuracy(generated, real, seed)}
    if len(indices) >= _MIN_FID_IMAGES:
        metrics["fid"] = compute_frechet_distance(generated, real)
    return metrics


def match_real_images(
    targets: Tensor, references: Tensor, data: Split, seed: int
) -> tuple[Tensor, Tensor]:
    """Return the row indices that get a distinct real image of their target, and those images."""
    excluded = {image.numpy().tobytes() for image in to_float(references).cpu()}
    data, indices, real_images = data.sample(len(data), seed), [], []
    for label in targets.unique():
        class_indices = (targets == label).nonzero()[:, 0]
        count = len(class_indices)
        pool = to_float(
            data.select(data.labels == label).select(slice(count + len(excluded))).images
        )
        pool = pool[[image.numpy().tobytes() not in excluded for image in pool]][:count]
        indices.append(class_indices[: len(pool)])
        real_images.append(pool)
    return (torch.cat(indices), torch.cat(real_images)) if indices else (targets, references)


def compute_c2st_accuracy(generated: Tensor, real: Tensor, seed: int) -> float:
    """Return the cross-validated accuracy of logistic regression between feature sets [N, F].

    Row i of both sets has the same class. The pair stays in one fold, because otherwise a fold's
    class frequencies would leak the label.
    """
    require_sklearn()
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import PredefinedSplit, cross_val_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    folds = create_permutation(len(generated), seed) % _FOLD_COUNT
    scores = cross_val_score(
        make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000)),
        torch.cat([generated, real]).numpy(),
        torch.arange(2).repeat_interleave(len(generated)).numpy(),
        cv=PredefinedSplit(folds.repeat(2).numpy()),
    )
    return float(scores.mean())


def require_sklearn() -> None:
    try:
        import sklearn  # noqa: F401
    except ImportError:
        raise CfimgError("realism requires scikit-learn: pip install scikit-learn") from None


def compute_frechet_distance(generated: Tensor, real: Tensor) -> float:
    """Return the Fréchet distance between Gaussians fitted to two feature sets [N, F]."""
    from torchmetrics.image.fid import FrechetInceptionDistance

    feature_extractor: Any = nn.Identity()
    feature_extractor.num_features = generated.shape[1]
    metric = FrechetInceptionDistance(feature_extractor)
    metric.update(generated, real=False)
    metric.update(real, real=True)
    return float(metric.compute())


def compute_texture_distance(images: Tensor, real: Tensor) -> float:
    """Return the Wasserstein distance between two equal-sized sets' absolute image gradients.

    It is divided by the real images' mean gradient. Blur lacks large gradients, and noise lacks
    small ones. It uses no network, so it can select a method that `c2st_accuracy` then evaluates.
    """
    gradients, real_gradients = (
        torch.cat([x.diff(dim=dim).flatten() for dim in (2, 3)]).abs().sort().values
        for x in (images.cpu(), real.cpu())
    )
    scale = real_gradients.mean().clamp_min(_MIN_MEAN_GRADIENT)
    return float((gradients - real_gradients).abs().mean() / scale)


@cache
def _load_feature_network(shape: tuple[int, ...]) -> Network:
    with torch.random.fork_rng(devices=[]):
        backbone = create_timm_model(FEATURE_NETWORK, pretrained=True, num_classes=0)
    size = [min(max(side, _MIN_SIDE), _MAX_SIDE) for side in shape[1:]]
    mean, std = (list(backbone.pretrained_cfg[key]) for key in ("mean", "std"))
    return Network(NetworkSpec(FEATURE_NETWORK, 3, 0, mean, std, size), shape, backbone).eval()
