"""Loading a model as a module on [0, 1] inputs, with its preprocessing and class names."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from cfimg.data.class_names import read_classes
from cfimg.data.pixels import Shape
from cfimg.data.preprocessing import Preprocessing
from cfimg.data.resize_crop import ResizeCropSpec
from cfimg.errors import CfimgError, require
from cfimg.models.adapter import ModelAdapter
from cfimg.models.black_box import BlackBox, Model, as_function, as_module
from cfimg.models.calling import ModelForwardError, find_call_config
from cfimg.models.classes import resolve_classes
from cfimg.models.contract import OutputContract
from cfimg.models.files import create_export_source
from cfimg.models.huggingface import create_huggingface_source, parse_huggingface_config
from cfimg.models.networks import Network, call_factory
from cfimg.models.outputs import get_entry
from cfimg.models.pretrained import create_timm_source, create_torchvision_source, parse_timm_config
from cfimg.models.source import ModelSource, get_display_names
from cfimg.options.models import IMAGENET_MEAN, IMAGENET_STD, ModelOptions
from cfimg.runtime.limits import check_image_size
from cfimg.runtime.torch_state import strict_float32_mode

_FILE_SUFFIXES = (".pt", ".pt2", ".pth", ".ts", ".jit", ".ckpt", ".bin", ".safetensors", ".onnx")
_NORMALIZATIONS = {"imagenet": (IMAGENET_MEAN, IMAGENET_STD), "none": ([0.0], [1.0])}
_MODEL_LIBRARIES = {"timm", "torchvision", "transformers"}
_RESIZE_OPTIONS = ("size", "crop", "interpolation")


@dataclass(frozen=True)
class LoadedModel:
    """A model that is ready to explain.

    Attributes:
        module: Takes [N, C, H, W] in [0, 1], and includes any normalization.
        preprocessing: Converts an image file to that input. None if unknown.
        synonyms: All names of each class, a unique short name first. For a multi-label model
            the classes are the absence and presence of its finding.
        label_names: The names of all outputs of a model with a finding, if known.
        contract: The output semantics that the options and the metadata declare.
        input_range: A description of the inputs that the user's model receives.
    """

    module: Model
    preprocessing: Preprocessing | None = None
    synonyms: list[list[str]] | None = None
    contract: OutputContract = field(default_factory=OutputContract)
    input_range: str = field(default="[0, 1]", compare=False)
    label_names: list[str] | None = None
    _adapters: dict[Any, ModelAdapter] = field(default_factory=dict, repr=False, compare=False)

    @property
    def classes(self) -> list[str] | None:
        return [names[0] for names in self.synonyms] if self.synonyms else None

    @property
    def is_adapted(self) -> bool:
        return bool(self._adapters)

    def get_adapter(
        self, domain: Any, device: torch.device, batch_size: int | None = None
    ) -> ModelAdapter:
        """Return the model's adapter for a `Domain`. It is rebuilt if the weights have changed."""
        adapter = self._adapters.get(key := (domain.shape, device))
        if adapter and batch_size in (None, adapter.initial_batch_size) and not adapter.is_stale():
            return adapter
        self._adapters.clear()
        self._adapters[key] = domain.create_adapter(self.module, device, self.contract, batch_size)
        return self._adapters[key]

    def get_class_names(self, adapter: ModelAdapter) -> list[str]:
        """Return each class's short name or, if there are none, its index."""
        return (self.classes or [*map(str, range(adapter.class_count))])[: adapter.class_count]

    def format_description(self, adapter: ModelAdapter) -> str:
        outputs = adapter.contract.format_description()
        return f"Model outputs: {outputs}. Model inputs: {self.input_range}."


class NormalizedModel(nn.Module):
    """Normalizes a model's input, and selects the scores from its output."""

    mean: Tensor
    std: Tensor

    def __init__(self, body: Model, source: ModelSource) -> None:
        super().__init__()
        self.body = body if isinstance(body, nn.Module) else as_function(body)
        self.output, self.output_contract, self.training = source.output, source.contract, False
        self.preprocessing, self.synonyms = source.preprocessing, source.synonyms
        device = next((parameter.device for parameter in self.parameters()), None)
        for name, values in (("mean", source.mean or [0.0]), ("std", source.std or [1.0])):
            tensor = torch.tensor(values, device=device).view(-1, 1, 1)
            self.register_buffer(name, tensor, persistent=False)
        self.description = f"normalized by mean {source.mean} and std {source.std}"
        self.normalizes = bool(self.mean.any() or (self.std != 1).any())

    def train(self, mode: bool = True) -> Self:
        """Do nothing: the body's mode belongs to the user, or is fixed by torch.export."""
        return self

    def forward(self, inputs: Any) -> Any:
        if self.normalizes:
            inputs = (inputs - self.mean.to(inputs.device)) / self.std.to(inputs.device)
        return get_entry(self.body(inputs), self.output)


def load_model(
    model: Model | str | Path, options: ModelOptions, needs_preprocessing: bool = True
) -> LoadedModel:
    """Load a model by its name or its file, or wrap a module or a function without changing it.

    `needs_preprocessing` is False where the inputs have the model's size already.
    """
    if isinstance(model, LoadedModel):
        return model
    is_named = isinstance(model, str | Path)
    for name in _RESIZE_OPTIONS:
        if getattr(options, name) and not needs_preprocessing:
            raise CfimgError(f"{name} has no effect on inputs that are not scaled: omit it")
    source = _get_source_by_name(model, options) if is_named else _get_module_source(model, options)
    mean, std = _NORMALIZATIONS.get(str(options.normalise), (options.mean, options.std))
    output = options.output or source.output
    source = replace(source, mean=mean or source.mean, std=std or source.std, output=output)
    if is_named:
        _require_preprocessing(str(model), source, options, needs_preprocessing)
    require(
        is_named
        or source.mean
        or not _get_defining_packages(_unwrap_model(model)) & _MODEL_LIBRARIES,
        "a timm, torchvision or Hugging Face module seldom takes [0, 1]: give normalise='own' for "
        "its own settings, or else 'imagenet', (mean, std) or 'none'",
    )
    has_known_channels = source.preprocessing or source.shape or len(source.mean) == 3
    preprocessing = _resolve_preprocessing(source, options)
    source = replace(source, synonyms=_resolve_synonyms(source, options))
    module = source.load()
    if preprocessing and not has_known_channels and not _accepts_shape(module, preprocessing.shape):
        gray_shape = (1, *preprocessing.shape[1:])
        if _accepts_shape(module, gray_shape):
            preprocessing = replace(preprocessing, shape=gray_shape)
    source = replace(source, preprocessing=preprocessing)
    input_range = "[0, 1]" + ", normalized inside the checkpoint" * isinstance(module, Network)
    if source.mean or output:
        wrapper = NormalizedModel(module, source)
        module = wrapper if isinstance(module, nn.Module) else BlackBox(wrapper)
    if isinstance(wrapper := _unwrap_model(module), NormalizedModel) and wrapper.normalizes:
        input_range += f", {wrapper.description}"
    synonyms, contract = resolve_classes(source, options)
    has_labels = source.synonyms and contract.label_index is not None
    label_names = get_display_names(source.synonyms or []) if has_labels else None
    return LoadedModel(module, preprocessing, synonyms, contract, input_range, label_names)


def is_factory(name: str) -> bool:
    """Return whether a model's name has the form `module:factory` or `file.py:factory`."""
    return bool(re.fullmatch(r".+:[\w.]+", name)) and not Path(name).expanduser().exists()


def _get_source_by_name(name_or_path: Any, options: ModelOptions) -> ModelSource:
    name, path = str(name_or_path), Path(name_or_path).expanduser()
    if isinstance(name_or_path, str) and not name.endswith(_FILE_SUFFIXES):
        if name.startswith("timm/"):
            return create_timm_source(name)
        if name.startswith("torchvision/"):
            return create_torchvision_source(name)
        if is_factory(name):
            return _get_module_source(call_factory(name), options)
        if not path.exists():
            require(
                re.fullmatch(r"\w[\w.-]*/[\w.-]+", name),
                f"there is no model {name!r}: give timm/NAME, torchvision/NAME, a Hugging Face "
                "OWNER/NAME or directory, a torch.export file, or module:factory",
            )
            return create_huggingface_source(name)
    if not path.is_dir():
        return create_export_source(path)
    require(
        (path / "config.json").is_file(),
        f"{path} has no config.json, so it is not a Hugging Face model: pass the model file, "
        "or open a checkpoint with --checkpoint or cfimg.load",
    )
    return create_huggingface_source(str(path))


def _get_module_source(model: Any, options: ModelOptions) -> ModelSource:
    """Return a module's or function's metadata. Its preprocessing is read only on request."""
    unwrapped, source = _unwrap_model(model), ModelSource(lambda: model)
    if isinstance(unwrapped, NormalizedModel):
        require(
            not (unwrapped.normalizes and (options.normalise or options.mean)),
            "the model normalizes its input already: omit normalise",
        )
    if isinstance(unwrapped, NormalizedModel) or (
        isinstance(unwrapped, Network) and not options.normalise
    ):
        metadata = {"preprocessing": unwrapped.preprocessing, "synonyms": unwrapped.synonyms}
        return replace(source, contract=unwrapped.output_contract, **metadata)  # type: ignore[arg-type]
    is_huggingface = "transformers" in _get_defining_packages(unwrapped)
    if is_huggingface and hasattr(getattr(unwrapped, "config", None), "id2label"):
        name = unwrapped.name_or_path if options.normalise == "own" else None
        source = parse_huggingface_config(lambda: model, name, unwrapped.config)
    elif config := getattr(unwrapped, "pretrained_cfg", None):
        has_new_head = unwrapped.num_classes != config.get("num_classes")
        head = {"num_classes": unwrapped.num_classes, "has_new_head": has_new_head}
        source = parse_timm_config(lambda: model, config | head)
    if options.normalise == "own":
        require(
            source.mean,
            "normalise='own', but the model has no normalization metadata: "
            "give normalise=(mean, std)",
        )
        return source
    # Its head may have been replaced or wrapped, so use class names only if the user stored them.
    has_label_names = "label_names" in getattr(unwrapped, "pretrained_cfg", ())
    synonyms = source.synonyms if has_label_names else None
    contract = replace(source.contract, output_type=None)
    return ModelSource(source.load, synonyms=synonyms, contract=contract)


def _unwrap_model(model: Any) -> Any:
    """Return `model` without BlackBox, data-parallel and torch.compile wrappers."""
    if isinstance(model, BlackBox):
        return model.function
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrap_model(model.module)
    return _unwrap_model(model._orig_mod) if hasattr(model, "_orig_mod") else model  # torch.compile


def _get_defining_packages(model: Any) -> set[str]:
    """Return the top-level packages that define the class of `model` and its bases."""
    return {base.__module__.partition(".")[0] for base in type(model).__mro__}


def _require_preprocessing(
    name: str, source: ModelSource, options: ModelOptions, needs_preprocessing: bool
) -> None:
    lacks_preprocessing = needs_preprocessing and not source.preprocessing
    missing = {
        "normalise (imagenet, none, or mean and std)": not source.mean,
        "size (such as 224)": lacks_preprocessing and not (options.size or source.shape),
        "crop (such as 0.875, or none)": lacks_preprocessing and not options.crop,
    }
    missing_options = [option for option, is_missing in missing.items() if is_missing]
    require(
        not missing_options,
        f"{name} has no preprocessing metadata: give {' and '.join(missing_options)}",
    )


def _resolve_preprocessing(source: ModelSource, options: ModelOptions) -> Preprocessing | None:
    """Return `source.preprocessing` with size, crop and interpolation overridden by `options`."""
    preprocessing = source.preprocessing
    if preprocessing is None:
        if not any(getattr(options, name) for name in _RESIZE_OPTIONS):
            return None
        require(options.size or source.shape, "the model has no input size metadata: give size too")
        preprocessing = Preprocessing(source.shape or (3, 0, 0), resize=True, legacy=False)
    default_size, framing = preprocessing.shape[1:], preprocessing.framing
    size = (options.size[0], options.size[-1]) if options.size else default_size
    check_image_size(*size)
    if options.crop == "none":
        preprocessing, framing = replace(preprocessing, crop=None), None
    elif options.crop:
        scaled = ResizeCropSpec.from_crop_fraction(size, float(options.crop), "center").scaled
        preprocessing = replace(preprocessing, crop=float(options.crop))
        framing = replace(framing, scaled=scaled) if framing else ResizeCropSpec(scaled)
    elif framing:
        sides = zip(framing.scaled, size, default_size, strict=True)
        framing = replace(framing, scaled=[side * new // old for side, new, old in sides])
    interpolation = options.interpolation or preprocessing.interpolation
    shape = (preprocessing.shape[0], *size)
    return replace(preprocessing, shape=shape, framing=framing, interpolation=interpolation)


def _resolve_synonyms(source: ModelSource, options: ModelOptions) -> list[list[str]] | None:
    if not options.classes:
        return source.synonyms
    names = read_classes(options.classes)
    count = len(source.synonyms or names)
    require(len(names) == count, f"classes has {len(names)} names: give all {count} of the model's")
    return [[name] for name in names]


def _accepts_shape(model: Model, shape: Shape) -> bool:
    try:
        with strict_float32_mode(cpu := torch.device("cpu")):
            find_call_config(as_module(model), torch.zeros(2, *shape), cpu, None, "")
    except CfimgError as error:
        return not isinstance(error, ModelForwardError)
    return True
