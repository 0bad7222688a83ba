"""`explain` and `score`, which return a `Result`."""

from typing import Any

from cfimg.api.inputs import load_inputs
from cfimg.data.pixels import Images, format_shape, to_float
from cfimg.errors import CfimgError, require
from cfimg.explainer import Explainer
from cfimg.models.black_box import Model
from cfimg.options.fields import require_known
from cfimg.options.methods import ExplainOptions, MultiSampleOptions
from cfimg.options.models import ModelOptions
from cfimg.priors.prior import Prior
from cfimg.recipes import MethodConfig, MethodName
from cfimg.registry import MethodSpec
from cfimg.result import Result
from cfimg.runtime.torch_state import use_default_tensor_type
from cfimg.search.problem import Problem, Solution
from cfimg.targets import Targets


def explain(
    model: Model,
    images: Any,
    target: Targets = None,
    *,
    prior: Prior | None = None,
    method: MethodName | None = None,
    search: str | None = None,
    frozen: Images | None = None,
    data: Any = None,
    labels: Any = None,
    progress: bool = True,
    **options: Any,
) -> Result:
    """Return, for each of N inputs, the closest image that the model classifies as the target.

    Args:
        model: A name such as "timm/resnet50.a1_in1k", or a module or function that maps float32
            [N, C, H, W] in [0, 1] to logits or probabilities [N, K]. It is not modified. For a
            table, see `fit_table`.
        images: The references: file paths, a directory, PIL images, or an array or tensor, uint8
            or float in [0, 1], of shape [N, C, H, W] or [N, H, W, C] (N and C may be omitted).
            They are quantized to 8 bits. For a table, a DataFrame.
        target: A class name or index, or N of them; "random"; "correct" for the `labels`; or None
            for each image's second most probable class. For a regression model, a `TargetRange`,
            or N of them.
        prior: From `fit_prior`, `fit_table` or `load(...).prior`, with the shape of the images.
        method: Defines the distance: "wachter", "wachter-l1", "joint", "class", "vae", "vae-joint",
            "diffusion", "graft", "robust", a plugin's name, or a function
            `(model, references, targets) -> images`. The default is "joint" with a prior, "graft"
            with only `data`, and otherwise "robust".
        search: The optimizer: "adam" (default), "paper-adam", "sample", "dice", "face" or
            "spheres". The last two need no gradients. "diffusion", "graft", "robust" and functions
            take no search.
        frozen: Bool mask, broadcast to [N, C, H, W]. Pixels where it is True do not change.
        data: Training images or rows, in any format of `images`: the donors of "graft", and the
            graph nodes of "face". For "wachter-l1", images replace the prior's deviations. They
            also calibrate the default threshold, and set `Result.is_outlier`.
        labels: [N]. True class of each image, by name or index; −1 if unknown.
        progress: Whether to print the detected model format, and show a progress bar.
        options: Fields of `ExplainOptions`, `ModelOptions`, and the options of the method and the
            search; `cfimg generate --help` lists them all. The most common are:
            confidence: In (0, 1). Minimum p(target) of a valid counterfactual. The default is what
                real images of the target class reach if `prior` or `data` tell, and at most 0.99.
            margins: By class index, the logit margin over all other classes that replaces
                `confidence`. `result.settings["margins"]` has those of a call.
            alpha: In [0, 1]. Correlation between reference and counterfactual under the prior.
            count: Counterfactuals per reference, for the methods and searches that sample.
            steps: Optimizer or sampler steps per image.
            trim: Whether to keep only the smallest region of each change that is still valid.
            normalise: Input normalization of the model: (mean, std), "imagenet", "none" or "own".
            size, crop: Model input size in pixels, and the central fraction of an image to keep.
            classes: The K class names, in output order.
            task, output_type: Override what is detected, such as "regression" or "logits".
            finding: Output of a multi-label model to switch on (target 1) or off (target 0).
            class_groups: Class names or indices by group name. A group's probability is their sum.
                Targets and labels then refer to the groups, and to "other" for the rest.
            device, batch_size, seed: The device, images per forward pass, and the random seed.

    Returns:
        A `Result` with `count` adjacent rows per reference. Check `valid` before using `images`.

    Raises:
        CfimgError: For invalid input, including an option that the method and search do not use.
    """
    arguments = {"prior": prior, "method": method, "search": search, "data": data} | options
    explainer = Explainer(model, progress=progress, **arguments)
    return explainer.explain(images, target, frozen=frozen, labels=labels)


@use_default_tensor_type()
def score(
    model: Model,
    references: Any,
    counterfactuals: Any,
    target: Targets,
    *,
    name: str = "given",
    prior: Prior | None = None,
    labels: Any = None,
    **options: Any,
) -> Result:
    """Evaluate externally generated counterfactuals as `explain` evaluates its own.

    They are quantized to 8 bits, and never optimized. An image that already has the model's input
    size is not cropped again.

    Args:
        model, labels: As for `explain`.
        references: N images, in any format that `explain` takes.
        counterfactuals: N · k images of the same shape, with k adjacent ones per reference.
        target: A class name or index, a `TargetRange`, or N of either.
        name: Name of the method in figures and tables.
        prior: Supplies the calibrated threshold. Required for a table.
        options: `data`, `margins`, and fields of `ExplainOptions` and `ModelOptions`, such as
            `confidence`.
    """
    require_known(
        options, ["data", "margins", *ExplainOptions.get_fields(), *ModelOptions.get_fields()]
    )
    require(options.get("precision") != "bfloat16", "score uses float32, got precision='bfloat16'")
    require(
        not options.get("trim"),
        "score does not modify images, got trim=True: use explain(method=function, trim=True)",
    )
    inputs = load_inputs(
        model, references, prior, ModelOptions.from_dict(options), False, is_cropped=True
    )
    try:
        batch = inputs.prior.domain.load_inputs(counterfactuals, inputs.model.preprocessing, True)
    except CfimgError as error:
        raise CfimgError(f"cannot load counterfactuals: {error}") from None
    images, shape = batch.images_uint8, inputs.references.images_uint8.shape
    require(
        images.shape[1:] == shape[1:] and shape[0] and len(images) and not len(images) % shape[0],
        f"counterfactuals has shape {format_shape(images.shape)} and references "
        f"{format_shape(shape)}: "
        "pass the same number of counterfactuals for each reference, with its image shape",
    )

    def look_up_images(problem: Problem) -> Solution:
        selected = images[problem.indices.to(images.device)].to(problem.model.device)
        return Solution(to_float(selected), 0, "after quantization to 8 bits")

    spec = MethodSpec(name, look_up_images, MultiSampleOptions, evaluates_every_row=True)
    config = MethodConfig(spec, MultiSampleOptions(len(images) // shape[0]))
    explainer = Explainer(inputs.model, method=config, progress=False, **options)
    return explainer.explain(inputs, target, labels=labels)
