"""Unsupervised segmentation of patch features into a foreground and its parts."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cfimg.methods.graft.features import to_rgb
from cfimg.search.augmentation import gaussian_blur_relative

PART_COUNT, DESCRIPTOR_DIMENSION = 6, 32
_KMEANS_RESTARTS, _KMEANS_STEPS, _MAX_KMEANS_POINTS = 6, 15, 8000
_OFFSET_STEPS, _INITIAL_OFFSET_WEIGHT = 2, 0.7
_FOREGROUND_SHARPNESS, _PART_SHARPNESS, _AFFINITY_SHARPNESS = 8.0, 10.0, 12.0
# Contrast is the distance between the mean features of foreground and background. Its median is
# 0.75 for photographs of pets, 0.45 for chest X-rays and 0.25 for a texture. Below these values,
# for a dataset's median or for one image, the whole image is foreground.
_MIN_MEDIAN_CONTRAST, _MIN_CONTRAST = 0.58, 0.25
_PEAK_SIGMA = 0.08  # as a fraction of the image side
EPSILON = 1e-6


class PatchMaps(NamedTuple):
    """The maps of N images on a grid of G × G patches, each [N, channels, G, G].

    Attributes:
        descriptors: D channels. Unit vectors that identify a location on the object.
        colors: 3 channels.
        foreground: 1 channel in [0, 1].
        saliency: 1 channel in [0, 1]. The backbone's attention within the foreground.
        parts: K channels that sum to `foreground`.
    """

    descriptors: Tensor
    colors: Tensor
    foreground: Tensor
    saliency: Tensor
    parts: Tensor

    @classmethod
    def from_stacked(cls, stacked: Tensor) -> "PatchMaps":
        """Invert `torch.cat(maps, 1)`."""
        return cls(*stacked.split([DESCRIPTOR_DIMENSION, 3, 1, 1, PART_COUNT], 1))


class PartModel(NamedTuple):
    """Models a foreground patch as its part's center plus an offset for its image.

    The offset absorbs the class and the instance, so the parts also apply to classes that were
    not fitted.

    Attributes:
        foreground_axis: [F], the covariance of features and attention; 0 without a foreground.
        components: [F, D], the principal components of the foreground within an image.
        mean: [D], of the foreground's projected features.
        centers: [K, D], ordered from the top of the image.
    """

    foreground_axis: Tensor
    components: Tensor
    mean: Tensor
    centers: Tensor

    @classmethod
    def fit(cls, features: Tensor, attention: Tensor) -> "PartModel":
        """Fit to the output of `extract_features`, on the CPU."""
        scores = (attention - attention.mean(1, True)) / (attention.std(1, keepdim=True) + EPSILON)
        axis = torch.einsum("np,npf->f", scores, features)
        contrast = _subtract_means(features, _threshold_scores(features @ axis)).norm(dim=2)
        axis = functional.normalize(axis, dim=0) * (contrast.median() > _MIN_MEDIAN_CONTRAST)
        foreground = _segment_foreground(features, axis)
        is_sample, image_means = foreground >= 0.5, _average_patches(features, foreground)
        samples = (features - image_means)[is_sample]
        eigenvectors = torch.linalg.eigh(samples.T @ samples).eigenvectors
        components = eigenvectors[:, -DESCRIPTOR_DIMENSION:].contiguous()
        mean = image_means.mean((0, 1)) @ components
        points = features @ components - mean
        points = points - _INITIAL_OFFSET_WEIGHT * _average_patches(points, foreground)
        centers = _fit_kmeans(points[is_sample])
        weights = _assign_parts(points, centers) * foreground[..., None]
        mean_index = torch.arange(points.shape[1]).float() @ weights.sum(0) / weights.sum((0, 1))
        return cls(axis, components, mean, centers[mean_index.argsort(stable=True)])

    def segment_images(self, images: Tensor, features: Tensor, attention: Tensor) -> PatchMaps:
        """Return the maps of `images` [N, C, H, W], given the output of `extract_features`."""
        axis, components, mean, centers = (tensor.to(images.device) for tensor in self)
        foreground = _segment_foreground(features, axis)
        points = features @ components - mean
        offset = _INITIAL_OFFSET_WEIGHT * _average_patches(points, foreground)
        for _ in range(_OFFSET_STEPS):
            residuals = points - _assign_parts(points - offset, centers) @ centers
            offset = _average_patches(residuals, foreground)
        affinity = (_AFFINITY_SHARPNESS * features @ features.mT).softmax(2)
        saliency = (affinity @ attention[..., None]).square() * foreground[..., None]
        grid = (math.isqrt(features.shape[1]),) * 2
        maps = (
            functional.normalize(points - offset, dim=2),
            functional.adaptive_avg_pool2d(to_rgb(images), grid).flatten(2).mT,
            foreground[..., None],
            saliency / saliency.amax(1, True),
            _assign_parts(points - offset, centers) * foreground[..., None],
        )
        return PatchMaps(*(tensor.mT.unflatten(2, grid) for tensor in maps))


def select_region(maps: PatchMaps, is_selected: Tensor) -> Tensor:
    """Return [N, 1, G, G], the sum of the parts where `is_selected` [K] is 1.

    In an image with a background, only the most salient connected component is kept.
    """
    region = (maps.parts * is_selected[:, None, None]).sum(1, True)
    scores = gaussian_blur_relative(region * maps.saliency, _PEAK_SIGMA) * region
    component = (scores == scores.amax((2, 3), True)).float()
    for _ in range(region.shape[2]):
        dilated = functional.max_pool2d(component, 3, 1, 1)
        component = dilated * (region > 0.5)
    return region * dilated.maximum((maps.foreground.amin((2, 3), True) == 1).float())


def group_parts(donors: PatchMaps) -> Tensor:
    """Return the units [U, K] of 0 and 1 that are replaced together: a core, and each other part.

    The core is the more salient side of the lowest normalized cut, in the graph that links parts by
    the saliency along their boundary. It is a head, for example: a cat's face between a dog's ears
    would be valid, but implausible. Images without a background have no core.
    """
    singles = torch.eye(PART_COUNT, device=donors.parts.device)
    if donors.foreground.min() == 1:
        return singles
    weights = donors.parts * donors.saliency.sqrt()
    pairs = torch.cat([weights, weights.mT])  # horizontal and vertical neighbors
    graph = torch.einsum("nkyx,nlyx->kl", pairs[..., 1:], pairs[..., :-1])
    bits = torch.arange(PART_COUNT, device=weights.device)
    codes = torch.arange(1, 2 ** (PART_COUNT - 1), device=weights.device)
    sets, graph = (codes[:, None] >> bits & 1).float(), graph + graph.T + EPSILON
    cuts = ((sets @ graph) * (1 - sets)).sum(1)
    costs = cuts / (sets @ graph.sum(1)) + cuts / ((1 - sets) @ graph.sum(1))
    sides = torch.stack([sets, 1 - sets])[:, int(costs.argmin())]
    saliencies = sides @ weights.sum((0, 2, 3)) / (sides @ donors.parts.sum((0, 2, 3)) + EPSILON)
    core = sides[int(saliencies.argmax())]
    return torch.cat([core[None], singles[core == 0]])


def _segment_foreground(features: Tensor, axis: Tensor) -> Tensor:
    """Return [N, P]: the split along `axis`, repeated along the image's own difference of means."""
    foreground = _threshold_scores(features @ axis)
    axes = _subtract_means(features, foreground)
    refined = _threshold_scores((features @ axes.mT)[..., 0])
    return ((foreground + refined) / 2).where(axes.norm(dim=2) > _MIN_CONTRAST, 1.0)


def _threshold_scores(scores: Tensor) -> Tensor:
    """Return the soft membership [N, P] in the upper cluster of each row's 2-means."""
    threshold = scores.mean(1, True)
    for _ in range(5):
        high, low = (
            _average_patches(scores[..., None], is_member.float())[:, 0]
            for is_member in (scores > threshold, scores <= threshold)
        )
        threshold = (high + low) / 2
    gap = (high - low).clamp_min(EPSILON)
    return (_FOREGROUND_SHARPNESS * (scores - threshold) / gap).sigmoid()


def _subtract_means(features: Tensor, foreground: Tensor) -> Tensor:
    return _average_patches(features, foreground) - _average_patches(features, 1 - foreground)


def _average_patches(values: Tensor, weights: Tensor) -> Tensor:
    """Return the mean [N, 1, F] of `values` [N, P, F] under `weights` [N, P]."""
    return functional.normalize(weights, 1, 1)[:, None] @ values


def _assign_parts(points: Tensor, centers: Tensor) -> Tensor:
    cosines = functional.normalize(points, dim=-1) @ functional.normalize(centers).T
    return (_PART_SHARPNESS * cosines).softmax(-1)


def _fit_kmeans(points: Tensor) -> Tensor:
    """Return the centers [K, D] of the best of several seeded runs of spherical k-means."""
    generator, runs = torch.Generator().manual_seed(0), []
    points = points[torch.randperm(len(points), generator=generator)[:_MAX_KMEANS_POINTS]]
    for _ in range(_KMEANS_RESTARTS):
        centers = points[torch.randint(len(points), (PART_COUNT,), generator=generator)]
        for _ in range(_KMEANS_STEPS):
            scores, nearest = (points @ functional.normalize(centers).T).max(1)
            members = functional.one_hot(nearest, PART_COUNT).T.float()
            centers = functional.normalize(members, 1) @ points
        runs.append((float(scores.sum()), centers))
    return max(runs, key=lambda run: run[0])[1]
