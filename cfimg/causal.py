"""A linear-Gaussian causal prior (Sec. 4.1 and App. F), in dense float64."""

import numpy as np
from numpy.typing import ArrayLike

from cfimg.errors import require
from cfimg.linear import Normal

__all__ = ["CausalModel"]


class CausalModel:
    """x = Bx + c + ε with ε ~ N(0, diag ψ), where B[j, k] is the weight of parent k on child j.

    The counterfactual's noise is correlated with the reference's, corr(ε_j, ε′_j) = α_j. A node
    with α_j = 1 retains its noise, and so changes only through its parents.

    Args:
        weights: B [d, d].
        intercepts: c [d].
        variances: ψ [d].
    """

    def __init__(self, weights: ArrayLike, intercepts: ArrayLike, variances: ArrayLike) -> None:
        self.weights, self.intercepts, self.variances = (
            np.array(values, dtype=np.float64) for values in (weights, intercepts, variances)
        )
        size = self.intercepts.size
        require(
            self.weights.shape == (size, size) and self.variances.shape == (size,),
            f"{size} intercepts require weights of shape ({size}, {size}) and variances of shape "
            f"({size},), got {self.weights.shape} and {self.variances.shape}",
        )
        self._total_effects = np.linalg.inv(np.eye(size) - self.weights)  # T

    @classmethod
    def fit(cls, data: Normal, parents: np.ndarray) -> "CausalModel":
        """Fit each node j by least squares on the nodes k for which `parents[j, k]` is true."""
        covariance, weights = data.covariance, np.zeros(parents.shape)
        for child, parent_mask in enumerate(parents):
            parent_covariance = covariance[np.ix_(parent_mask, parent_mask)]
            cross_covariance = covariance[parent_mask, child]
            weights[child, parent_mask] = np.linalg.solve(parent_covariance, cross_covariance)
        variances = covariance.diagonal() - (weights * covariance).sum(1)
        return cls(weights, data.mean - weights @ data.mean, variances)

    def compute_covariance(self, variance_fractions: ArrayLike = 1.0) -> np.ndarray:
        """Return T diag(variance_fractions · ψ) Tᵀ with T = (I − B)⁻¹; by default this is Σ."""
        variances = np.asarray(variance_fractions) * self.variances
        return (self._total_effects * variances) @ self._total_effects.T

    def compute_center(self, references: ArrayLike, alpha: ArrayLike) -> np.ndarray:
        """Return T(c + α ⊙ ε) with ε = (I − B)x − c, for `references` [d] or [N, d]."""
        points = np.asarray(references, dtype=np.float64)
        noise = points - points @ self.weights.T - self.intercepts
        return (self.intercepts + np.asarray(alpha) * noise) @ self._total_effects.T

    def prior(self, reference: ArrayLike, alpha: ArrayLike) -> Normal:
        """Return the distribution of x′ | x, for `reference` [d] and `alpha` (scalar or [d])."""
        alphas = np.asarray(alpha, dtype=np.float64)
        require(((alphas >= 0) & (alphas <= 1)).all(), f"alpha must be in [0, 1], got {alphas}")
        center = self.compute_center(reference, alphas)
        return Normal(center, self.compute_covariance(1 - alphas**2))
