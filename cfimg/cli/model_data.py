"""The real images that --data gives a --model, decoded and calibrated once."""

import json
import math
from dataclasses import replace
from pathlib import Path

import torch

from cfimg.calibration import MIN_CALIBRATION_IMAGES, measure_calibration
from cfimg.cli.model_bundle import ModelBundle
from cfimg.data.decoding import decode_source
from cfimg.data.image_files import find_images
from cfimg.data.sources import SampleRecord, create_file_source
from cfimg.data.splits import Split
from cfimg.errors import require
from cfimg.models.adapter import ModelAdapter
from cfimg.priors.prior import Tensors
from cfimg.runtime.files import get_cache_root, hash_json, read_json_if_intact, write_atomically


def load_model_data(path: str, bundle: ModelBundle) -> tuple[Split, list[str]]:
    """Return the readable images under `path`, without labels, and the errors of the others."""
    names = [*map(str, find_images([path]))]
    source = create_file_source(Path(path).expanduser().resolve(), [*map(SampleRecord, names)])
    images, errors, _ = decode_source(source, bundle.preprocessing)
    readable = [index for index in range(len(names)) if index not in errors]
    require(readable, f"--data has no readable image; first error: {errors.get(0)}")
    data = replace(Split.from_tensors(images), names=names)
    return data.select(torch.tensor(readable)), [*errors.values()]


def load_calibration(model_hash: str, model: ModelAdapter, data: Split) -> Tensors:
    """Return the model's calibration on `data`, from the cache if it was measured before."""
    key = hash_json(model_hash, repr(model.contract), data.digest)
    path = get_cache_root() / f"calibration-{key}.json"
    if len(data) < MIN_CALIBRATION_IMAGES:
        margins = [math.nan] * model.class_count
    elif not (margins := read_json_if_intact(path)):
        margins = measure_calibration(model, data)["margins"].tolist()
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        write_atomically(path, json.dumps(margins).encode())
    return {"margins": torch.tensor(margins), "probe_outputs": model.probe_outputs}
