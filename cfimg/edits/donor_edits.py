"""Edits that copy a property of a random real image, the donor: the base class, and statistics."""

import torch
from torch import Tensor

from cfimg.data.pixels import to_float, to_uint8
from cfimg.edits.edit import ClassPair, Edit, Intervention

MAX_DONORS = 64
_RIDGE_PENALTY = 0.3  # relative to the mean squared norm of the centered features
_MAX_AMPLITUDE_GAIN = 8.0


class DonorEdit(Edit):
    """Copies from a target-class donor. The control copies from a source-class donor.

    Both have the same seams and artifacts, so their difference is due to the donor's class.

    Attributes:
        donors, control_donors: uint8 [M, C, H, W], of the target and of the source class.
    """

    def __init__(self, pair: ClassPair) -> None:
        if "donors" not in pair.cache:
            pair.cache["donors"] = [to_uint8(x[:MAX_DONORS]) for x in (pair.targets, pair.sources)]
        self.donors, self.control_donors = pair.cache["donors"]
        self.seed = pair.seed

    @classmethod
    def fit(cls, pair: ClassPair) -> Edit | None:
        return cls(pair)

    def transfer_property(self, images: Tensor, donors: Tensor) -> Tensor:
        """Return each of `images` [N, C, H, W] with the property of its row of `donors`."""
        raise NotImplementedError

    def extract_features(self, images: Tensor) -> Tensor:
        """Return the property as vectors [N, F]."""
        raise NotImplementedError

    def apply(self, images: Tensor) -> Tensor:
        return self._apply_donors(images, self.donors)

    def apply_control(self, images: Tensor) -> Tensor:
        return self._apply_donors(images, self.control_donors)

    def _apply_donors(self, images: Tensor, donors: Tensor) -> Tensor:
        indices = self.sample_indices(images, len(donors))
        return self.transfer_property(images, to_float(donors[indices]))

    def sample_indices(self, images: Tensor, count: int) -> Tensor:
        """Return [N]: a uniform integer in [0, count), determined by each image and the seed."""
        fractions = (self.create_generator(images).sample_uniform(1)[:, 0] + 1) / 2
        return (fractions * count).long().clamp_max(count - 1)

    def score(self, images: Tensor) -> Tensor:
        """Return a ridge regression on the features: about −1 for sources, and 1 for targets."""
        sources, targets = (
            self.extract_features(to_float(donors)) for donors in (self.control_donors, self.donors)
        )
        center = (sources.mean(0) + targets.mean(0)) / 2
        features = torch.cat([sources, targets]) - center
        signs = torch.cat([-torch.ones(len(sources)), torch.ones(len(targets))])
        gram = features @ features.T
        gram.diagonal().add_(_RIDGE_PENALTY * gram.diagonal().mean() + 1e-8)
        weights = features.T @ torch.linalg.solve(gram, signs)
        return (self.extract_features(images) - center) @ weights

    def create_intervention(self, sources: Tensor, targets: Tensor) -> Intervention:
        """Edit every image, so that a seam says nothing about the class."""

        def transfer_cue(images: Tensor, _: Tensor, shows_cue: Tensor) -> Tensor:
            source_donors, target_donors = (
                donors[torch.randint(len(donors), (len(images),))] for donors in (sources, targets)
            )
            donors = target_donors.where(shows_cue.view(-1, 1, 1, 1), source_donors)
            return self.transfer_property(images, donors)

        return transfer_cue


class Histogram(DonorEdit):
    name, description, is_broad = "histogram", "Matching the histogram", True

    def transfer_property(self, images: Tensor, donors: Tensor) -> Tensor:
        """Map each level to the donor's at the same mid-rank, so that equal pixels stay equal."""
        counts = _count_levels(images)
        ranks = counts.cumsum(2) - counts / 2
        lookup_table = torch.searchsorted(_count_levels(donors).cumsum(2), ranks)
        return lookup_table.gather(2, to_uint8(images).flatten(2).long()).view_as(images) / 255

    def extract_features(self, images: Tensor) -> Tensor:
        return _count_levels(images).cumsum(2).flatten(1) / images[0, 0].numel()


def _count_levels(images: Tensor) -> Tensor:
    """Return the histogram of each channel, [N, C, 256]."""
    levels = to_uint8(images).flatten(2).long()
    counts = torch.zeros(*levels.shape[:2], 256)
    return counts.scatter_add_(2, levels, torch.ones(()).expand(levels.shape))


class Spectrum(DonorEdit):
    name, description, is_broad = "spectrum", "Matching the radial spectrum", True

    def transfer_property(self, images: Tensor, donors: Tensor) -> Tensor:
        """Scale each ring of frequencies to the donor's RMS amplitude. Keep phases and the mean."""
        gains = (self.extract_features(donors) - self.extract_features(images)).exp()
        gains = gains.clamp(1 / _MAX_AMPLITUDE_GAIN, _MAX_AMPLITUDE_GAIN)
        spectra = torch.fft.rfft2(images) * gains[:, None, _compute_ring_indices(images)]
        return torch.fft.irfft2(spectra, images.shape[2:])

    def extract_features(self, images: Tensor) -> Tensor:
        """Return the log RMS amplitude of each ring, [N, R]. Ring 0, the mean, is set to 0."""
        rings = _compute_ring_indices(images).flatten()
        spectra = torch.fft.rfft2(images, norm="ortho")
        power = (spectra.real.square() + spectra.imag.square()).mean(1).flatten(1)
        counts = rings.bincount().clamp_min(1)
        mean_power = torch.zeros(len(images), len(counts)).index_add_(1, rings, power) / counts
        return (mean_power + 1e-7).log().div(2).index_fill(1, torch.tensor(0), 0)


def _compute_ring_indices(images: Tensor) -> Tensor:
    """Return [H, W // 2 + 1]: each frequency's radius, in cycles per longer side."""
    height, width = images.shape[2:]
    radii = torch.fft.fftfreq(height)[:, None].hypot(torch.fft.rfftfreq(width))
    return (radii * max(height, width)).round().long()
