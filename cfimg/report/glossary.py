"""The heading and one-line definition of each metric, flag and map in tables and reports."""

from typing import NamedTuple


class Metric(NamedTuple):
    heading: str
    format_spec: str
    definition: str


METRICS = {
    "distance": Metric(
        "distance", ".2f", "The distance that the method minimizes. It does not measure realism."
    ),
    "l1": Metric("L1", ".1f", "Sum of the absolute changes, with pixel values in [0, 1]."),
    "l2": Metric("L2", ".2f", "Euclidean norm of the change, with pixel values in [0, 1]."),
    "linf": Metric("L∞", ".2f", "Largest absolute change, with pixel values in [0, 1]."),
    "is_outlier": Metric(
        "outliers",
        ".0%",
        "Fraction further from the nearest training image than 99% of real images are.",
    ),
    "changed_pixel_fraction": Metric(
        "changed-pixel fraction",
        ".0%",
        "Fraction of pixels that change by more than 8/255 (thresholded L0; sparsity).",
    ),
    "oracle": Metric(
        "oracle agreement",
        ".1%",
        "Fraction for which the oracle, an independently trained classifier, predicts the target.",
    ),
    "oracle_change": Metric(
        "oracle change", ".3g", "Change of the prediction of an independently trained regressor."
    ),
    "augmented_validity": Metric(
        "validity under augmentation",
        ".0%",
        "Fraction still predicted as the target after a random shift, scaling and noise.",
    ),
    "cout": Metric(
        "COUT",
        ".2f",
        "Area under p(target) − p(source) as the largest changes are applied first; 1 is best.",
    ),
    "c2st_accuracy": Metric(
        "C2ST accuracy",
        ".2f",
        "Accuracy of a classifier two-sample test against real images; 0.5 is best.",
    ),
    "fid": Metric(
        "FID, ResNet-18", ".1f", "Fréchet distance to the features of real images; 0 is best."
    ),
    "ynn": Metric(
        "yNN", ".2f", "Fraction of the 5 nearest training images that are predicted as the target."
    ),
    "implausibility": Metric(
        "implausibility", ".2f", "Mean L2 to the 5 nearest training images of the target class."
    ),
    "redundancy": Metric(
        "redundancy",
        ".0f",
        "Number of changed pixels that can each be reverted with the target still predicted.",
    ),
    "diversity": Metric(
        "diversity", ".2f", "Mean pairwise L2 among the counterfactuals of one reference."
    ),
}
PROBABILITY = Metric("p(target)", ".4f", "The classifier's probability of the target class.")

GLOSSARY = {metric.heading: metric.definition for metric in (*METRICS.values(), PROBABILITY)} | {
    # Summary tables
    "valid": "The saved 8-bit image meets the threshold: a probability, a logit margin or a range.",
    "already target": "References of the target class, which every count and mean excludes.",
    "validity before refinement": "Samples that were valid before they were refined.",
    "validity at full size": "Valid after the change is applied to the full-resolution image.",
    "seconds": "Wall time of the trial.",
    # Verdict table
    "oracle accuracy": (
        "Balanced accuracy of the oracle, which is ignored below chance + 0.6 × (1 − chance)."
    ),
    "oracle target rate on the inputs": (
        "Fraction of references for which the oracle already predicts the target."
    ),
    "oracle flip rate": "Oracle agreement on the references that it does not assign to the target.",
    "prior-only flip rate": (
        "Fraction for which the prior shift, or a donor, alone changes the prediction."
    ),
    "perturbation consistency": (
        "Similarity of the changes across references; ≥ 1 suggests a shortcut (≥ 1.3 if plausible)."
    ),
    # Flags
    "outlier": "Further from the training images than 99% of real images; the verdict omits it.",
    "oracle disagrees": "The oracle does not predict the target for this counterfactual.",
    "oracle predicts the target for the input": "The oracle's agreement is uninformative here.",
    "prior-only flip": "The prior shift, or a donor, alone changes the prediction.",
    "not robust to augmentation": (
        "The target is no longer predicted after a random shift, scaling and noise."
    ),
    # Audit table
    "flip rate": "Fraction of held-out images whose prediction the edit flips to the target.",
    "control flip rate": "The same edit from a source-class donor, or noise of equal size.",
    "accuracy, cue disagrees": "On unedited held-out images that show the other class's cue.",
    # Maps
    "change": "Counterfactual − reference, on a square-root scale: red is brighter, blue darker.",
    "attribution": "Integrated gradients of the target's log-odds: green for, purple against.",
}
REGRESSION_GLOSSARY = {  # replaces entries of `GLOSSARY`
    "already target": "References in the target range, which every count and mean excludes.",
    "oracle accuracy": "Fraction of pairs that the oracle ranks correctly; it is ignored below "
    "80%.",
    "oracle agreement": "Fraction for which the oracle moves at least half as far as is required.",
    "oracle disagrees": "The oracle's prediction moves less than half as far as is required.",
    "validity under augmentation": (
        "Fraction still halfway to the range after a random shift, scaling and noise."
    ),
    "attribution": "Integrated gradients of the prediction: green toward the range, purple away.",
}
INTERVAL_NOTE = "Parentheses give 95% Wilson confidence intervals."


def get_heading(name: str) -> str:
    """Return a metric's heading, or `name` itself for any other column."""
    return METRICS[name].heading if name in METRICS else name
