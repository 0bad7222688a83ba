"""Constraints that map a decoded point to a feasible counterfactual."""

from typing import Protocol

from torch import Tensor

from cfimg.domains.spaces import VjpFunction


class Constraints(Protocol):
    """A domain's constraints.

    Attributes:
        frozen: Bool mask, shaped like one input, of values that must not change, or None.
        is_discrete: Whether feasible values are so sparse that rounding can dominate a change.
    """

    is_discrete: bool

    @property
    def frozen(self) -> Tensor | None: ...

    def apply(
        self, inputs: Tensor, references: Tensor, round_values: bool
    ) -> tuple[Tensor, VjpFunction]:
        """Return the feasible inputs and a VJP that is straight-through for rounding.

        Values are rounded only if `round_values` is true.
        """
