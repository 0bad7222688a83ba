"""The registry of methods, searches and prior parts. No other module lists their names.

It does not import torch: a built-in implementation is an import path until it is loaded.
"""

import pkgutil
from collections.abc import Callable, Collection
from dataclasses import Field, dataclass
from enum import Enum
from functools import cache, partial
from typing import Any

from cfimg.errors import CfimgError
from cfimg.options import GenerateOptions, Options, TrainOptions, parts, require_choice
from cfimg.options import methods as method_options
from cfimg.runtime.limits import MIN_CLASS_IMAGES


class Capability(Enum):
    """A feature that a spec requires or provides. The values appear in error messages."""

    IMAGES = "images, not a table"
    GRADIENTS = "the model's gradient"
    DATA = "training images or rows (data=)"
    LABELS = "labels"
    CLASSES = "a classifier, since it retrieves training images by class"
    SQUARED = "a squared distance"
    POSTERIOR = "a posterior to sample from"


@dataclass(frozen=True)
class Spec:
    """The declaration of a method, a search or a part.

    Attributes:
        implementation: A function or `Part` class, or its import path within cfimg.
        options: An `Options` dataclass.
        requires: Capabilities needed from the model, the call or, for a search, the geometry.
        description: One sentence for the report.
    """

    name: str
    implementation: Any
    options: type[Options] = Options
    requires: Collection[Capability] = ()
    description: str = ""

    def load(self) -> Any:
        is_path = isinstance(self.implementation, str)
        return (
            pkgutil.resolve_name(f"cfimg.{self.implementation}") if is_path else self.implementation
        )


@dataclass(frozen=True)
class MethodSpec(Spec):
    """A method, implemented as `(problem) -> Solution`.

    Attributes:
        title: Display name in figures.
        parts: Names of the prior parts that it requires.
        uses_gradients: Whether it uses gradients if available, without requiring them.
        evaluates_every_row: Whether it also receives references that are already valid.
        substitutes_for: A method that this one replaces if `search=` names it, or if its
            `enabling_option` is set.
        function: The caller's `(model, references, targets) -> images`, if it has that form.
    """

    title: str = ""
    parts: Collection[str] = ()
    uses_gradients: bool = False
    evaluates_every_row: bool = False
    substitutes_for: str = ""
    enabling_option: str = ""
    function: Any = None


@dataclass(frozen=True)
class GeometrySpec(MethodSpec):
    """A method that takes a search, implemented as `(context) -> Geometry`.

    Attributes:
        provides: Capabilities that a search can require.
        is_class_conditional: Whether the geometry depends on the target class.
        supports_mixed_targets: Whether only Σ and the centers do, so that targets can be batched.
    """

    provides: Collection[Capability] = (Capability.SQUARED,)
    is_class_conditional: bool = False
    supports_mixed_targets: bool = False

    def find_missing(self, search: "SearchSpec") -> list[Capability]:
        """Return what the search needs of a geometry, and this one does not provide."""
        return [
            c for c in search.requires if c in _GEOMETRY_CAPABILITIES and c not in self.provides
        ]


@dataclass(frozen=True)
class SearchSpec(Spec):
    """A search, implemented as `(search_problem, options) -> Solution`.

    Attributes:
        supports_mixed_targets: Whether it accepts a different Σ for each row.
        title: Display name in figure headings.
        precision: The value that precision="auto" resolves to.
    """

    supports_mixed_targets: bool = False
    title: str = ""
    precision: str = "auto"


@dataclass(frozen=True)
class PartSpec(Spec):
    """A component of a prior, implemented as a `Part` class.

    Attributes:
        prefix: Prefix of its flags. Defaults to its name.
        fit_on_demand: Whether `explain` fits it to `data`, by calling `fit(data)`.
        error_hint: Tells the user how to get a prior that has this part.
    """

    prefix: str = ""
    fit_on_demand: bool = False
    error_hint: str = "fit it with cfimg.fit_part, or run train.py with its module in --plugins"

    @property
    def option_group(self) -> str:
        """The name of its options in a config."""
        return self.prefix or self.name.replace("-", "_")


_GEOMETRY_CAPABILITIES = (Capability.SQUARED, Capability.POSTERIOR)
METHODS: dict[str, MethodSpec] = {}
SEARCHES: dict[str, SearchSpec] = {}  # the first is the default
PARTS: dict[str, PartSpec] = {}  # in the order in which they are fitted
DEFAULT_BASELINES = ("wachter", "joint")  # what generate.py runs beside a checkpoint's method
DEFAULT_METHOD_PRIORITY = ("joint", "diffusion", "wachter")  # the first that the prior allows
DEFAULT_METHOD_WITH_SEARCH = "class"  # replaces a checkpoint's method that takes no search
DEFAULT_METHOD_WITH_DATA = "graft"  # with training images and no prior
DEFAULT_METHOD_WITHOUT_PRIOR = "robust"  # its change, unlike Wachter's, is visible


def _create_decorator[Implementation](
    spec_class: Any, table: dict[str, Any], name: str, **fields: Any
) -> Callable[[Implementation], Implementation]:
    """Return a decorator that registers a function or class, as a `spec_class` with `fields`."""

    def register_implementation(implementation: Implementation) -> Implementation:
        spec = spec_class(name, implementation, **fields)
        flags, command = (
            ([spec.option_group], TrainOptions)
            if table is PARTS
            else (spec.options.get_fields(), GenerateOptions)
        )
        for duplicate in {*command.get_fields(), "labels", "progress", "config"} & {*flags}:
            raise CfimgError(f"{name} cannot add the option {duplicate!r}, which exists: rename it")
        table[name] = spec
        return implementation

    return register_implementation


register_method = partial(_create_decorator, MethodSpec, METHODS)
register_geometry = partial(_create_decorator, GeometrySpec, METHODS)
register_search = partial(_create_decorator, SearchSpec, SEARCHES)
register_part = partial(_create_decorator, PartSpec, PARTS)


_GAUSSIAN_CAPABILITIES = (Capability.SQUARED, Capability.POSTERIOR)
_IMAGES_AND_GRADIENTS = (Capability.IMAGES, Capability.GRADIENTS)
_CLASSES_HINT = (
    f"fit it with labels or model=, on {MIN_CLASS_IMAGES} or more images per class, "
    "and with fewer classes if the images are large"
)
_DENOISER_HINT = "train with --denoiser.steps, or call cfimg.fit_denoiser or cfimg.load_denoiser"
_VAE_HINT = "train with --vae.epochs above 0, or call cfimg.fit_vae"

BUILT_IN_SPECS = (
    GeometrySpec(
        "wachter",
        "methods.wachter:create_l2_geometry",
        title="Wachter",
        description="The smallest change of the pixels, which is often invisible noise.",
    ),
    GeometrySpec(
        "wachter-l1",
        "methods.wachter:create_l1_geometry",
        title="Wachter L1",
        provides=[],
        parts=["deviations"],
        description="A change of as few pixels as possible.",
    ),
    GeometrySpec(
        "joint",
        "methods.joint:create_joint_geometry",
        method_options.JointOptions,
        title="Joint prior",
        provides=_GAUSSIAN_CAPABILITIES,
        parts=["gaussian"],
        description="The likeliest image under the data's Gaussian; α keeps it near the reference.",
    ),
    GeometrySpec(
        "class",
        "methods.per_class:create_class_geometry",
        method_options.ClassOptions,
        [Capability.IMAGES],
        title="Class prior",
        provides=_GAUSSIAN_CAPABILITIES,
        parts=["classes"],
        is_class_conditional=True,
        supports_mixed_targets=True,
        description="The likeliest image of the target's Gaussian; α keeps it near the reference.",
    ),
    GeometrySpec(
        "vae",
        "methods.latent:create_l2_geometry",
        title="VAE",
        parts=["vae"],
        description="The smallest change of an autoencoder's latent vector.",
    ),
    GeometrySpec(
        "vae-joint",
        "methods.latent:create_joint_geometry",
        method_options.CorrelationOptions,
        title="VAE joint",
        provides=_GAUSSIAN_CAPABILITIES,
        parts=["latent"],
        description="The likeliest latent vector; α is its correlation with the reference's.",
    ),
    MethodSpec(
        "diffusion",
        "methods.diffusion:run_diffusion",
        method_options.DiffusionOptions,
        _IMAGES_AND_GRADIENTS,
        title="Diffusion",
        parts=["denoiser"],
        description="The reference is noised, guided to the target, and denoised.",
    ),
    MethodSpec(
        "graft",
        "methods.graft.method:run_graft",
        method_options.GraftOptions,
        [Capability.IMAGES, Capability.DATA, Capability.CLASSES],
        title="Graft",
        uses_gradients=True,
        description="The fewest object parts that suffice are taken from a real image, the donor.",
    ),
    MethodSpec(
        "robust",
        "methods.robust:run_robust",
        method_options.RobustOptions,
        _IMAGES_AND_GRADIENTS,
        title="Robust",
        substitutes_for="wachter",
        enabling_option="robust",
        description="A change of a given size that is robust to small shifts and scalings.",
    ),
    SearchSpec(
        "adam",
        "search.adam:run_whitened_adam",
        method_options.AdamOptions,
        [Capability.GRADIENTS],
        supports_mixed_targets=True,
        title="the converged search",
    ),
    SearchSpec(
        "paper-adam",
        "search.paper_adam:run_paper_adam",
        method_options.PaperAdamOptions,
        [*_IMAGES_AND_GRADIENTS, Capability.SQUARED],
        "It is found by the paper's own optimizer.",
        precision="float32",
        title="the paper's recipe (App. G.1)",
    ),
    SearchSpec(
        "sample",
        "search.sample:sample_posterior",
        method_options.SampleOptions,
        [Capability.GRADIENTS, Capability.POSTERIOR],
        "Each counterfactual is a random sample.",
    ),
    SearchSpec(
        "dice",
        "search.dice:run_dice",
        method_options.DiceOptions,
        [Capability.GRADIENTS],
        "The counterfactuals are optimized for diversity.",
    ),
    SearchSpec(
        "face",
        "search.face:run_face",
        method_options.FaceOptions,
        [Capability.DATA, Capability.CLASSES],
        "Each counterfactual is a real training image.",
    ),
    SearchSpec(
        "spheres",
        "search.spheres:run_growing_spheres",
        method_options.SpheresOptions,
        description="It is found by random search, without gradients.",
    ),
    PartSpec("gaussian", "priors.pixels:PixelGaussian", parts.PriorOptions, prefix="prior"),
    PartSpec(
        "deviations", "priors.deviations:Deviations", fit_on_demand=True, error_hint="give data="
    ),
    PartSpec(
        "classes",
        "priors.classes:ClassGaussians",
        requires=[Capability.LABELS],
        prefix="class_prior",
        error_hint=_CLASSES_HINT,
    ),
    PartSpec("vae", "priors.vae:Autoencoder", parts.VAEOptions, error_hint=_VAE_HINT),
    PartSpec("latent", "priors.vae:LatentGaussian", error_hint=_VAE_HINT),
    PartSpec(
        "denoiser",
        "priors.denoiser:LearnedDenoiser",
        parts.DenoiserOptions,
        [Capability.LABELS],
        error_hint=_DENOISER_HINT,
    ),
)
METHODS |= {spec.name: spec for spec in BUILT_IN_SPECS if isinstance(spec, MethodSpec)}
SEARCHES |= {spec.name: spec for spec in BUILT_IN_SPECS if isinstance(spec, SearchSpec)}
PARTS |= {spec.name: spec for spec in BUILT_IN_SPECS if isinstance(spec, PartSpec)}


def find_spec[Kind: Spec](kind: str, table: dict[str, Kind], name: str) -> Kind:
    """Return `table[name]`, or raise an error that lists the names of that `kind`."""
    require_choice(kind, name, table)
    return table[name]


def get_option_labels() -> dict[str, str]:
    """Return the label format of each option that distinguishes results, by option name."""
    option_classes: Any = tuple(spec.options for spec in (*METHODS.values(), *SEARCHES.values()))
    return _collect_option_labels(option_classes)


@cache  # called for every row of a report
def _collect_option_labels(option_classes: tuple[type[Options], ...]) -> dict[str, str]:
    fields = (
        field for option_class in option_classes for field in option_class.get_fields().values()
    )
    return {field.name: field.metadata["label"] for field in fields if "label" in field.metadata}


def get_option_fields() -> dict[str, dict[str, Field[Any]]]:
    """Return `{option name: {name of a method or search: dataclass field}}`."""
    fields: dict[str, dict[str, Field[Any]]] = {}
    for spec in (*METHODS.values(), *SEARCHES.values()):
        for name, field in spec.options.get_fields().items():
            fields.setdefault(name, {})[spec.name] = field
    return fields
