"""Exact counterfactual posteriors of a linear model (App. C, D and E), in dense float64.

Each graphical model is a Gaussian prior for the counterfactual x′ given the reference x, and
conditioning on the target gives the posterior:

    model = LinearModel(weights=[[2, -3]], bias=[5], precision=[[1]])
    data = Normal([0, 0], [[4.04, -7.8], [-7.8, 17]])
    model.posterior(joint_prior([-1, 3], data, alpha=0.7), target=[10]).mean
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from cfimg.errors import require

__all__ = ["LinearModel", "Normal", "joint_prior", "regularised_prior", "wachter_prior"]


def _as_vector(name: str, values: ArrayLike, size: int | None = None) -> np.ndarray:
    vector = np.atleast_1d(np.asarray(values, dtype=np.float64))
    require(
        vector.ndim == 1 and size in (None, len(vector)),
        f"{name} must have shape [{size or 'd'}], got {list(vector.shape)}",
    )
    return vector


def _as_square_matrix(name: str, values: ArrayLike, size: int) -> np.ndarray:
    """Return a float64 matrix [size, size]. A scalar is multiplied by the identity."""
    matrix = np.asarray(values, dtype=np.float64)
    matrix = matrix * np.eye(size) if matrix.ndim == 0 else matrix
    require(
        matrix.shape == (size, size),
        f"{name} must have shape [{size}, {size}], got {list(matrix.shape)}",
    )
    return matrix


class Normal:
    """N(mean [d], covariance [d, d])."""

    def __init__(self, mean: ArrayLike, covariance: ArrayLike) -> None:
        self.mean = _as_vector("mean", mean)
        matrix = _as_square_matrix("covariance", covariance, len(self.mean))
        self.covariance = (matrix + matrix.T) / 2


class LinearModel:
    """y′ ~ N(Ax′ + b, L⁻¹), from weights A [k, d], a bias b [k] and a precision L [k, k]."""

    def __init__(self, weights: ArrayLike, bias: ArrayLike, precision: ArrayLike = 1.0) -> None:
        self.weights = np.atleast_2d(np.asarray(weights, dtype=np.float64))
        self.bias = _as_vector("bias", bias, len(self.weights))
        self.precision = _as_square_matrix("precision", precision, len(self.weights))

    def posterior(self, prior: Normal, target: ArrayLike) -> Normal:
        """Return N(m + G(y′ − b − Am), C − GAC) for `prior` N(m, C) and `target` y′ [k].

        The gain is G = CAᵀ(LACAᵀ + I)⁻¹L, which is also valid if C or L is singular.
        """
        weights, precision = self.weights, self.precision
        mean = _as_vector("prior.mean", prior.mean, weights.shape[1])
        cross_covariance = prior.covariance @ weights.T
        gain = cross_covariance @ np.linalg.solve(
            precision @ weights @ cross_covariance + np.eye(len(weights)), precision
        )
        residual = _as_vector("target", target, len(weights)) - self.bias - weights @ mean
        return Normal(mean + gain @ residual, prior.covariance - gain @ cross_covariance.T)


def wachter_prior(reference: ArrayLike, gamma: float) -> Normal:
    """Return x′ | x ~ N(x, I/γ) for `reference` x [d] and precision `gamma` > 0 (App. C)."""
    require(gamma > 0, f"gamma must be > 0, got {gamma}")
    return Normal(reference, 1 / gamma)


def regularised_prior(reference: ArrayLike, data: Normal, gamma: float) -> Normal:
    """Return x′ | x, where x′ ~ `data` and x | x′ ~ N(x′, I/γ) for `reference` x [d] (App. E)."""
    require(gamma >= 0, f"gamma must be >= 0, got {gamma}")
    size = len(data.mean)
    return LinearModel(np.eye(size), np.zeros(size), gamma).posterior(data, reference)


def joint_prior(
    reference: ArrayLike,
    data: Normal,
    alpha: float | None = None,
    *,
    cross_covariance: ArrayLike | None = None,
    immutable: Sequence[int] = (),
) -> Normal:
    """Return x′ | x ~ N(μ + WᵀΣ⁻¹(x − μ), Σ − WᵀΣ⁻¹W) (App. D, corrected).

    Args:
        reference: x [d].
        data: N(μ, Σ), the marginal of both x and x′.
        alpha: Correlation in [0, 1], for W = αΣ.
        cross_covariance: W = Cov(x, x′) [d, d], instead of `alpha`.
        immutable: Indices I of fixed coordinates, for W = αΣ + (1 − α) Σ[:, I] Σ[I, I]⁻¹ Σ[I, :]
            (Sec. 4.1, corrected). Requires `alpha`.
    """
    offset = _as_vector("reference", reference, len(data.mean)) - data.mean
    require(
        (alpha is None) != (cross_covariance is None),
        "pass exactly one of alpha and cross_covariance",
    )
    if cross_covariance is None:
        assert alpha is not None
        require(0 <= alpha <= 1, f"alpha must be in [0, 1], got {alpha}")
        fixed = list(immutable)
        fixed_rows = data.covariance[fixed]
        coefficients = np.linalg.solve(fixed_rows[:, fixed], fixed_rows).T
        conditional_offset = coefficients @ offset[fixed]
        mean = data.mean + conditional_offset + alpha * (offset - conditional_offset)
        return Normal(mean, (1 - alpha**2) * (data.covariance - coefficients @ fixed_rows))
    require(not len(immutable), "immutable requires alpha, not cross_covariance")
    cross = _as_square_matrix("cross_covariance", cross_covariance, len(offset))
    coefficients = np.linalg.solve(data.covariance, cross).T
    prior = Normal(data.mean + coefficients @ offset, data.covariance - coefficients @ cross)
    require(
        np.linalg.eigvalsh(prior.covariance)[0] > -1e-9 * np.trace(data.covariance),
        "no joint distribution has this cross_covariance: ‖Σ^(−½) W Σ^(−½)‖ must be at most 1",
    )
    return prior
