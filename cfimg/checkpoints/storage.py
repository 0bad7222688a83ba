"""A checkpoint is a directory: checkpoint.json, and one safetensors file for each part.

Part files are named by their SHA-256 and written first; checkpoint.json is then replaced
atomically. An interrupted write therefore leaves either the old or the new checkpoint intact.
"""

import hashlib
import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from cfimg.checkpoints.checkpoint import Checkpoint
from cfimg.data.preprocessing import Preprocessing
from cfimg.data.splits import Split
from cfimg.domains.images import ImageDomain
from cfimg.errors import CfimgError, require
from cfimg.migrations import migrate_checkpoint_manifest
from cfimg.models.networks import Network, NetworkSpec, get_validation_score
from cfimg.priors.prior import CALIBRATION_PART, Prior
from cfimg.runtime.files import get_bundled_path
from cfimg.runtime.outputs import OutputDirectory
from cfimg.runtime.torch_state import use_default_tensor_type

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
_NETWORKS = ("classifier", "oracle")
_PLAIN_FIELDS = ("data_digest", "defaults", "metrics", "config")


def get_checkpoint_directory(path: Path, overwrite: bool) -> OutputDirectory:
    """Return the output directory. Locking raises if it has a checkpoint, unless `overwrite`."""
    return OutputDirectory(path, "train", names=[MANIFEST], overwrite=overwrite)


def save(checkpoint: Checkpoint, directory: str | Path, overwrite: bool = False) -> None:
    """Write a checkpoint. Files that cfimg did not write are left unchanged."""
    output_directory = get_checkpoint_directory(Path(directory), overwrite)
    with output_directory.acquire_lock():
        write_checkpoint(checkpoint, output_directory)


def write_checkpoint(checkpoint: Checkpoint, directory: OutputDirectory) -> None:
    """Write a checkpoint. The caller must hold the lock of `directory`."""
    prior, samples = checkpoint.prior, checkpoint.samples
    networks = {name: network for name in _NETWORKS if (network := getattr(checkpoint, name))}
    parts = {name: network.state_dict() for name, network in networks.items()}
    parts |= prior.tensors
    parts["samples"] = {key: getattr(samples, key) for key in ("images", "labels", "positions")}
    contents = {name: serialize_tensors(tensors) for name, tensors in parts.items()}
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    preprocessing = asdict(checkpoint.preprocessing)
    manifest = {
        "format_version": FORMAT_VERSION,
        "classes": checkpoint.classes,
        "image_shape": preprocessing.pop("shape"),
        "preprocessing": preprocessing,
        "networks": {name: asdict(network.spec) for name, network in networks.items()},
        "sha256": digests,
        "credit": checkpoint.attribution,
        **{key: getattr(checkpoint, key) for key in _PLAIN_FIELDS},
        "runner_up": checkpoint.fallback_defaults,
    }
    files = {get_part_filename(name, digests[name]): content for name, content in contents.items()}
    files[MANIFEST] = (json.dumps(manifest, indent=2) + "\n").encode()
    directory.write_files(files)
    directory.commit_run(keep=files)


@use_default_tensor_type()
def load(name: str | Path, factory: str | None = None) -> Checkpoint:
    """Load a checkpoint. It never runs code that the caller has not named.

    Args:
        name: A directory that train.py wrote, or a bundled checkpoint: "mnist" or "fashion-mnist".
        factory: The `module:factory` that builds the classifier, if it was trained with one.
    """
    directory = find_checkpoint(name)
    try:
        manifest = json.loads((directory / MANIFEST).read_bytes())
        version = manifest["format_version"]
        require(
            version == FORMAT_VERSION,
            f"{directory} has format version {version}, and this cfimg reads {FORMAT_VERSION}: "
            "upgrade cfimg",
        )
        # Building a network samples random weights, which must not advance the caller's generator.
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            return _build_checkpoint(directory, migrate_checkpoint_manifest(manifest), factory)
    except CfimgError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise _create_corruption_error(
            directory, f"{MANIFEST} is not readable or does not fit the tensors"
        ) from error


def find_checkpoint(name: str | Path) -> Path:
    """Return a checkpoint's directory. A local one takes precedence over a bundled one."""
    bundled = {
        path.parent.name: path.parent
        for path in get_bundled_path("checkpoints").glob(f"*/{MANIFEST}")
    }
    directory = Path(name).expanduser()
    if (directory / MANIFEST).is_file():
        return directory
    if str(name) in bundled:
        return bundled[str(name)]
    cause = (
        f"{directory} has no {MANIFEST}" if directory.exists() else f"there is no checkpoint {name}"
    )
    raise CfimgError(
        f"{cause}: give a folder that train.py finished, or one of {', '.join(sorted(bundled))}"
    )


def _build_checkpoint(directory: Path, manifest: dict[str, Any], factory: str | None) -> Checkpoint:
    parts = {
        name: _read_part(directory, name, digest) for name, digest in manifest["sha256"].items()
    }
    shape, classes = tuple(manifest["image_shape"]), [str(name) for name in manifest["classes"]]
    samples = Split.from_tensors(**parts["samples"])
    if samples.shape != shape:
        raise ValueError("image_shape is not that of the samples")

    preprocessing = Preprocessing(shape, **manifest["preprocessing"])
    networks: dict[str, Network | None] = dict.fromkeys(_NETWORKS)
    for name, spec_fields in manifest["networks"].items():
        spec = NetworkSpec(**spec_fields)
        class_count = 2 if spec.outputs == 1 or spec.finding is not None else spec.outputs
        if spec.label_std is None and len(classes) != class_count:
            raise ValueError("the classes are not the network's")
        if spec.uses_factory:
            if factory is None:
                raise CfimgError(
                    f"{directory} is built by the code {spec.architecture}: if you trust it, pass "
                    f"--factory {spec.architecture} (factory= in Python)"
                )
            spec = replace(spec, architecture=factory)
            require(spec.uses_factory, f"factory must be module:factory, got {factory!r}")
        networks[name] = network = Network(spec, shape).eval().requires_grad_(False)
        network.load_state_dict(parts[name])
        network.preprocessing = preprocessing
        network.synonyms = [[label] for label in classes] if spec.label_std is None else None
        network.accuracy = get_validation_score(manifest["metrics"].get(name, {}))

    prior_parts = {
        name: tensors for name, tensors in parts.items() if name not in (*_NETWORKS, "samples")
    }
    checkpoint = Checkpoint(
        classifier=networks["classifier"],
        oracle=networks["oracle"],
        prior=Prior(ImageDomain(shape), prior_parts),
        classes=classes,
        preprocessing=preprocessing,
        samples=samples,
        attribution=manifest["credit"],
        fallback_defaults=manifest["runner_up"],
        **{key: manifest[key] for key in _PLAIN_FIELDS},
    )
    if checkpoint.classifier is not None:
        # The back-reference omits the weights, which a deepcopy of the classifier would duplicate.
        calibration = prior_parts.get(CALIBRATION_PART, {})
        prior = Prior(checkpoint.prior.domain).with_part(CALIBRATION_PART, calibration)
        checkpoint.classifier.checkpoint = replace(
            checkpoint, classifier=None, oracle=None, prior=prior
        )
    return checkpoint


def get_part_filename(part: str, digest: str) -> str:
    """Return the name of the file of a part with that SHA-256."""
    return f"{part}-{digest[:8]}.safetensors"


def serialize_tensors(tensors: dict[str, Tensor]) -> bytes:
    """Return the bytes of a safetensors file. Tensors are copied, as tied weights share memory."""
    contiguous = torch.contiguous_format
    return safetensors.torch.save(
        {k: t.cpu().clone(memory_format=contiguous) for k, t in tensors.items()}
    )


def _read_part(directory: Path, part: str, digest: str) -> dict[str, Tensor]:
    path = directory / get_part_filename(part, digest)
    if path.parent != directory or not path.is_file():
        raise _create_corruption_error(directory, f"{path.name} is missing")
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != digest:
        raise _create_corruption_error(directory, f"{path.name} does not match its checksum")
    return safetensors.torch.load(content)


def _create_corruption_error(directory: Path, cause: str) -> CfimgError:
    return CfimgError(f"the checkpoint {directory} is damaged, {cause}: copy it or train it again")
