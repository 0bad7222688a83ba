"""Load the model that a command explains, from --checkpoint or --model."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from cfimg import checkpoints
from cfimg.checkpoints import Checkpoint
from cfimg.cli.runs import ResourceCache
from cfimg.data.preprocessing import Preprocessing
from cfimg.domains.images import ImageDomain
from cfimg.errors import require
from cfimg.models.adapter import ModelAdapter
from cfimg.models.classes import group_classes, infer_class_groups
from cfimg.models.loading import LoadedModel, is_factory, load_model
from cfimg.options import GenerateOptions
from cfimg.options.models import ModelOptions
from cfimg.priors.prior import Prior
from cfimg.runtime.files import hash_files, hash_json
from cfimg.runtime.hashing import hash_weights
from cfimg.runtime.imports import hash_user_code


@dataclass(frozen=True)
class ModelBundle:
    """A model with its adapter for the run's device, its preprocessing and its prior.

    Attributes:
        content_hash: Hash of the weights and of any user code that builds the model.
        checkpoint: None if the model comes from --model.
    """

    title: str
    model: LoadedModel
    adapter: ModelAdapter
    preprocessing: Preprocessing
    prior: Prior
    content_hash: str
    checkpoint: Checkpoint | None = None

    @property
    def classes(self) -> list[str]:
        return self.model.get_class_names(self.adapter)

    @property
    def class_synonyms(self) -> list[list[str]]:
        """All names of each class."""
        return self.model.synonyms or [[name] for name in self.classes]


def load_model_bundle(
    options: GenerateOptions, resources: ResourceCache, device: torch.device
) -> ModelBundle:
    model_options = ModelOptions.from_dict(vars(options))
    if options.model is not None:
        require(options.images, "--model requires --images")
        checkpoint_options = ("checkpoint", "factory", "resize", "realism")
        options.raise_if_set(
            (k for k in checkpoint_options if k in options.get_non_default_names()), "with --model"
        )
        return _load_named_model(options.model, options, device)
    options.raise_if_set(
        model_options.get_non_default_names(), "on a checkpoint, which stores this setting"
    )
    name = options.checkpoint or "fashion-mnist"
    checkpoint = resources.load_checkpoint(name, options.factory)
    if options.factory and not checkpoint.model.spec.uses_factory:
        options.raise_if_set(["factory"], "on a checkpoint that runs no user code")
    preprocessing = replace(
        checkpoint.preprocessing, resize=options.resize or checkpoint.preprocessing.resize
    )
    model = replace(load_model(checkpoint.model, ModelOptions()), preprocessing=preprocessing)
    adapter = model.get_adapter(checkpoint.prior.domain, device, options.batch_size)
    manifest_hash = hash_files([checkpoints.find_checkpoint(name) / checkpoints.MANIFEST])
    content_hash = hash_json(manifest_hash, options.factory and hash_user_code(options.factory))
    return ModelBundle(
        Path(name).resolve().name,
        model,
        adapter,
        preprocessing,
        checkpoint.prior,
        content_hash,
        checkpoint,
    )


def _load_named_model(name: str, options: GenerateOptions, device: torch.device) -> ModelBundle:
    model = load_model(name, ModelOptions.from_dict(vars(options)))
    if groups := infer_class_groups([options.target, options.source], model.synonyms or []):
        synonyms, contract = group_classes(groups, model.synonyms or [], model.contract)
        model = replace(model, synonyms=synonyms, contract=contract)
    assert model.preprocessing
    prior = Prior(ImageDomain(model.preprocessing.shape))
    with model.get_adapter(prior.domain, device, options.batch_size) as adapter:
        # Hashing the outputs also covers weights in closures and externally loaded settings.
        probe = torch.rand(2, *prior.shape, generator=torch.Generator().manual_seed(0))
        outputs = [f"{norm:.4g}" for norm in adapter.compute_outputs(probe).norm(dim=1).tolist()]
    code_hash = hash_user_code(name) if is_factory(name) else hash_files([Path(name).expanduser()])
    content_hash = hash_json(
        hash_weights(adapter.model), code_hash, outputs, repr(model.preprocessing)
    )
    return ModelBundle(
        Path(name.replace(":", "-")).name, model, adapter, model.preprocessing, prior, content_hash
    )
