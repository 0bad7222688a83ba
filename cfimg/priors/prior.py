"""`Prior`, a mapping of fitted components, and the interface for fitting a component."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from cfimg.data.pixels import Shape
from cfimg.data.splits import Split
from cfimg.domains.domain import Domain
from cfimg.registry import PARTS
from cfimg.runtime.distributed import DistributedContext
from cfimg.runtime.torch_state import use_default_tensor_type

Tensors = dict[str, Tensor]
CALIBRATION_PART = "calibration"  # describes one model, not the data: see cfimg.calibration


class FitContext(Protocol):
    """Services for `Part.fit`. Every rank must make the same calls in the same order."""

    device: torch.device
    seed: int
    distributed: DistributedContext

    def iterate_batches(self, data: Split) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield (float inputs, labels) on `device`, for one pass over this rank's shard."""

    def train_module(
        self,
        name: str,
        network: nn.Module,
        loss: Callable[[Tensor, Tensor], Tensor],
        data: Split,
        options: Any,
        create_optimizer: Callable[[int], Any] | None = None,
    ) -> None:
        """Train `network` on `loss(inputs, labels)`, using the epochs or steps of `options`.

        `create_optimizer(step_count)` returns an optimizer and its scheduler. The default is AdamW
        with `options.lr`. The batch size is `options.batch_size`.
        """


class Part:
    """A prior component. Only its tensors are saved, so loading executes no stored code."""

    @staticmethod
    def is_default(data: Split, device: torch.device) -> bool:
        """Return whether train.py fits it by default, or only when one of its options is set."""
        return True

    @staticmethod
    def resolve_options(options: Any, data: Split, domain: Domain, device: torch.device) -> Any:
        """Return `options` with unset values inferred from `data`."""
        return options

    @staticmethod
    def fit(data: Split, prior: "Prior", options: Any, context: FitContext) -> Tensors:
        """Return the fitted tensors, or {} to omit the component. `prior` has the earlier ones."""
        raise NotImplementedError

    @staticmethod
    def load(tensors: Tensors, domain: Domain) -> Any:
        """Return the object that methods receive as `prior[name]`."""
        return tensors


@dataclass(frozen=True, eq=False, repr=False)
class Prior(Mapping[str, Any]):
    """Components by name, as `prior["gaussian"]` or `prior.gaussian`, loaded on first access.

    Attributes:
        domain: The input domain: images of one shape, or the rows of one table.
        tensors: Stored tensors by component name, including unregistered components.
        loaded: Cache of loaded components.
    """

    domain: Domain
    tensors: dict[str, Tensors] = field(default_factory=dict)
    loaded: dict[str, Any] = field(default_factory=dict)

    @property
    def shape(self) -> Shape:
        return self.domain.shape

    def features(self, rows: Any) -> Tensor:
        """Encode the DataFrame `rows` as the float32 input [N, d] of an `nn.Module`.

        Numeric columns are min-max scaled to [0, 1]. Categorical columns are one-hot, or a single
        0/1 feature if they have two categories.
        """
        return self.domain.encode(rows)

    def with_part(self, name: str, tensors: Tensors) -> "Prior":
        other_parts = {key: part for key, part in self.loaded.items() if key != name}
        return Prior(self.domain, self.tensors | {name: tensors}, other_parts) if tensors else self

    @use_default_tensor_type()
    def __getitem__(self, name: str) -> Any:
        if name not in self.loaded and name in PARTS:
            # Weight initialization must not advance the caller's RNG.
            with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
                self.loaded[name] = PARTS[name].load().load(self.tensors[name], self.domain)
        return self.loaded[name] if name in self.loaded else self.tensors[name]

    def __getattr__(self, name: str) -> Any:
        if name not in PARTS:
            raise AttributeError(f"a prior has no attribute {name!r}")
        return self.get(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.loaded | self.tensors)

    def __len__(self) -> int:
        return len(self.loaded | self.tensors)

    def __repr__(self) -> str:
        return f"<Prior of {', '.join(self)}>"
