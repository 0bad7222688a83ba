"""Fitting prior components. train.py and the Python API both call `add_part`."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from cfimg.calibration import measure_calibration
from cfimg.data.image_inputs import load_images
from cfimg.data.regression import assign_bins
from cfimg.data.splits import Split
from cfimg.data.streams import load_split
from cfimg.domains.columns import is_dataframe
from cfimg.domains.images import ImageDomain
from cfimg.errors import require
from cfimg.models.adapter import ModelAdapter
from cfimg.models.black_box import Model
from cfimg.models.contract import OutputContract
from cfimg.options import Options
from cfimg.priors.fitting import get_rows_per_chunk
from cfimg.priors.prior import CALIBRATION_PART, Prior
from cfimg.registry import PARTS, PartSpec, find_spec
from cfimg.runtime.devices import choose_device, fork_rng_state, seed_generators
from cfimg.runtime.limits import MIN_CLASS_IMAGES
from cfimg.runtime.torch_state import strict_float32_mode, use_default_tensor_type
from cfimg.training.batches import create_batch_loader
from cfimg.training.job import Job


class FitJob(Job):
    """A `Job` that implements `FitContext`."""

    def train_module(
        self,
        name: str,
        network: nn.Module,
        loss: Callable[[Tensor, Tensor], Tensor],
        data: Split,
        options: Any,
        create_optimizer: Callable[[int], Any] | None = None,
    ) -> None:
        from cfimg.training.loop import fit_module
        from cfimg.training.loss_module import LossModule  # Lightning takes seconds to import

        loader = create_batch_loader(data, options.batch_size, self.seed, self.distributed)
        steps = getattr(options, "steps", None) or options.epochs * len(loader)
        module = LossModule(network, loss, options.lr, create_optimizer, steps)
        fit_module(self, name, module, -(-steps // len(loader)), loader, steps=steps)


def add_part(prior: Prior, spec: PartSpec, data: Split, options: Options, job: Job) -> Prior:
    """Return `prior` with the component `spec` added. `options` must be resolved."""

    data = _unlabel_rare_classes(data)

    def fit() -> dict[str, Tensor]:
        with fork_rng_state(job.device), strict_float32_mode(job.device), torch.enable_grad():
            seed_generators(job.seed, job.device)
            tensors = spec.load().fit(data, prior, options, FitJob(**vars(job)))
            return {name: tensor.detach().cpu() for name, tensor in tensors.items()}

    return prior.with_part(spec.name, job.run_cached(spec.name, fit))


def _unlabel_rare_classes(data: Split) -> Split:
    """Set the labels of classes with few images to −1, since their mean would leak those images."""
    _, inverse, counts = data.labels.unique(return_inverse=True, return_counts=True)
    return replace(data, labels=data.labels.masked_fill(counts[inverse] < MIN_CLASS_IMAGES, -1))


def fit_part(
    prior: Prior | None, name: str, images: Any, labels: Any = None, **options: Any
) -> Prior:
    """Return `prior`, or a new prior, with the registered component `name` added.

    The arguments are those of `fit_prior`. `options` also accepts the component's options.
    """
    return _fit_parts(prior, [name], images, labels, **options)


def fit_prior(images: Any, labels: Any = None, **options: Any) -> Prior:
    """Fit the Gaussians in streaming passes, with memory use independent of the image count.

    Args:
        images: [N, C, H, W], float in [0, 1] or uint8; or files; or a Dataset or DataLoader of
            images or (image, label) pairs.
            All but a uint8 tensor are read once, into a temporary file.
        labels: A class index for each image, which adds the class Gaussians. With
            `task="regression"`, a number for each image, whose quantile bins are the classes.
        options: `model`, whose default threshold is calibrated on the images and whose predictions
            replace missing labels; its `task`, `output_type` and `finding`; `seed`; `device`; and
            those of `PriorOptions`, such as `rank`.
    """
    return _fit_parts(None, ["gaussian", "deviations", "classes"], images, labels, **options)


def fit_vae(prior: Prior, images: Any, **options: Any) -> Prior:
    """Train a VAE, and return the prior with it added, for the methods vae and vae-joint.

    Args:
        images: as for `fit_prior` or `fit_table`.
        options: `seed`, `device`, and those of `VAEOptions`, such as `epochs` and `latent`.
    """
    return _fit_parts(prior, ["vae", "latent"], images, **options)


def fit_denoiser(prior: Prior | None, images: Any, labels: Any = None, **options: Any) -> Prior:
    """Train a denoiser, and return the prior, or a new one, with it added, for method diffusion.

    Args:
        images, labels: as for `fit_prior`. Without labels it makes far smaller changes.
        options: `model`, `seed`, `device`, and those of `DenoiserOptions`, such as `steps`.
    """
    return _fit_parts(prior, ["denoiser"], images, labels, **options)


@use_default_tensor_type()
def _fit_parts(
    prior: Prior | None,
    names: list[str],
    images: Any,
    labels: Any = None,
    *,
    model: Model = None,
    seed: int = 0,
    device: str | torch.device = "auto",
    **options: Any,
) -> Prior:
    """Fit the components `names` in order. `options` apply to the first."""
    specs = [find_spec("part", PARTS, name) for name in names]
    job = Job(choose_device(device), seed)
    contract = OutputContract(
        *(options.pop(key, None) for key in ("task", "output_type", "finding"))
    )
    settings = [specs[0].options.from_dict_strict(options), *(spec.options() for spec in specs[1:])]
    if prior is None:
        require(
            not is_dataframe(images), "the images are a DataFrame: fit a table with cfimg.fit_table"
        )
        images = load_split(images, None, lambda batch: load_images(batch, None, None))
        prior = Prior(ImageDomain(images.shape))
    data = prior.domain.load_data(images)
    adapter = None if model is None else prior.domain.create_adapter(model, job.device, contract)
    is_regression = (adapter.contract if adapter else contract).is_regression
    if labels is not None and is_regression:
        labels = assign_bins(torch.as_tensor(labels).detach().cpu().double().flatten())
    data = prior.domain.load_data(data, labels)
    if adapter is not None:
        with adapter:
            prior = prior.with_part(CALIBRATION_PART, measure_calibration(adapter, data))
            data = _label_with_predictions(data, adapter) if labels is None else data
    for spec, part_options in zip(specs, settings, strict=True):
        resolved = spec.load().resolve_options(part_options, data, prior.domain, job.device)
        prior = add_part(prior, spec, data, resolved, job)
    return prior


def _label_with_predictions(data: Split, model: ModelAdapter) -> Split:
    """Return `data` labeled with the predicted classes, or the bins of the predicted values."""
    chunks = data.get_chunks(get_rows_per_chunk(math.prod(data.shape)))
    outputs = (model.compute_outputs(chunk.images).cpu() for chunk in chunks)
    if model.contract.is_regression:
        return replace(data, labels=assign_bins(torch.cat([*outputs])[:, 0]))
    return replace(data, labels=torch.cat([logits.argmax(1) for logits in outputs]))
