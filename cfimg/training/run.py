"""The training pipeline, from dataset splits to a saved checkpoint."""

from collections.abc import Collection
from dataclasses import replace
from functools import cache, partial
from typing import Any

from torch import Tensor

from cfimg import checkpoints
from cfimg.calibration import measure_calibration
from cfimg.checkpoints import Checkpoint
from cfimg.data.datasets import DatasetSplits
from cfimg.data.sources import format_skipped
from cfimg.data.splits import Split
from cfimg.domains.images import ImageDomain
from cfimg.errors import CfimgError, require
from cfimg.metrics.verdict import is_oracle_reliable
from cfimg.models.networks import Network, get_validation_score
from cfimg.options import NetworkOptions, TrainOptions
from cfimg.priors.prior import CALIBRATION_PART, Prior
from cfimg.registry import PARTS, Capability
from cfimg.runtime.devices import choose_device
from cfimg.runtime.distributed import DistributedContext
from cfimg.runtime.files import hash_json
from cfimg.runtime.outputs import OutputDirectory
from cfimg.tracking import Tracker
from cfimg.training.evaluation import evaluate_classifier, evaluate_regressor
from cfimg.training.job import Job
from cfimg.training.networks import create_untrained_network, predict_training_labels, train_network
from cfimg.training.parts import add_part
from cfimg.training.pretrained import get_pretrained_classes, load_pretrained_network
from cfimg.training.tuning import choose_defaults


def train(
    options: TrainOptions,
    data: DatasetSplits,
    output_directory: OutputDirectory,
    run_hash: str,
    distributed: DistributedContext,
    tracker: Tracker,
    reused: Checkpoint | None,
    reused_parts: Collection[str],
    candidates: dict[str, NetworkOptions],
) -> Checkpoint:
    """Fit the networks and the prior on the training split, and save and return the checkpoint.

    Args:
        options: Resolved options.
        run_hash: With `options`, names the hidden directory that caches finished components and
            epochs, so that only an identical run resumes from it.
        reused: The checkpoint of --keep, from which the networks and `reused_parts` are copied.
        candidates: By network name, an alternative that replaces the network if it has a higher
            balanced accuracy on validation images.
    """
    _print_data_summary(data)
    require(
        len(data.train) >= distributed.world_size,
        f"{distributed.world_size} processes cannot share {len(data.train)} training images: "
        "start fewer",
    )
    config, digest = get_stored_config(options), data.compute_train_digest()
    resume_directory = output_directory.get_resume_directory(hash_json(config, run_hash))
    job = Job(
        choose_device(distributed.select_device(options.device)),
        options.seed,
        resume_directory,
        distributed,
        tracker,
    )
    distributed.check_one_gpu_per_rank(job.device)

    is_pretrained = options.classifier.weights is not None
    defaults, fallback_defaults = (
        (reused.defaults, reused.fallback_defaults) if reused else ({}, {})
    )
    if reused:
        networks = {
            name: network for name in ("classifier", "oracle") if (network := getattr(reused, name))
        }
        classes, metrics = reused.classes, reused.metrics
        groups = ("classifier", "oracle", *(PARTS[name].option_group for name in reused_parts))
        config |= {name: reused.config[name] for name in groups if name in reused.config}
    else:
        classes = get_pretrained_classes(options) if is_pretrained else data.classes
        networks, metrics = _create_networks(options, data, job), {}
        for name, network in networks.items():
            if name == "classifier" and is_pretrained:
                metrics[name] = _evaluate_splits(network, data, classes, job)
                continue
            candidate = candidates.get(name) if len(data.validation) else None
            networks[name], metrics[name], is_candidate = _train_best(
                name, network, getattr(options, name), candidate, data, job
            )
            config[name] |= vars(candidate) if is_candidate else {}
    classifier, oracle = networks.get("classifier"), networks.get("oracle")

    @cache
    def relabel_with_predictions() -> Split:
        """Return the training split with the classifier's predictions as labels."""
        if classifier is None or options.is_regression:
            return data.train
        training_options = (
            None if is_pretrained or reused else NetworkOptions.from_dict(config["classifier"])
        )
        labels = predict_training_labels(classifier, training_options, data.train, job)
        return replace(data.train, labels=labels)

    prior = Prior(ImageDomain(data.train.shape))
    for spec in PARTS.values():
        needs_labels, part_options = _needs_labels(spec.name), getattr(options, spec.option_group)
        if reused and spec.name in reused_parts:
            prior = prior.with_part(spec.name, reused.prior.tensors[spec.name])
        else:
            prior = add_part(
                prior,
                spec,
                relabel_with_predictions() if needs_labels else data.train,
                part_options,
                job,
            )
    if classifier:
        calibrate = partial(_calibrate_classifier, classifier, data.train, job)
        prior = prior.with_part(CALIBRATION_PART, job.run_cached(CALIBRATION_PART, calibrate))
    labeled_parts = {
        name for name in (*prior, *(reused.prior if reused else ())) if _needs_labels(name)
    }
    if classifier and not (reused and labeled_parts <= {*reused_parts}):
        accuracy = get_validation_score(metrics.get("oracle", {})) or 0
        output_count = 1 if options.is_regression else len(classes)
        reliable_oracle = oracle if is_oracle_reliable(accuracy, output_count) else None
        if oracle and not reliable_oracle:
            print(
                f"The oracle is too weak to choose a method: {accuracy:.1%} on validation images."
            )
        defaults, fallback_defaults = choose_defaults(
            classifier, reliable_oracle, prior, len(classes), data.validation, data.train, job
        )
    held_out = data.test if len(data.test) else data.validation
    checkpoint = Checkpoint(
        classifier=classifier,
        oracle=oracle,
        prior=prior,
        classes=classes,
        preprocessing=data.preprocessing,
        samples=held_out.sample(options.samples, options.seed),
        attribution=data.attribution,
        data_digest=digest,
        defaults=defaults,
        config=config,
        metrics=metrics,
        fallback_defaults=fallback_defaults,
    )
    distributed.run_on_rank_zero(lambda: checkpoints.write_checkpoint(checkpoint, output_directory))
    return checkpoint


def _calibrate_classifier(classifier: Network, train: Split, job: Job) -> dict[str, Tensor]:
    with ImageDomain(train.shape).create_adapter(classifier, job.device) as adapter:
        return measure_calibration(adapter, train)


def select_reused_parts(options: TrainOptions, reused: Checkpoint | None) -> list[str]:
    """Return the components of `reused` that depend on labels and have no option set."""
    names = filter(_needs_labels, reused.prior if reused else ())
    return [
        name
        for name in names
        if not getattr(options, PARTS[name].option_group).get_non_default_names()
    ]


def _needs_labels(part: str) -> bool:
    return part in PARTS and Capability.LABELS in PARTS[part].requires


def get_stored_config(options: TrainOptions) -> dict[str, Any]:
    """Return the options that determine a checkpoint's contents."""
    config = replace(options, out=None, overwrite=False, keep=None).as_config()
    return {name: value for name, value in config.items() if name not in ("check", "wandb")}


def _create_networks(options: TrainOptions, data: DatasetSplits, job: Job) -> dict[str, Network]:
    """Return the classifier and the oracle, so that both are validated before either is trained."""
    networks = {}
    if options.classifier.weights is not None:
        networks["classifier"] = load_pretrained_network(options, data, job.device)
    return networks | {
        name: create_untrained_network(name, settings, data, options.seed)
        for name, settings in (("classifier", options.classifier), ("oracle", options.oracle))
        if name not in networks and settings.architecture != "none"
    }


def _train_best(
    name: str,
    network: Network,
    options: NetworkOptions,
    candidate_options: NetworkOptions | None,
    data: DatasetSplits,
    job: Job,
) -> tuple[Network, dict[str, Any], bool]:
    """Return `network` or the candidate, whichever validates better, its metrics and which it is.

    The candidate is a head on a backbone. It is trained first, so that `network` can stop early.
    """
    candidate, candidate_metrics = None, {}
    try:
        if candidate_options:
            candidate = create_untrained_network(name, candidate_options, data, job.seed)
    except CfimgError as error:
        print(f"No pretrained {name} is tried: {error}", flush=True)
    if candidate and candidate_options:
        candidate = train_network(f"pretrained {name}", candidate, candidate_options, data, job)
        candidate_metrics = _evaluate_splits(candidate, data, data.classes, job)
    candidate_score = get_validation_score(candidate_metrics) or 0
    network = train_network(name, network, options, data, job, candidate_score)
    metrics = _evaluate_splits(network, data, data.classes, job)
    if candidate:
        score = get_validation_score(metrics) or 0
        scores = f"{candidate_score:.1%} on validation images, against {score:.1%}"
        print(f"{name}: {candidate.spec.architecture} gets {scores}", flush=True)
        if candidate_score > score:
            return candidate, candidate_metrics, True
    return network, metrics, False


def _print_data_summary(data: DatasetSplits) -> None:
    channels, height, width = data.train.shape
    print(
        f"{len(data.train)} training, {len(data.validation)} validation and {len(data.test)} test "
        f"images, as {height} × {width} {'gray' if channels == 1 else 'color'}; "
        f"{len(data.classes) or 'no'} {'classes' if data.train.values is None else 'label bins'}",
        flush=True,
    )
    if data.transparent_count:
        print(f"{data.transparent_count} images have transparency, which is blended onto white")
    if data.skipped:
        print(format_skipped(data.skipped), flush=True)


def _evaluate_splits(
    network: Network, data: DatasetSplits, classes: list[str], job: Job
) -> dict[str, Any]:
    splits = {"validation": data.validation, "test": data.test}
    return {
        name: evaluate_classifier(network, split, classes, job.device)
        if split.values is None
        else evaluate_regressor(network, split, job.device)
        for name, split in splits.items()
        if (split.labels >= 0).any()
    }
