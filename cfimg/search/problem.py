"""The input and output types of methods and searches."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from torch import Tensor

from cfimg.data.splits import Split
from cfimg.domains.constraints import Constraints
from cfimg.domains.spaces import VjpFunction
from cfimg.models.adapter import ModelAdapter
from cfimg.objectives import Objective
from cfimg.priors.prior import Prior
from cfimg.search.geometry import Geometry
from cfimg.search.rng import PerSampleGenerator

ScoreFunction = Callable[[Objective, Tensor], Tensor]  # from outputs [N, K] to one value per row


@dataclass(frozen=True, kw_only=True)
class Problem:
    """For each of N references, find a nearby image that satisfies the objective.

    "Images" are the domain's inputs. All tensors are on the model's device, and autograd is off.

    Attributes:
        model: The float32 model, which decides validity.
        gradient_model: The same model, prepared for speed, and possibly in bfloat16.
        objective: Each row's target, and the validity criterion.
        references: float32 [N, C, H, W], in multiples of 1/255.
        constraints: The feasible set of counterfactuals, including the frozen values.
        indices: [N], each row's index in the call's result.
        sample_indices: [N], each row's index among the adjacent rows of its reference.
        prior: Contains every part that the method declared.
        reference_outputs: [N, K], the model's outputs for the references.
        prior_class_count: The number of values of `prior_classes`, if not `model.class_count`.
        options: An instance of the method's options class.
        frozen: The caller's mask, shaped like one input, or None.
        data: The caller's training data, or None.
        update_progress: Called with the number of images finished, which may be fractional.
        cache: Values reused between calls. It is cleared when the model's weights change.
    """

    model: ModelAdapter
    gradient_model: ModelAdapter
    objective: Objective
    references: Tensor
    constraints: Constraints
    indices: Tensor
    sample_indices: Tensor
    prior: Prior
    reference_outputs: Tensor
    prior_class_count: int | None = None
    options: Any = None
    frozen: Tensor | None = None
    data: Split | None = None
    seed: int = 0
    show_progress: bool = False
    update_progress: Callable[[float], object] = lambda _: None
    cache: dict[Any, Any] = field(default_factory=dict)

    @property
    def targets(self) -> Tensor:
        """[N]. Indices among the model's outputs; 0 for a regression model."""
        return self.objective.targets

    @property
    def prior_classes(self) -> Tensor:
        """[N]. The targets or, for a class group or a range, the prior's class that suits them."""
        return self.objective.prior_classes

    @property
    def class_count(self) -> int:
        """The number of classes that a prior may have."""
        return self.model.class_count if self.prior_class_count is None else self.prior_class_count

    @property
    def threshold(self) -> float:
        """The minimum `compute_log_odds` of a valid image."""
        return self.objective.threshold

    def select(self, indices: Tensor | slice) -> Self:
        names = ("references", "reference_outputs", "indices", "sample_indices")
        selected = {name: vars(self)[name][indices] for name in names}
        return replace(self, objective=self.objective.select(indices), **selected)

    def without_progress(self) -> Self:
        return replace(self, update_progress=lambda _: None)

    def with_geometry(self, geometry: Geometry, center: Tensor | None = None) -> "SearchProblem":
        """Return the search around `center` [N, d], which by default is the geometry's."""
        if center is None:
            center = geometry.compute_center(geometry.space.encode(self.references))
        fields: dict[str, Any] = {**vars(self), "geometry": geometry, "center": center}
        return SearchProblem(**fields)

    def quantize(self, images: Tensor) -> Tensor:
        """Return the images as they are saved: clipped, rounded, and with frozen values kept."""
        return self.constraints.apply(images, self.references, True)[0]

    def compute_log_odds(self, images: Tensor) -> Tensor:
        """Return the objective's log-odds in float32, [N]."""
        return self.objective.compute_log_odds(self.model.compute_outputs(images))

    def compute_gradient(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `gradient_model`'s log-odds [N], and their finite gradient in the images."""
        outputs, gradient = self.gradient_model.compute_gradient(images, self.objective.score_batch)
        return self.objective.compute_log_odds(outputs), gradient.nan_to_num(0.0, 0.0, 0.0)

    def sample_noise(self, size: int) -> Tensor:
        """Return standard normals [N, size], seeded by each row's image and sample index."""
        return PerSampleGenerator(self.references, self.sample_indices, self.seed).sample_normal(
            size
        )


@dataclass(frozen=True, kw_only=True)
class SearchProblem(Problem):
    """A `Problem` with a distance: find the valid point m + Σ^½u with the smallest ‖u‖.

    Attributes:
        geometry: Defines the space and Σ.
        center: m [N, d]. A search optimizes the whitened offsets u [N, d].
    """

    geometry: Geometry
    center: Tensor

    def select(self, indices: Tensor | slice) -> Self:
        return replace(
            super().select(indices),
            geometry=self.geometry.select(indices),
            center=self.center[indices],
        )

    def to_points(self, offset: Tensor) -> Tensor:
        """Return m + Σ^½u."""
        return self.center + self.geometry.covariance.unwhiten(offset)

    def decode(self, points: Tensor, quantize: bool = True) -> tuple[Tensor, VjpFunction]:
        """Return the points' feasible images, and the vector-Jacobian product of that map."""
        images, space_vjp = self.geometry.space.decode_with_vjp(points)
        images, constraints_vjp = self.constraints.apply(images, self.references, quantize)
        return images, lambda gradient: space_vjp(constraints_vjp(gradient))

    def compute_offset_gradient(
        self,
        offset: Tensor,
        score: ScoreFunction | None = None,
        quantize: bool = True,
        smoothing: float = 0.0,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the images at `offset`, the `gradient_model`'s outputs, and the gradient in u.

        It is the gradient of `score`, by default of the objective's log-odds.
        """
        images, vjp = self.decode(self.to_points(offset), quantize)
        outputs, gradient = self.gradient_model.compute_gradient(
            images,
            self.objective.score_batch
            if score is None
            else lambda outputs, batch: score(self.objective.select(batch), outputs),
            smoothing,
        )
        gradient = self.geometry.covariance.whiten_gradient(vjp(gradient))
        return images, outputs, gradient.nan_to_num_(0.0, 0.0, 0.0)

    def project(self, offset: Tensor) -> Tensor:
        """Return the offset within a box-constrained space's [0, 1], and 0 where it is frozen."""
        if not self.geometry.is_box_constrained:
            return offset
        if (frozen := self.constraints.frozen) is not None:
            offset = offset.masked_fill(frozen.flatten(), 0)
        clamped = self.to_points(offset).clamp(self.center.clamp_max(0), self.center.clamp_min(1))
        return self.geometry.covariance.whiten(clamped - self.center)


@dataclass(frozen=True)
class Solution:
    """The best image for each row. cfimg then quantizes and evaluates the images.

    Attributes:
        images: Shaped like the references.
        step_counts: The number of gradient evaluations, [N] or one value for all rows.
        failure_reasons: The message shown for an invalid row, per row or one for all rows.
        points: From a search, [N, d] in the geometry's space, before clipping and rounding.
        outputs: The float32 model's outputs [N, K] for the quantized images, if known.
        centers: The images that the prior alone gives, if they differ from the references.
        compute_distance: Maps images to the method's distance [N]. Default: L2.
        extras: Additional result fields, such as `mask`, each with one row per image.
    """

    images: Tensor
    step_counts: Tensor | int = 0
    failure_reasons: list[str] | str = "when the method ended: lower the confidence, or raise steps"
    points: Tensor | None = None
    outputs: Tensor | None = None
    centers: Tensor | None = None
    compute_distance: Callable[[Tensor], Tensor] | None = None
    extras: dict[str, Tensor] = field(default_factory=dict)


Method = Callable[[Problem], Solution]  # the one signature of every method
