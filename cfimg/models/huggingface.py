"""Loading Hugging Face image classifiers from the hub or a directory, without remote code."""

import importlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from cfimg.data.preprocessing import Preprocessing
from cfimg.data.resize_crop import ResizeCropSpec
from cfimg.data.sources import get_finding_classes
from cfimg.errors import CfimgError, require, summarize_error
from cfimg.models.contract import OutputContract
from cfimg.models.pretrained import freeze_model, get_imagenet_synonyms
from cfimg.models.source import ModelSource

_TASKS = {
    "single_label_classification": "multiclass",
    "multi_label_classification": "multilabel",
    "regression": "regression",
}
_IMAGENET_SIGNATURE = (1000, "tench, Tinca tinca")  # class count and first label
_MIN_UNCROPPED_SIZE = 384  # ConvNeXt's processor, which ResNets use too, crops only below this size
_PIXEL_TOLERANCE = 1 / 255  # mean difference between two implementations of one filter


def create_huggingface_source(name: str) -> ModelSource:
    config = _load_pretrained("AutoConfig", name)
    source = parse_huggingface_config(partial(_load_classifier, name), name, config)
    return replace(source, output="logits")


def parse_huggingface_config(
    load: Callable[[], nn.Module], name: str | None, config: Any
) -> ModelSource:
    """Return the metadata in `config`, and with a `name` also those of its image processor."""
    labels = [str(config.id2label[index]) for index in sorted(config.id2label)]
    task = _TASKS.get(getattr(config, "problem_type", None) or "")
    # With one label and no problem type, Hugging Face's own pipeline applies a sigmoid.
    if len(labels) == 1 and task != "regression":
        task, labels = "binary", get_finding_classes(labels[0])
    synonyms = [list(dict.fromkeys([*label.split(", "), label])) for label in labels]
    if (len(labels), labels[0]) == _IMAGENET_SIGNATURE:
        synonyms = get_imagenet_synonyms()
    base_source = ModelSource(load, synonyms=synonyms, contract=OutputContract(task, "logits"))
    if name is None:
        return base_source
    # If the processor cannot be reproduced, the user must specify the preprocessing.
    with suppress(CfimgError, AttributeError, KeyError, TypeError):
        processor = _load_pretrained("AutoImageProcessor", name)
        mean, std = ([0.0], [1.0])
        if processor.do_normalize:
            mean, std = (np.ravel(v).tolist() for v in (processor.image_mean, processor.image_std))
        preprocessing = _convert_processor(processor)
        if _matches_processor(preprocessing, mean, std, processor):
            return replace(base_source, mean=mean, std=std, preprocessing=preprocessing)
    return base_source


def _load_classifier(name: str) -> nn.Module:
    options = {"dtype": torch.float32, "weights_only": True, "output_loading_info": True}
    model, loading_info = _load_pretrained("AutoModelForImageClassification", name, **options)
    require(
        not loading_info["missing_keys"],
        f"{name} has no weights for {min(loading_info['missing_keys'], default='')}, "
        "so its scores would be random: name a model that was trained to classify images",
    )
    return freeze_model(model)


def _load_pretrained(class_name: str, name: str, **options: Any) -> Any:
    """Call `transformers.<class_name>.from_pretrained` without logging, trying the cache first."""
    try:
        transformers = importlib.import_module("transformers")
    except ImportError as error:
        raise CfimgError(
            f"{name} is read as a Hugging Face model: pip install 'cfimg[huggingface]'"
        ) from error
    logging = transformers.logging
    level, has_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    from_pretrained = partial(
        getattr(transformers, class_name).from_pretrained, name, trust_remote_code=False
    )
    try:
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        with suppress(OSError):
            return from_pretrained(local_files_only=True, **options)
        if has_progress_bar:
            logging.enable_progress_bar()
        return from_pretrained(**options)
    except Exception as error:  # the hub's client raises many exception types
        raise CfimgError(
            f"cannot load {name} as a Hugging Face image classifier ({summarize_error(error)}): "
            "check the name and the network"
        ) from error
    finally:
        logging.set_verbosity(level)
        if has_progress_bar:
            logging.enable_progress_bar()


def _convert_processor(processor: Any) -> Preprocessing:
    side = processor.size.get("shortest_edge")
    size = scaled = [side, side] if side else [processor.size["height"], processor.size["width"]]
    mode = "center" if side else "squash"
    if getattr(processor, "do_center_crop", False):
        size = [processor.crop_size["height"], processor.crop_size["width"]]
    if crop_fraction := getattr(processor, "crop_pct", None):
        if size[0] < _MIN_UNCROPPED_SIZE:
            scaled = [int(length / crop_fraction) for length in scaled]
        else:
            mode = "squash"
    return Preprocessing(
        (3, *size),
        resize=True,
        interpolation=Image.Resampling(processor.resample).name.lower(),
        framing=ResizeCropSpec(scaled, mode, round_down=True),
        legacy=False,
    )


def _matches_processor(preprocessing: Preprocessing, mean: Any, std: Any, processor: Any) -> bool:
    """Return whether the settings reproduce `processor`'s pixels. It may have extra steps."""
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(75, 101, 3), dtype="u1"))
    mean, std = (np.reshape(values, (-1, 1, 1)) for values in (mean, std))
    expected = np.asarray(processor(image)["pixel_values"][0]) * std + mean
    actual = preprocessing.apply(image, "") / 255
    return actual.shape == expected.shape and np.abs(actual - expected).mean() < _PIXEL_TOLERANCE
