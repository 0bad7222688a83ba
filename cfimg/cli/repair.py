"""The repair command."""

import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cfimg import checkpoints
from cfimg.api.audit import audit
from cfimg.api.findings import Finding, load_audit
from cfimg.calibration import measure_calibration
from cfimg.checkpoints import Checkpoint
from cfimg.cli.audit import select_audit_images
from cfimg.data.datasets import DatasetSplits
from cfimg.data.splits import Split
from cfimg.errors import CfimgError, require
from cfimg.models.networks import Network
from cfimg.options.audit import AuditOptions
from cfimg.options.repair import RepairCommandOptions, RepairOptions
from cfimg.priors.prior import CALIBRATION_PART
from cfimg.report.tables import format_markdown_table
from cfimg.runtime.devices import choose_device, configure_malloc
from cfimg.runtime.files import hash_files, hash_json
from cfimg.runtime.imports import hash_cfimg_code, hash_user_code
from cfimg.training.evaluation import evaluate_classifier
from cfimg.training.job import Job
from cfimg.training.repair import run_repair


def run_repair_command(options: RepairCommandOptions) -> None:
    """Validate everything, train, and write the checkpoint last, so that any kill can resume."""
    configure_malloc()
    source = checkpoints.find_checkpoint(str(options.checkpoint))
    out = Path(options.out or f"checkpoints/{source.resolve().name}-repaired").expanduser()
    require(
        not (out.exists() and out.samefile(source)),
        f"--out is the checkpoint {source}, which repair never overwrites: choose another --out",
    )
    directory = checkpoints.get_checkpoint_directory(out, options.overwrite)
    checkpoint = checkpoints.load(source, options.factory)
    if not checkpoint.model.spec.uses_factory:
        options.raise_if_set(
            ["factory"] * bool(options.factory), "on a checkpoint that runs no user code"
        )
    audit_directory = Path(str(options.audit)).expanduser()
    findings = _select_findings(audit_directory, options.findings, checkpoint)
    data, settings = (
        checkpoint.load_data(True, options.data),
        RepairOptions.from_dict(vars(options)),
    )
    require(
        (data.train.labels >= 0).any(), "repair requires a checkpoint trained on labeled images"
    )
    record = settings.as_config() | {"findings": [finding.sentence for finding in findings]}
    del record["device"]
    run_hash = hash_json(
        record,
        hash_files([source / checkpoints.MANIFEST, *sorted(audit_directory.glob("audit.*"))]),
        [hash_cfimg_code(), options.factory and hash_user_code(options.factory)],
    )
    job = Job(choose_device(options.device), options.seed, directory.get_resume_directory(run_hash))
    print("Repairing:", *record["findings"], sep="\n  ", flush=True)
    with directory.acquire_lock():
        classifier = run_repair(checkpoint.model, findings, data.train, None, settings, {}, job)
        repaired = _replace_classifier(checkpoint, classifier, data, job)
        repairs = [*checkpoint.config.get("repairs", ()), record]
        repaired = replace(repaired, config=checkpoint.config | {"repairs": repairs})
        comparison = _format_comparison(checkpoint, repaired, findings, data, options)
        checkpoints.write_checkpoint(repaired, directory)
    factory = ["--factory", options.factory] if options.factory else []
    next_command = shlex.join(["cfimg", "generate", "--checkpoint", str(out), *factory])
    print(comparison, f"Saved {out}. Next: {next_command}", sep="\n")


def _select_findings(directory: Path, numbers: list[int], checkpoint: Checkpoint) -> list[Finding]:
    candidates = load_audit(directory).candidates
    require(
        max(numbers) <= len(candidates),
        f"the audit has {len(candidates)} candidates, got --findings {max(numbers)}: "
        f"see {directory / 'candidates.csv'}",
    )
    context = candidates[0].context
    require(
        (context.shape, context.classes) == (checkpoint.shape, checkpoint.classes),
        f"the audit {directory} is of a model with other classes or another image shape: "
        "run cfimg audit on this checkpoint",
    )
    return [candidates[number - 1] for number in dict.fromkeys(numbers)]


def _replace_classifier(
    checkpoint: Checkpoint, classifier: Network, data: DatasetSplits, job: Job
) -> Checkpoint:
    """Return `checkpoint` with `classifier`, and with its own thresholds and accuracies."""
    with checkpoint.prior.domain.create_adapter(classifier, job.device) as adapter:
        calibration = measure_calibration(adapter, data.train)
    scores = {
        name: evaluate_classifier(classifier, split, checkpoint.classes, job.device)
        for name, split in (("validation", data.validation), ("test", data.test))
        if (split.labels >= 0).any()
    }
    return replace(
        checkpoint,
        classifier=classifier,
        prior=checkpoint.prior.with_part(CALIBRATION_PART, calibration),
        metrics=checkpoint.metrics | {"classifier": scores},
    )


def _format_comparison(
    before: Checkpoint,
    after: Checkpoint,
    findings: list[Finding],
    data: DatasetSplits,
    options: RepairCommandOptions,
) -> str:
    """Return a table of both classifiers' accuracies and flip rates, and a new audit."""
    images, splits = select_audit_images(data, AuditOptions().per_class, options.seed)
    old, new = (_measure_checkpoint(c, findings, images, options) for c in (before, after))
    table = format_markdown_table(
        [{"": k, "before": old.get(k, "n/a"), "after": new.get(k, "n/a")} for k in old | new]
    )
    caveat = "Where the held-out images have the shortcut too, ignoring it lowers the accuracy."
    try:
        summary = repr(
            audit(
                after.model,
                images,
                splits=splits,
                progress=False,
                device=options.device,
                seed=options.seed,
            )
        )
    except CfimgError as error:  # which must not cost the trained model
        summary = f"It failed: {error}"
    return f"{table}\n{caveat}\n\nA new audit of the repaired model:\n{summary}"


def _measure_checkpoint(
    checkpoint: Checkpoint, findings: list[Finding], images: Split, options: RepairCommandOptions
) -> dict[str, str]:
    cells = {
        f"{key}, {split}": f"{scores[key]:.1%}"
        for split, scores in checkpoint.metrics["classifier"].items()
        for key in ("accuracy", "balanced accuracy")
        if key in scores
    }
    for number, finding in zip(dict.fromkeys(options.findings), findings, strict=True):
        with suppress(CfimgError):  # no image of the source class is classified correctly
            result = finding.evaluate(checkpoint.model, images, device=options.device)
            title = f"finding {number}, {finding.name}"
            cells[f"{title}: flip rate"] = f"{result.flip_proportion}"
            cells[f"{title}: control"] = f"{result.control_proportion}"
            if result.profile and (accuracy := result.profile.conflicting_accuracy).total:
                cells[f"{title}: accuracy where the cue disagrees"] = f"{accuracy}"
    return cells
