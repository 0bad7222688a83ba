"""The protocol of a domain, through which the rest of cfimg handles images and tables alike."""

from typing import Any, Protocol

import torch
from torch import Tensor

from cfimg.data.image_inputs import ImageBatch
from cfimg.data.pixels import Shape, format_shape
from cfimg.data.preprocessing import Preprocessing
from cfimg.data.splits import Split
from cfimg.data.streams import load_split
from cfimg.domains.constraints import Constraints
from cfimg.domains.spaces import Space
from cfimg.errors import require
from cfimg.models.adapter import ModelAdapter
from cfimg.models.black_box import InputConverter, Model, as_module
from cfimg.models.contract import OutputContract


class Domain(Protocol):
    """The set of valid inputs. As tensors, N inputs are [N, *shape]: uint8, or floats in [0, 1].

    Attributes:
        has_pixels: Whether inputs are images.
        space: The coordinates in which the Gaussian prior is fitted.
        units: [d], the index of the unit (a pixel or a column) to which each value belongs.
        min_probe_count: The minimum number of units that the redundancy metric tests.
        latent_size: The default size of a VAE's latent vector.
        error_hint: Appended to the error if a model's forward pass fails on these inputs.
        convert_inputs: Converts a tensor to the input of a plain function, or None.
    """

    shape: Shape
    has_pixels: bool
    space: Space
    units: Tensor
    min_probe_count: int
    latent_size: int
    error_hint: str
    convert_inputs: InputConverter | None

    def encode(self, inputs: Any) -> Tensor:
        """Return the user's `inputs` as a tensor."""

    def validate_tensor(self, values: Any) -> Tensor:
        """Return the tensor or array `values` as a tensor. Raise if they are not valid inputs."""

    def parse_frozen_masks(self, frozen: Any, count: int) -> tuple[list[Tensor | None], Tensor]:
        """Return the distinct masks in `frozen`, and the mask index of each of `count` inputs."""

    def get_constraints(self, frozen: Tensor | None, device: torch.device) -> Constraints:
        """Return the constraints on a counterfactual under the mask `frozen`."""

    def create_vae(self, latent_size: int) -> Any:
        """Return an untrained VAE."""

    def decode_rows(self, inputs: Any, index: Tensor, counterfactuals: Tensor) -> Any:
        """Return the counterfactuals of `inputs[index]` as a DataFrame, or None for images."""

    def load_data(
        self, data: Any, labels: Any = None, preprocessing: Preprocessing | None = None
    ) -> Split:
        """Return a caller's training data, with integer `labels` [N] if it has any."""
        data = load_split(data, labels, lambda inputs: self.load_inputs(inputs, preprocessing))
        require(
            data.shape == self.shape and len(data),
            f"data has {len(data)} inputs of {format_shape(data.shape)}: "
            f"give {format_shape(self.shape)}",
        )
        return data

    def load_inputs(
        self, inputs: Any, preprocessing: Preprocessing | None, is_cropped: bool = False
    ) -> ImageBatch:
        """Return a caller's inputs, with the names and originals of any files among them."""
        return ImageBatch(self.encode(inputs))

    def require_images(self, feature: str) -> None:
        require(self.has_pixels, f"{feature} is for images, not a table: see result.rows")

    def create_adapter(
        self,
        model: Model,
        device: torch.device,
        contract: OutputContract | None = None,
        batch_size: int | None = None,
    ) -> ModelAdapter:
        """Return an adapter for `model`, or `model` if it already is one."""
        if isinstance(model, ModelAdapter):
            return model
        module = as_module(model, self.convert_inputs)
        return ModelAdapter(module, self.shape, device, contract, batch_size, self.error_hint)
