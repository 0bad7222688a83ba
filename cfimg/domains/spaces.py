"""Coordinate spaces for images, in which a method's Gaussian is defined."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from cfimg.data.pixels import Shape
from cfimg.models.vae import VAE, RowVAE

VjpFunction = Callable[[Tensor], Tensor]


class Space(Protocol):
    """Maps between points [N, d] and images [N, C, H, W] in [0, 1], not quantized to 8 bits."""

    is_box_constrained: bool = False  # whether a search must keep points in [0, 1]

    def encode(self, images: Tensor) -> Tensor: ...

    def to(self, device: torch.device) -> "Space":
        return self

    def decode_with_vjp(self, points: Tensor) -> tuple[Tensor, VjpFunction]:
        """Return the decoded images and the vector-Jacobian product (VJP) of the decoder."""


class PixelSpace(Space):
    """Flattened pixel values."""

    is_box_constrained = True

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def encode(self, images: Tensor) -> Tensor:
        return images.flatten(1)

    def decode_with_vjp(self, points: Tensor) -> tuple[Tensor, VjpFunction]:
        return points.unflatten(1, self.shape), lambda gradient: gradient.flatten(1)


class LogitSpace(Space):
    """z = logit(ε + (1 − 2ε)x), which for the paper's ε = 0.01 spans ±4.595.

    Decoding clips to [0, 1]. Gradients pass through the clip, or a black pixel could never recover.
    """

    def __init__(self, shape: Shape, epsilon: float = 0.01) -> None:
        self.shape = shape
        self.epsilon, self.span = epsilon, 1 - 2 * epsilon

    def encode(self, images: Tensor) -> Tensor:
        return (images.flatten(1) * self.span).add_(self.epsilon).logit_()

    def decode_with_vjp(self, points: Tensor) -> tuple[Tensor, VjpFunction]:
        sigmoid = torch.sigmoid(points)
        pixels = (sigmoid - self.epsilon).div_(self.span).clamp_(0, 1)

        def compute_vjp(gradient: Tensor) -> Tensor:
            return (1 - sigmoid).mul_(sigmoid).mul_(gradient.flatten(1)).div_(self.span)

        return pixels.unflatten(1, self.shape), compute_vjp


class LatentSpace(Space):
    """A VAE's latent space. An image is encoded as its posterior mean."""

    def __init__(self, vae: VAE | RowVAE) -> None:
        self.vae = vae

    def encode(self, images: Tensor) -> Tensor:
        return self.vae.encode(images)[0].detach()

    def decode_with_vjp(self, points: Tensor) -> tuple[Tensor, VjpFunction]:
        return evaluate_with_vjp(
            lambda latents: self.vae.decode(latents).sigmoid().contiguous(), points
        )


def project_gradient_to_box(direction: Tensor, pixels: Tensor) -> Tensor:
    """Return `direction`, zeroed where it points out of [0, 1] from a pixel at the bound."""
    distance_to_bound = (direction.sign().clamp_min_(0).sub_(pixels)).abs_()
    return distance_to_bound.gt_(1e-6).mul_(direction)


def evaluate_with_vjp(
    function: Callable[[Tensor], Tensor], points: Tensor
) -> tuple[Tensor, VjpFunction]:
    """Return `function(points)` and its vector-Jacobian product, using autograd."""
    with torch.enable_grad():
        points = points.detach().requires_grad_()
        values = function(points)
    return values.detach(), lambda gradient: torch.autograd.grad(values, points, gradient)[0]
