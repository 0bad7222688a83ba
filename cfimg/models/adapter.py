"""The wrapper through which cfimg calls any model."""

import copy
import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from cfimg.data.pixels import Shape, to_float
from cfimg.errors import CfimgError, require
from cfimg.models.black_box import BlackBox, evaluation_mode
from cfimg.models.calling import find_call_config
from cfimg.models.contract import ActivationRecorder, OutputContract
from cfimg.models.outputs import to_scores
from cfimg.models.preparation import ModelTrace, PreparedModel
from cfimg.models.workload import Workload
from cfimg.runtime.devices import (
    OomRetryBatcher,
    choose_device,
    get_rng_state,
    raise_mmap_threshold,
)
from cfimg.runtime.hashing import checksum_weights, hash_tensors
from cfimg.runtime.torch_state import strict_float32_mode

SHAPE_ERROR_HINT = "pass images of the shape that it was trained on"
NO_GRADIENT_HINT = (
    "remove any no_grad, detach, argmax or NumPy step from its forward pass, "
    "or use search face or spheres"
)
ZERO_GRADIENT_MESSAGE = (
    "the model's gradient is zero here: pass it straight through any rounding or threshold in the "
    "forward pass, or use search face or spheres"
)
# In log-odds. Another batch size changes float32 logits by far less, so validity is preserved.
MARGIN_TOLERANCE = 2e-3
_REPEAT_COUNT = 8  # calls that must agree if the model consumes random numbers
_MAX_BFLOAT16_ERROR = 0.25  # largest mean error of centered logits that a search tolerates
_PREPARATION_TOLERANCES = {False: 1e-3, True: 0.1}  # relative error in float32 and in bfloat16
_NOISE_SIDE = 7  # of the grid from which smooth noise is interpolated
_EXTREME_SCALES = (3, 30, 1000)  # input scales that distinguish logits from probabilities
_PROBE_ELEMENTS, _MIN_PROBES, _MAX_PROBES = 2**14, 4, 64  # of `probe_outputs`


class ModelAdapter:
    """Wraps a model to return float32 logits and their input gradients in batches.

    Use it inside `with adapter:`, where the model is in evaluation mode and autograd is off.

    Args:
        model: Takes [N, *shape] in [0, 1]. It is copied unless it is float32 and on `device`.
        contract: Declared output semantics, which override `model.output_contract`.
        batch_size: Inputs per call. By default it is estimated from the model's size.
        error_hint: Appended to the error if the forward pass fails.

    Attributes:
        module: `model` or its copy.
        device: The device of the returned tensors.
        contract: The contract with task, output type and class count resolved.
        use_bfloat16: Whether the model runs under autocast. Validity is always tested in float32.
    """

    def __init__(
        self,
        model: nn.Module,
        shape: Shape,
        device: torch.device,
        contract: OutputContract | None = None,
        batch_size: int | None = None,
        error_hint: str = SHAPE_ERROR_HINT,
    ) -> None:
        raise_mmap_threshold()
        self.model, self.device, self.use_bfloat16 = model, choose_device(device), False
        self._contexts: list[ExitStack] = []
        self._is_deterministic = False
        self._prepared: PreparedModel | None = None
        self._prepared_views: dict[bool, tuple[ModelAdapter, float]] = {}
        with strict_float32_mode(self.device):
            generator = torch.Generator().manual_seed(0)
            self._probe = torch.rand(2, *shape, generator=generator).to(self.device)
            self._call = find_call_config(model, self._probe, device, batch_size, error_hint)
        self.module = self._call.module
        self._probe = self._probe[: self._call.fixed_batch_size]
        metadata = getattr(model, "output_contract", OutputContract())
        with self:
            with Workload(self._call.fixed_batch_size or 2, shape) as self.workload:
                scores = self._compute_scores(self._probe)
            declared = (contract or metadata).with_defaults(metadata)
            self.contract = declared.infer_from_outputs(scores, self._probe_extremes)
            self._state_hash = self._hash_state(scores)
        require(
            declared.task or scores.shape[1] > 1 or scores.frac().any() or self.is_differentiable,
            "the model returns one integer per input, which could be a label: return a score "
            "for each class, as predict_proba does, or give task=",
        )
        self.class_count = self.contract.class_count or 0
        size = (
            batch_size
            or self._call.fixed_batch_size
            or self.workload.estimate_batch_size(self.device)
        )
        self.initial_batch_size = size
        self._batches = OomRetryBatcher(min(size, self._call.fixed_batch_size or size))

    def __enter__(self) -> Self:
        # cuDNN's recurrent layers have no backward pass in evaluation mode.
        use_cudnn = not any(isinstance(module, nn.RNNBase) for module in self.module.modules())
        self._contexts.append(stack := ExitStack())
        stack.enter_context(strict_float32_mode(self.device, use_cudnn))
        stack.enter_context(evaluation_mode(self.module))
        return self

    def __exit__(self, *_: object) -> None:
        self._contexts.pop().close()

    @property
    def batch_size(self) -> int:
        """The number of inputs per call. It halves whenever the device runs out of memory."""
        return self._batches.batch_size

    def compute_outputs(self, images: Tensor) -> Tensor:
        """Return logits [N, K] on `device`, for uint8 or float inputs on any device."""
        batch_logits = self._batches.map_batches(
            lambda batch: self._compute_logits(to_float(images[batch].to(self.device))), len(images)
        )
        return (
            _concatenate_batches(batch_logits)
            if batch_logits
            else torch.empty(0, self.class_count, device=self.device)
        )

    def compute_gradient(
        self, images: Tensor, score: Callable[[Tensor, slice], Tensor], smoothing: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """Return logits [N, K], and each input's gradient of `score(logits[batch], batch)` [n].

        `smoothing` applies to the adapter from `prepare`: see `PreparedModel.activate`.
        """

        def process_batch(batch: slice) -> tuple[Tensor, Tensor]:
            with torch.enable_grad():
                inputs = images[batch].detach().requires_grad_()
                logits = self._compute_logits(inputs, smoothing)
                total = score(logits, batch).sum()
            return logits.detach(), torch.autograd.grad(total, inputs)[0]

        require(self.is_differentiable, f"the model gives no gradient: {NO_GRADIENT_HINT}")
        logits, gradients = zip(*self._batches.map_batches(process_batch, len(images)), strict=True)
        return _concatenate_batches(list(logits)), _concatenate_batches(list(gradients))

    def compute_label_probabilities(self, images: Tensor) -> Tensor:
        """Return the probabilities [N, L] of all labels of a multi-label model."""

        def process_batch(batch: slice) -> Tensor:
            inputs = to_float(images[batch].to(self.device))
            return self._compute_scores(inputs)[: len(inputs)]

        scores = torch.cat(self._batches.map_batches(process_batch, len(images)))
        return scores if self.contract.output_type == "probabilities" else scores.sigmoid()

    @cached_property
    def probe_outputs(self) -> Tensor:
        """Outputs on the CPU, for seeded noise of varied brightness, which identify the model."""
        shape, generator = self._probe.shape[1:], torch.Generator().manual_seed(0)
        count = min(_MAX_PROBES, max(_MIN_PROBES, _PROBE_ELEMENTS // math.prod(shape)))
        with self:
            start, end = torch.rand(2, count, *[1] * len(shape), generator=generator, device="cpu")
            noise = torch.rand(count, *shape, generator=generator, device="cpu")
            return self.compute_outputs(start.lerp(end, noise)).cpu()

    def without_groups(self) -> Self:
        """Return a view whose outputs are the logits of the individual classes."""
        adapter = copy.copy(self)
        adapter.contract = replace(self.contract, class_groups=None)
        adapter.class_count = sum(map(len, self.contract.class_groups or ())) or self.class_count
        return adapter

    def _compute_logits(self, inputs: Tensor, smoothing: float = 0.0) -> Tensor:
        is_probability = self.contract.output_type == "probabilities"
        recorder = ActivationRecorder() if is_probability else None
        with ExitStack() as stack:
            if self.use_bfloat16:
                if self.device.type == "cpu":  # where fused attention is 3× slower in bfloat16
                    stack.enter_context(sdpa_kernel(SDPBackend.MATH))
                stack.enter_context(
                    torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)
                )
            if self._prepared:
                stack.enter_context(self._prepared.activate(smoothing))
            with recorder or nullcontext():
                scores = self._compute_scores(inputs)
        return self.contract.to_logits(scores, recorder)[: len(inputs)]

    def _compute_scores(self, inputs: Tensor) -> Tensor:
        """Call the model, and return its float32 scores, with any padding rows."""
        batch = self._call.prepare_inputs(inputs)
        return to_scores(self.module(batch), self._call.entry, len(batch)).to(self.device)

    def _probe_extremes(self) -> Tensor:
        scores = [self._compute_scores(self._probe.round())]
        for scale in (*_EXTREME_SCALES, *(-scale for scale in _EXTREME_SCALES)):
            with suppress(Exception):  # the model may check the range of its inputs
                scores.append(self._compute_scores(scale * (self._probe - 0.25)))
        return torch.cat(scores)

    @cached_property
    def is_differentiable(self) -> bool:
        """Whether autograd reaches the inputs."""
        with self, torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            inputs = self._probe.clone().requires_grad_()
            with suppress(RuntimeError, TypeError):  # no graph, or a step through NumPy
                return torch.autograd.grad(self._compute_scores(inputs).sum(), inputs) is not None
        return False

    def is_stale(self) -> bool:
        """Return whether the user's model has changed since this adapter was built."""
        return self._hash_state() != self._state_hash

    def _hash_state(self, probe_scores: Tensor | None = None) -> str:
        if not any(isinstance(module, BlackBox) for module in self.model.modules()):
            return checksum_weights(self.model)
        with self:  # a function's weights are inaccessible, so hash its outputs
            return hash_tensors(
                [self._compute_scores(self._probe) if probe_scores is None else probe_scores]
            )

    def check_deterministic(self, references: Tensor, logits: Tensor) -> None:
        """Raise unless `references` have the same `logits` in another call and batch. Runs once."""
        if self._is_deterministic or not len(references):
            return
        require(
            not logits.isnan().any(1).all(),
            "the model returns NaN for every image: check its weights and its normalization",
        )
        inputs, expected, state = to_float(references[:2]), logits[:2], get_rng_state(self.device)
        batch = torch.cat([inputs, 1 - inputs[:1]])
        scale = float(self.probe_outputs.std()) if self.contract.is_regression else 1.0
        tolerance = MARGIN_TOLERANCE * scale + 1e-5 * float(
            expected.nan_to_num(0, 0, 0).abs().max()
        )
        for _ in range(_REPEAT_COUNT):
            actual = self.compute_outputs(batch)[: len(inputs)]
            is_random = not torch.equal(state, get_rng_state(self.device))
            if not actual.allclose(expected, 0, tolerance, equal_nan=True):
                is_random |= not self.compute_outputs(batch)[: len(inputs)].allclose(actual)
                cause = (
                    "calls: disable its dropout and noise in evaluation mode"
                    if is_random
                    else "batches: for dynamic quantization, which scales by the batch's range, "
                    "pass batch_size=1; for batch statistics, use running ones in evaluation mode"
                )
                difference = float((actual - expected).abs().max())
                raise CfimgError(
                    f"the model's logits for one input differ by {difference:.3g} between {cause}"
                )
            if not is_random:
                break
        self._is_deterministic = True

    def prepare(
        self, precision: str, image_count: int, scales: Tensor | None = None
    ) -> "ModelAdapter":
        """Return the adapter for gradient steps. "auto" is bfloat16 if that is fast and accurate.

        `scales` [N] are the changes of an output that the search counts as one log-odds.
        """
        if not self.is_differentiable:
            return self
        if precision == "bfloat16" or (
            precision == "auto" and self.workload.gains_from_bfloat16(self.device, image_count)
        ):
            adapter, error = self._get_prepared_view(use_bfloat16=True)
            scale = 1.0 if scales is None else float(scales.nanmedian())
            if precision == "bfloat16" or error < _MAX_BFLOAT16_ERROR * scale:
                return adapter
        return self._get_prepared_view(use_bfloat16=False)[0]

    def _get_prepared_view(self, use_bfloat16: bool) -> tuple["ModelAdapter", float]:
        """Return a view with a `PreparedModel`, if the model permits one, and its mean error."""
        if use_bfloat16 not in self._prepared_views:
            inputs = _create_smooth_noise(self._probe.shape).to(self.device)
            is_compiled = any(hasattr(module, "_orig_mod") for module in self.module.modules())
            trace, view = ModelTrace(), copy.copy(self)
            with nullcontext() if is_compiled else trace:  # a mode would cause a recompilation
                expected = self._compute_logits(inputs)
            prepared = PreparedModel(trace, torch.bfloat16 if use_bfloat16 else torch.float32)
            view._prepared = prepared if prepared.layers or prepared.relu_scales else None
            view.use_bfloat16 = use_bfloat16
            error = view._measure_error(inputs, expected) if view._prepared or use_bfloat16 else 0
            tolerance = _PREPARATION_TOLERANCES[use_bfloat16] * float(expected.abs().mean())
            if view._prepared and not error <= tolerance:  # it may rely on an in-place ReLU
                view._prepared = None
                error = view._measure_error(inputs, expected)
            is_changed = view._prepared or use_bfloat16
            self._prepared_views[use_bfloat16] = view if is_changed else self, error
        return self._prepared_views[use_bfloat16]

    def _measure_error(self, inputs: Tensor, expected: Tensor) -> float:
        """Return the mean absolute error of the logits, or inf if a gradient step raises."""
        with suppress(RuntimeError, TypeError):  # such as an operation without a bfloat16 kernel
            errors = self.compute_gradient(inputs, lambda logits, _: logits, 1.0)[0] - expected
            if not self.contract.is_regression:  # a softmax ignores a common offset
                errors = errors - errors.mean(1, keepdim=True)
            return float(errors.abs().mean())
        return math.inf


def _create_smooth_noise(shape: torch.Size) -> Tensor:
    """Return seeded inputs in [0, 1] whose activations have about the scale of real images'."""
    generator = torch.Generator().manual_seed(0)
    if len(shape) != 4:
        return torch.rand(shape, generator=generator)
    coarse = torch.rand(*shape[:2], _NOISE_SIDE, _NOISE_SIDE, generator=generator)
    return nn.functional.interpolate(coarse, shape[2:], mode="bilinear")


def _concatenate_batches(batches: list[Tensor]) -> Tensor:
    return batches[0].contiguous() if len(batches) == 1 else torch.cat(batches)
