"""Fitting a low-rank-plus-diagonal Gaussian in streaming passes."""

from collections.abc import Callable

import torch
from torch import Tensor

from cfimg.data.splits import Split
from cfimg.errors import require
from cfimg.options.parts import PriorOptions
from cfimg.priors.gaussian import Covariance, Gaussian
from cfimg.priors.prior import FitContext
from cfimg.runtime.devices import matmul_onednn
from cfimg.runtime.distributed import SINGLE_PROCESS, DistributedContext
from cfimg.runtime.limits import check_factor_size

OVERSAMPLING_COLUMNS = 16  # extra basis columns speed up convergence of the trailing eigenvectors


def get_default_rank(dimension: int) -> int:
    """Return 64 at 28 × 28, where more changes little, and up to 256 within a memory limit."""
    return min(256, max(64, dimension // 24), 2**25 // dimension)


def get_rows_per_chunk(dimension: int) -> int:
    """Return a row count that is efficient for matmul: about 32 MB of float32."""
    return max(64, min(4096, 2**23 // dimension))


def fit_gaussian(
    data: Split, encode: Callable[[Tensor], Tensor], options: PriorOptions, context: FitContext
) -> Gaussian:
    """Fit a Gaussian to the vectors [n, d] that `encode` returns for each batch of `data`."""
    fitter = GaussianFitter(options, context.seed, data.shape[0], context.distributed)
    for _ in range(fitter.pass_count):
        for inputs, _labels in context.iterate_batches(data):
            fitter.update(encode(inputs))
        fitter.finish_pass()
    return fitter.to_gaussian()


class GaussianFitter:
    """Randomized subspace iteration over streamed vectors.

    In each of `pass_count` passes, call `update` with every chunk and then `finish_pass`. The first
    pass computes the mean. Each later pass computes Y = SQ for the sample covariance S and an
    orthonormal Q [d, k], and the next Q spans Y. U is the leading part of the Nyström approximation
    Y(QᵀY)⁻¹Yᵀ ⪯ S, and D = diag(S − UUᵀ) + floor. Products are float32 and sums float64. Memory is
    O(dk) for any sample count. With `options.per_channel`, Σ is block diagonal, with one block per
    channel.

    Each rank must call `update` at least once per pass, on its shard. All ranks get the same fit.
    """

    def __init__(
        self,
        options: PriorOptions,
        seed: int,
        channel_count: int = 1,
        distributed: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        self.distributed = distributed
        self.options = options
        self.seed = seed
        self.pass_count = 1 + options.iterations
        self._block_count = channel_count if options.per_channel else 1
        self._finished_pass_count = 0
        self.sample_count = 0
        self._sums: dict[str | int, Tensor] = {}  # int keys are the blocks of (SQ)ᵀ

    def update(self, vectors: Tensor) -> None:
        """Accumulate float32 `vectors` [n, d] into the current pass."""
        if self._finished_pass_count == 0:
            self.sample_count += len(vectors)
            self._accumulate_sum("total", vectors.sum(0))
            return
        centered = vectors - self._mean
        for block, columns in enumerate(centered.tensor_split(self._block_count, dim=1)):
            self._accumulate_sum(
                block, matmul_onednn(matmul_onednn(columns, self._basis[block]).T, columns)
            )
        if self._finished_pass_count == self.pass_count - 1:
            self._accumulate_sum("squares", centered.square_().sum(0))

    def _accumulate_sum(self, key: str | int, term: Tensor) -> None:
        if key not in self._sums:
            self._sums[key] = term.new_zeros(term.shape, dtype=torch.float64)
        # Chunked, because converting all of `term` to float64 would allocate twice its size.
        chunk_count = 1 + term.numel() // 2**20
        for total, chunk in zip(
            self._sums[key].chunk(chunk_count), term.chunk(chunk_count), strict=True
        ):
            total += chunk

    def finish_pass(self) -> None:
        self._finished_pass_count += 1
        for total in self._sums.values():
            self.distributed.all_reduce_sum(total)
        if self._finished_pass_count == self.pass_count:
            return
        if self._finished_pass_count == 1:
            self.sample_count = sum(self.distributed.all_gather_object(self.sample_count))
            require(
                self.sample_count >= 2, f"a prior needs at least 2 images, got {self.sample_count}"
            )
            self._mean = (self._sums["total"] / self.sample_count).float()
            dimension = len(self._mean) // self._block_count
            rank = self.options.rank or get_default_rank(len(self._mean))
            self._rank = min(rank, self.sample_count - 1, dimension)
            check_factor_size(len(self._mean), self._rank * self._block_count)
            basis_width = min(self._rank + max(OVERSAMPLING_COLUMNS, self._rank // 8), dimension)
            generator = torch.Generator().manual_seed(self.seed)
            sketch = torch.randn(self._block_count, dimension, basis_width, generator=generator)
            sketch = sketch.to(self._mean.device)
        else:
            sketch = torch.stack(
                [self._sums[block].float() for block in range(self._block_count)]
            ).mT
        self._basis = torch.linalg.qr(sketch).Q.contiguous()
        self._sums = {}

    def to_gaussian(self) -> Gaussian:
        """Return the fitted Gaussian on the CPU. All passes must be finished."""
        means = {key: total / (self.sample_count - 1) for key, total in self._sums.items()}
        factor = torch.block_diag(
            *(
                _compute_nystrom_factor(basis.double(), means[block].T, self._rank)
                for block, basis in enumerate(self._basis)
            )
        )
        diagonal = (means["squares"] - factor.square().sum(1)).clamp_min(0) + self.options.floor
        return Gaussian(self._mean.cpu(), Covariance(factor.float().cpu(), diagonal.float().cpu()))


def _compute_nystrom_factor(basis: Tensor, sketch: Tensor, rank: int) -> Tensor:
    """Return U [d, rank], where UUᵀ is the leading part of Y(QᵀY)⁻¹Yᵀ for basis Q and sketch Y."""
    core = basis.T @ sketch
    eigenvalues, eigenvectors = torch.linalg.eigh((core + core.T) / 2)
    # Directions whose variance is float32 rounding noise must not be inverted.
    inverse_sqrt = torch.where(eigenvalues > 1e-7 * eigenvalues[-1], eigenvalues.rsqrt(), 0)
    root = sketch @ (eigenvectors * inverse_sqrt)
    return root @ torch.linalg.eigh(root.T @ root).eigenvectors.flip(1)[:, :rank]
