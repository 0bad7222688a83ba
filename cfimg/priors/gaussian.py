"""Gaussian algebra for a low-rank-plus-diagonal covariance, with no d × d matrix."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


class Covariance:
    """Σ = UUᵀ + D, from a factor U [d, r] and a diagonal D [d]. Vectors are rows, [N, d].

    With W = D^(−½)U and WᵀW = R diag(λ) Rᵀ, every power of I + WWᵀ is
    I + B diag(((1 + λ)^p − 1) / λ) Bᵀ with B = WR. The square root used here is
    A = D^½ (I + WWᵀ)^½, so that AAᵀ = Σ. Each product costs O(dr) per row. A frozen coordinate has
    D = 0 and a zero row in U, and is excluded from the inverses.
    """

    axis_lengths = None  # uniform for this square root; see `LowRankSqrt.axis_lengths`

    def __init__(self, factor: Tensor, diagonal: Tensor) -> None:
        self.factor = factor
        self.diagonal = diagonal
        self._scale = diagonal.sqrt()
        self._inverse_scale = torch.where(diagonal > 0, diagonal.rsqrt(), 0)
        whitened = factor.double() * self._inverse_scale[:, None]
        eigenvalues, rotation = torch.linalg.eigh(whitened.T @ whitened)
        self._basis = (whitened @ rotation).to(factor.dtype)
        # ((1 + λ)^p − 1) / λ for p = ½, −½ and −1, in forms that hold at λ = 0.
        root = (1 + eigenvalues).sqrt()
        gains = torch.stack([1 / (1 + root), -1 / (root * (1 + root)), -1 / root**2])
        self._sqrt_gain, self._inverse_sqrt_gain, self._inverse_gain = gains.to(factor.dtype)

    @property
    def rank(self) -> int:
        return self.factor.shape[1]

    def _apply_power(self, vectors: Tensor, gain: Tensor) -> Tensor:
        return torch.addmm(vectors, (vectors @ self._basis) * gain, self._basis.T)

    def multiply(self, vectors: Tensor) -> Tensor:
        """Return Σv."""
        return torch.addmm(vectors * self.diagonal, vectors @ self.factor, self.factor.T)

    def solve(self, vectors: Tensor) -> Tensor:
        """Return Σ⁻¹v."""
        return self._apply_power(vectors * self._inverse_scale, self._inverse_gain).mul_(
            self._inverse_scale
        )

    def unwhiten(self, vectors: Tensor) -> Tensor:
        """Return Au, the offset whose whitened coordinates are u."""
        return self._apply_power(vectors, self._sqrt_gain).mul_(self._scale)

    def whiten(self, vectors: Tensor) -> Tensor:
        """Return A⁻¹v, whose L2 norm is the Mahalanobis norm of v."""
        return self._apply_power(vectors * self._inverse_scale, self._inverse_sqrt_gain)

    def whiten_gradient(self, vectors: Tensor) -> Tensor:
        """Return Aᵀg, the gradient g with respect to whitened coordinates."""
        return self._apply_power(vectors * self._scale, self._sqrt_gain)

    def to_low_rank_sqrt(self) -> "LowRankSqrt":
        return LowRankSqrt(
            self, self._basis * self._scale[:, None], self._scale, 1 / self._sqrt_gain - 1
        )

    def compute_trace(self) -> float:
        return float(self.factor.square().sum() + self.diagonal.sum())

    def to(self, device: torch.device) -> "Covariance":
        moved = copy.copy(self)
        vars(moved).update({name: tensor.to(device) for name, tensor in vars(self).items()})
        return moved

    @classmethod
    def from_dense(cls, matrix: Tensor, mask: Tensor) -> "Covariance":
        """Return the covariance of the coordinates in `mask` [d], from a float64 `matrix` [d, d].

        The other coordinates are frozen.
        """
        eigenvalues, eigenvectors = torch.linalg.eigh(matrix[mask][:, mask])
        factor = matrix.new_zeros(len(matrix), len(eigenvalues))
        factor[mask] = eigenvectors * (eigenvalues - eigenvalues[0] / 2).sqrt()
        return cls(factor.float(), (mask * eigenvalues[0] / 2).float())


class LowRankSqrt:
    """A non-square root of a `Covariance`: A = [D^½B, D^½], for whitened offsets u [N, r + d].

    The minimum-norm u with Au = v has the Mahalanobis norm of v. A product with A costs half as
    much as with the square root, and each principal axis of Σ is a coordinate, so a search can give
    it a separate step size.

    Attributes:
        axis_lengths: [r + d]. Norm of each column of A, in units of D^½.
    """

    def __init__(
        self, covariance: Covariance, axes: Tensor, scale: Tensor, lengths: Tensor
    ) -> None:
        self.solve = covariance.solve
        self._principal_axes, self._scale = axes, scale
        self.axis_lengths = torch.cat([lengths, torch.ones_like(scale)])

    def unwhiten(self, vectors: Tensor) -> Tensor:
        principal, residual = vectors.split([self._principal_axes.shape[1], len(self._scale)], 1)
        return (residual * self._scale).addmm_(principal, self._principal_axes.T)

    def whiten(self, vectors: Tensor) -> Tensor:
        return self.whiten_gradient(self.solve(vectors))

    def whiten_gradient(self, vectors: Tensor) -> Tensor:
        return torch.cat([vectors @ self._principal_axes, vectors * self._scale], 1)

    def to_low_rank_sqrt(self) -> "LowRankSqrt":
        return self


class Identity:
    """Σ = I, with the operations that a search uses."""

    axis_lengths = None

    def to_low_rank_sqrt(self) -> "Identity":
        return self

    def _apply_identity(self, vectors: Tensor) -> Tensor:
        return vectors

    solve = unwhiten = whiten = whiten_gradient = _apply_identity


class Diagonal:
    """Σ = diag(scale²), with the operations that a search uses."""

    axis_lengths = None

    def __init__(self, scale: Tensor) -> None:
        self._scale = scale

    def to_low_rank_sqrt(self) -> "Diagonal":
        return self

    def unwhiten(self, vectors: Tensor) -> Tensor:
        return vectors * self._scale

    def whiten(self, vectors: Tensor) -> Tensor:
        return vectors / self._scale

    def solve(self, vectors: Tensor) -> Tensor:
        return vectors / self._scale**2

    whiten_gradient = unwhiten


# (covariance, function from references to centers)
ConditionalGaussian = tuple[Covariance, Callable[[Tensor], Tensor]]


@dataclass(frozen=True)
class Gaussian:
    """N(mean, covariance), with mean [d]."""

    mean: Tensor
    covariance: Covariance

    def to(self, device: torch.device) -> "Gaussian":
        return Gaussian(self.mean.to(device), self.covariance.to(device))

    def condition_on_reference(
        self, alpha: float, frozen: Tensor | None, device: torch.device
    ) -> ConditionalGaussian:
        """Return S and z ↦ c + α(z − c), where N(c, S) is conditioned on z's frozen coordinates."""
        gaussian = self.to(device)
        if frozen is None:
            return gaussian.covariance, lambda z: torch.lerp(gaussian.mean, z, alpha)
        posterior = GaussianPosterior(gaussian, torch.where(frozen.flatten(), 0.0, math.inf))
        return posterior.covariance, lambda z: torch.lerp(posterior.compute_mean(z), z, alpha)

    def to_tensors(self) -> dict[str, Tensor]:
        covariance = self.covariance
        return {"mean": self.mean, "factor": covariance.factor, "diagonal": covariance.diagonal}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor], prefix: str = "") -> "Gaussian":
        mean, factor, diagonal = (tensors[prefix + key] for key in ("mean", "factor", "diagonal"))
        return cls(mean, Covariance(factor, diagonal))


class GaussianPosterior:
    """Posterior of z′ after observing z = z′ + e, where e has the variances `noise` [d].

    A variance of 0 freezes its coordinate, and ∞ leaves it unobserved. With P = (D + noise)⁻¹,
    K = DP, RRᵀ = I + UᵀPU and V = UR⁻ᵀ, the result is low rank plus diagonal again:
    Ũ = (I − K)V, D̃ = (I − K)D, and the mean is μ + Kr + ŨVᵀPr for r = z − μ.
    """

    def __init__(self, prior: Gaussian, noise: Tensor) -> None:
        factor, diagonal = prior.covariance.factor.double(), prior.covariance.diagonal.double()
        precision, gain = 1 / (diagonal + noise), diagonal / (diagonal + noise)
        inner = factor.T @ (factor * precision[:, None])
        inner.diagonal().add_(1)
        rotated = torch.linalg.solve_triangular(
            torch.linalg.cholesky(inner), factor.T, upper=False
        ).T
        dtype, retention = prior.mean.dtype, 1 - gain
        self.covariance = Covariance(
            (rotated * retention[:, None]).to(dtype), (diagonal * retention).to(dtype)
        )
        self._mean, self._gain = prior.mean, gain.to(dtype)
        self._projection = (rotated * precision[:, None]).to(dtype)

    def compute_mean(self, observations: Tensor) -> Tensor:
        """Return the posterior means [N, d] for `observations` [N, d]."""
        low_rank_term = (observations - self._mean) @ self._projection @ self.covariance.factor.T
        return torch.lerp(self._mean, observations, self._gain) + low_rank_term
