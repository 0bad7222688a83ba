"""The return types of `audit`, and their storage."""

import html
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch
from torch import Tensor

from cfimg.api.audit_examples import CueProfile, Examples
from cfimg.api.audit_trials import EDITS, ClassifiedImages, EditTrial, run_trial
from cfimg.api.labeled_images import classify_images, load_labeled_images
from cfimg.data.class_names import read_classes
from cfimg.data.image_inputs import load_images
from cfimg.data.pixels import Shape, format_shape, quantize
from cfimg.data.preprocessing import Preprocessing
from cfimg.data.resize_crop import ResizeCropSpec
from cfimg.data.splits import Split
from cfimg.edits.combination import Combination
from cfimg.edits.edit import Edit, map_chunks
from cfimg.edits.serialization import decode_value, encode_value
from cfimg.errors import CfimgError, require
from cfimg.metrics.proportion import Proportion
from cfimg.models.adapter import ModelAdapter
from cfimg.models.black_box import Model
from cfimg.models.loading import LoadedModel, load_model
from cfimg.options.fields import require_known
from cfimg.options.models import ModelOptions
from cfimg.record import Record
from cfimg.runtime.devices import resolve_model_device
from cfimg.runtime.path_names import shorten_path
from cfimg.runtime.torch_state import use_default_tensor_type

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMAT_VERSION = 1
_MANIFEST, _TENSORS = "audit.json", "audit.safetensors"
_STRONGEST_COUNT = 3  # candidates that a summary without findings shows


@dataclass(frozen=True)
class AuditContext:
    """What the findings of one audit share.

    Attributes:
        model_type, model_options: The audited model's name or type, and its `ModelOptions`.
        fitted_checksums: [M]. CRC-32 of each image on which edits were fitted or selected.
    """

    shape: Shape
    classes: list[str]
    preprocessing: Preprocessing | None
    model_type: str
    model_options: dict[str, Any]
    fitted_checksums: Tensor

    @staticmethod
    def get_model_type(model: Model) -> str:
        return shorten_path(str(model)) if isinstance(model, str | Path) else type(model).__name__

    @staticmethod
    def select_options(options: ModelOptions, model: LoadedModel) -> dict[str, Any]:
        """Return the options that describe a model's inputs and outputs, as plain values."""
        groups = zip(model.classes or (), model.contract.class_groups or (), strict=False)
        values = options.as_config() | {"classes": read_classes(options.classes)}
        values["class_groups"] = dict(groups)
        return {k: v for k, v in values.items() if k not in ("size", "crop", "interpolation")}

    def load_classifier(
        self,
        model: Model,
        images: Any,
        labels: Any,
        device: torch.device,
        options: dict[str, Any],
        groups: Any = None,
    ) -> tuple[ModelAdapter, Split]:
        """Return another model's adapter, and labeled images, both checked against the audit's.

        A model of the audited type inherits the audit's options, unless `options` are given.
        """
        require_known(options, ModelOptions.get_fields())
        inherited = self.model_options if self.get_model_type(model) == self.model_type else {}
        if options.keys() & {"normalise", "mean"}:
            inherited = inherited | dict.fromkeys(("normalise", "mean", "std"))
        model_options = ModelOptions.from_dict(inherited | options)
        loaded = load_model(model, model_options, bool(model_options.size))
        is_unnamed = self.classes == [*map(str, range(len(self.classes)))]
        require(
            is_unnamed or (loaded.classes or self.classes)[: len(self.classes)] == self.classes,
            "the model's classes are not the audited model's, in the same order: audit it again",
        )
        loaded = replace(
            loaded,
            preprocessing=self.preprocessing or loaded.preprocessing,
            synonyms=loaded.synonyms or [[name] for name in self.classes],
        )
        classifier, data, _ = load_labeled_images(loaded, images, labels, device, groups=groups)
        self.require_shape(data.shape)
        require(
            classifier.class_count == len(self.classes),
            f"the model has {classifier.class_count} classes, and the audited one "
            f"{len(self.classes)}: audit it again",
        )
        return classifier, data

    def require_shape(self, shape: Shape) -> None:
        require(
            tuple(shape) == self.shape,
            f"images must have the audited shape {format_shape(self.shape)}, "
            f"got {format_shape(shape)}",
        )


def compute_checksums(images: Tensor) -> Tensor:
    """Return the CRC-32 of each of the uint8 `images`, [N]."""
    return torch.tensor([*map(zlib.crc32, images.contiguous().numpy())], dtype=torch.long)


@dataclass(frozen=True, repr=False, eq=False)
class Finding:
    """One edit, and the rate at which it flips predictions from `source` to `target`.

    Attributes:
        source, target: Class indices.
        flip_proportion: Proportion of the held-out, correctly classified source images that are
            classified as `target` after the edit. `flips` is its value, and `interval` its 95%
            Wilson confidence interval.
        control_proportion: The same after the control edit. `control` is its value.
        profile: Accuracy where the cue and the label agree and disagree, and the real images that
            show the cue least and most. None for a candidate that is not a finding.
    """

    edit: Edit
    source: int
    target: int
    flip_proportion: Proportion
    control_proportion: Proportion
    stored_examples: Examples
    profile: CueProfile | None
    context: AuditContext

    @classmethod
    def from_trial(
        cls,
        trial: EditTrial,
        sample: ClassifiedImages,
        profile: CueProfile | None,
        context: AuditContext,
    ) -> "Finding":
        rates, examples = (trial.flips, trial.control), Examples.from_trial(trial, sample)
        return cls(trial.edit, trial.source, trial.target, *rates, examples, profile, context)

    @property
    def name(self) -> str:
        return self.edit.name

    @property
    def flips(self) -> float:
        return self.flip_proportion.value

    @property
    def interval(self) -> tuple[float, float]:
        return self.flip_proportion.interval

    @property
    def control(self) -> float:
        return self.control_proportion.value

    @property
    def region(self) -> Tensor | None:
        return self.edit.region

    @property
    def examples(self) -> Record:
        """A seeded sample of the held-out images, before and after. `valid` marks the flips."""
        return self.stored_examples.to_record(
            self.name, self.source, self.target, self.context.classes
        )

    @property
    def sentence(self) -> str:
        source, target = (self.context.classes[label] for label in (self.source, self.target))
        subject = self.edit.description + ("" if isinstance(self.edit, Combination) else " alone")
        return f"{subject} turns {self.flips:.0%} of {source} into {target}."

    def _load_images(self, images: Any) -> Tensor:
        context = self.context
        images_uint8 = load_images(images, context.preprocessing, context.shape[0]).images_uint8
        context.require_shape(images_uint8.shape[1:])
        require(len(images_uint8), "images is empty")
        return images_uint8

    @use_default_tensor_type()
    def apply(self, images: Any) -> Tensor:
        """Return the edited `images` (any format of `explain`) as [N, C, H, W] in [0, 1]."""
        images = self._load_images(images)
        return quantize(map_chunks(self.edit.apply, images).clamp(0, 1)).to(images.device)

    @use_default_tensor_type()
    def score(self, images: Any) -> Tensor:
        """Return [N]: how strongly each image shows the cue of `target`. Only the order matters."""
        images = self._load_images(images)
        return map_chunks(self.edit.score, images).to(images.device)

    @use_default_tensor_type()
    def evaluate(
        self,
        model: Model,
        images: Any,
        labels: Any = None,
        *,
        groups: Any = None,
        device: str = "auto",
        **options: Any,
    ) -> "Finding":
        """Return the same edit, not refitted, measured on another model or other images.

        The arguments are those of `audit`. Images that the edit was fitted on are left out. A model
        of the audited type inherits the audit's `normalise`, `task` and other model options.
        """
        classifier, data = self.context.load_classifier(
            model, images, labels, resolve_model_device(device), options, groups
        )
        data = data.select((data.labels == self.source) | (data.labels == self.target))
        is_held_out = ~torch.isin(compute_checksums(data.images), self.context.fitted_checksums)
        with classifier:
            sample = classify_images(classifier, data)
            indices = sample.find_correct(self.source, is_held_out)
            require(
                len(indices),
                f"the model correctly classifies no image of {self.context.classes[self.source]}, "
                "apart from those that the edit was fitted on: pass other images",
            )
            trial = run_trial(self.edit, self.source, self.target, sample, indices)
        profile = CueProfile.from_trial(trial, sample, is_held_out)
        return Finding.from_trial(trial, sample, profile, self.context)

    def to_csv_row(self) -> dict[str, Any]:
        classes, (low, high) = self.context.classes, self.interval
        pair = {"name": self.name, "source": classes[self.source], "target": classes[self.target]}
        rates = {"flips": self.flips, "low": low, "high": high, "control": self.control}
        rates |= dict(
            zip(("control_low", "control_high"), self.control_proportion.interval, strict=True)
        )
        row: dict[str, Any] = pair | {key: round(rate, 4) for key, rate in rates.items()}
        row |= {"images": self.flip_proportion.total, "sentence": self.sentence}
        for kind in ("aligned", "conflicting") if self.profile else ():
            accuracy = getattr(self.profile, f"{kind}_accuracy")
            row[f"{kind}_accuracy"] = round(accuracy.value, 4) if accuracy.total else None
            row[f"{kind}_images"] = accuracy.total
        return row

    def __repr__(self) -> str:
        return f"{self.sentence} Flips {self.flip_proportion}, control {self.control_proportion}."


@dataclass(frozen=True, repr=False)
class Audit:
    """The result of `audit`.

    Attributes:
        findings: Narrow edits, then broad ones, each by the gap between the confidence intervals
            of `flips` and `control`.
        notes: Sentences on what was and was not evaluated, and on the model's accuracy.
        metadata: Description of the model, for the report.
        input_paths: The audited files, which `save` never overwrites.
        other_candidates: The edits that are not findings, by descending `flips - control`.
    """

    findings: list[Finding]
    notes: list[str] = field(default_factory=list)
    metadata: dict[str, str] = field(default_factory=dict)
    input_paths: list[Path] = field(default_factory=list)
    other_candidates: list[Finding] = field(default_factory=list)

    @property
    def candidates(self) -> list[Finding]:
        """Every edit that was tried, ranked. The findings come first."""
        return [*self.findings, *self.other_candidates]

    @property
    def _shown_candidates(self) -> list[Finding]:
        return self.findings or self.other_candidates[:_STRONGEST_COUNT]

    def table(self) -> list[dict[str, Any]]:
        """Return the rows of findings.csv, as dicts that `pandas.DataFrame` accepts."""
        return [finding.to_csv_row() for finding in self.findings]

    @use_default_tensor_type()
    def plot(self, findings: int = 6) -> "Figure":
        """Return a figure of examples before and after the edit, for the first `findings`."""
        from cfimg.report.findings import draw_findings

        require(self.findings, "there are no findings to show")
        return draw_findings(self.findings[:findings])

    @use_default_tensor_type()
    def save(self, output_directory: str | Path, overwrite: bool = False) -> Path:
        """Write the tables, figures, report.html and what `load_audit` reads. Return the report.

        Args:
            output_directory: Created if it does not exist.
            overwrite: Whether to replace the results of another run in it.
        """
        from cfimg.report.findings import write_findings

        tensors: dict[str, Tensor] = {}
        stored = encode_value(replace(self, input_paths=[]), tensors, (*_STORED_CLASSES, Edit))
        tensors = {
            k: t.cpu().clone(memory_format=torch.contiguous_format) for k, t in tensors.items()
        }
        files = {
            _TENSORS: safetensors.torch.save(tensors),
            _MANIFEST: json.dumps({"format_version": _FORMAT_VERSION, "audit": stored}).encode(),
        }
        path = Path(output_directory).expanduser()
        return write_findings(path, self, self._shown_candidates, files, overwrite)

    def __repr__(self) -> str:
        lines = [f"{number}. {item!r}" for number, item in enumerate(self._shown_candidates, 1)]
        if self.findings:
            return "\n".join([*lines, *self.notes])
        heading = ["The strongest candidates:"] * bool(lines)
        return "\n".join([*self.notes[:1], *heading, *lines, *self.notes[1:]])

    def _repr_html_(self) -> str:
        return "".join(f"<p>{html.escape(line)}</p>" for line in repr(self).splitlines())


_STORED_CLASSES = (
    *(Audit, AuditContext, Finding, Examples, CueProfile, Proportion),
    *(Preprocessing, ResizeCropSpec, Combination),
)


@use_default_tensor_type()
def load_audit(directory: str | Path, edits: Sequence[type[Edit]] = ()) -> Audit:
    """Load an audit that `Audit.save` or `cfimg audit` wrote. It never imports or runs code.

    Args:
        edits: Your subclasses of `Edit`, if the audit used any.
    """
    path = Path(directory).expanduser()
    require((path / _MANIFEST).is_file(), f"{path} has no {_MANIFEST}: write it with cfimg audit")
    try:
        manifest = json.loads((path / _MANIFEST).read_bytes())
        require(
            manifest["format_version"] == _FORMAT_VERSION,
            f"{path} has format version {manifest['format_version']}, and this cfimg reads "
            f"{_FORMAT_VERSION}: upgrade cfimg",
        )
        tensors = safetensors.torch.load((path / _TENSORS).read_bytes())
        audit = decode_value(manifest["audit"], tensors, (*_STORED_CLASSES, *EDITS, *edits))
        audit.table()  # raises if a field is missing
    except CfimgError:
        raise
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        OSError,
        safetensors.SafetensorError,
    ) as error:
        raise CfimgError(
            f"the audit {path} is damaged: copy it, or run cfimg audit again"
        ) from error
    return audit
