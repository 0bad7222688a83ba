"""cfimg compared with foolbox, dice-ml and scikit-learn."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from typing import Any, cast

import torch
import yaml
from torch import Tensor, nn

import cfimg
from benchmarks.common import measure_time
from benchmarks.speed.cases import (
    RESNET,
    RESNET_50,
    VIT,
    BenchmarkCase,
    load_all_small_cases,
    load_cats_vs_dogs,
    load_pretrained_case,
)
from cfimg.data.pixels import quantize, to_float
from cfimg.domains.spaces import LogitSpace
from cfimg.domains.tables import TableDomain
from cfimg.metrics.per_sample import compute_diversity
from cfimg.models.adapter import ModelAdapter
from cfimg.objectives import compute_class_log_odds
from cfimg.paper.table_setup import TableSetup, create_table_setup
from cfimg.runtime.files import get_bundled_path
from cfimg.training.job import Job


class _ConfidenceBoundaryModel(nn.Module):
    """Two logits whose boundary is p(target) = 0.99, since DDN stops at a boundary.

    Images are rounded to 8 bits with a straight-through gradient, as in cfimg's search.
    """

    def __init__(self, model: nn.Module, targets: Tensor) -> None:
        super().__init__()
        self.model, self.targets = model, targets

    def forward(self, images: Tensor) -> Tensor:
        logits = self.model(images + (quantize(images.detach()) - images.detach()))
        target_logit = logits.gather(1, self.targets[:, None])[:, 0]
        return torch.stack(
            [
                target_logit - compute_class_log_odds(logits, self.targets) + math.log(99),
                target_logit,
            ],
            dim=1,
        )


def _run_ddn(case: BenchmarkCase, steps: int = 100) -> Tensor:
    """Return DDN's images, computed with the batch size that cfimg selects for the model."""
    import foolbox

    batch_size, batches = ModelAdapter(case.model, case.prior.shape, case.device).batch_size, []
    for images, targets in zip(
        case.images.split(batch_size), case.targets.split(batch_size), strict=True
    ):
        images, targets = to_float(images.to(case.device)), targets.to(case.device)
        boundary_model = _ConfidenceBoundaryModel(case.model, targets).eval()
        batches.append(
            foolbox.attacks.DDNAttack(steps=steps).run(
                foolbox.PyTorchModel(boundary_model, (0, 1), case.device),
                images,
                foolbox.criteria.TargetedMisclassification(torch.ones_like(targets)),
            )
        )
    return quantize(torch.cat(batches).detach().cpu())


def compare_with_ddn(device: torch.device) -> Iterator[dict[str, str]]:
    """wachter against foolbox's DDN at 100 steps, both in float32 and rounded to 8 bits."""
    cases = [case.select_first(128) for case in load_all_small_cases(device)]
    for architecture, size, count in ((RESNET, 64, 48), (RESNET_50, 64, 32), (VIT, 96, 16)):
        cases.append(load_pretrained_case(architecture, size, device).select_first(count))
    for case in cases:
        _run_ddn(case, steps=1)
        explain = partial(case.explain, method="wachter", precision="float32")
        (result, seconds), (ddn_images, ddn_seconds) = (
            measure_time(explain, 3 if case.oracle else 1),
            measure_time(partial(_run_ddn, case)),
        )
        validities = [case.is_valid(images) for images in (result.images, ddn_images)]
        is_both_valid = validities[0] & validities[1]
        l2 = [
            (x - result.references)[is_both_valid].flatten(1).norm(dim=1)
            for x in (result.images, ddn_images)
        ]
        yield {
            "classifier": case.title,
            "seconds": f"{seconds:.2f} / {ddn_seconds:.2f}",
            "speed-up": f"{ddn_seconds / seconds:.1f}×",
            "L2 over DDN": f"{l2[0].mean() / l2[1].mean() - 1:+.1%}",
            "median": f"{(l2[0] / l2[1]).median() - 1:+.1%}",
            "valid": f"{validities[0].float().mean():.1%} / {validities[1].float().mean():.1%}",
        }


class _DiceMlAdapter(nn.Module):
    """The same model, as a probability, on dice-ml's features, which have a column per category."""

    def __init__(self, setup: TableSetup, names: list[str]) -> None:
        super().__init__()
        self.model = setup.model
        self.order = [
            names.index(
                f"{name}_{encoding.categories[1]}" if hasattr(encoding, "categories") else str(name)
            )
            for name, encoding in cast(TableDomain, setup.prior.domain).columns.encodings.items()
        ]

    def forward(self, features: Tensor) -> Tensor:
        return self.model(features[..., self.order]).softmax(-1)[..., 1:]


def _create_dice_ml(setup: TableSetup, table: Any) -> Any:
    import dice_ml

    numeric_columns = list(table.rows.select_dtypes("number"))
    frame = table.rows.astype(dict.fromkeys(table.rows.columns.difference(numeric_columns), object))
    data = dice_ml.Data(
        dataframe=frame.assign(label=table.labels),
        continuous_features=numeric_columns,
        outcome_name="label",
    )
    model = _DiceMlAdapter(setup, list(data.one_hot_encode_data(frame).columns))
    return dice_ml.Dice(data, dice_ml.Model(model, backend="PYT", func="ohe-min-max"), "gradient")


def compare_with_dice_ml(device: torch.device) -> Iterator[dict[str, str]]:
    """dice against dice-ml's gradient method on Adult."""
    config = yaml.safe_load((get_bundled_path("configs") / "figures/table1.yaml").read_bytes())
    table, count = cfimg.load_table("adult"), 3
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        setup = create_table_setup(table, config["classifier"], Job(torch.device("cpu"), 0))
        references, peer = setup.test[:15], _create_dice_ml(setup, table)
        torch.manual_seed(0)
        # Its default, a linear search for sparsity, takes ten times as long on wide ranges.
        sparsity = {"posthoc_sparsity_algorithm": "binary"}
        generate = partial(
            peer.generate_counterfactuals, references, count, desired_class=1, **sparsity
        )
        explanations, peer_seconds = measure_time(generate)
    frames = [
        example.final_cfs_df if example.final_cfs_df_sparse is None else example.final_cfs_df_sparse
        for example in explanations.cf_examples_list
    ]
    numeric_columns = dict.fromkeys(table.rows.select_dtypes("number"), float)
    peer_features = torch.cat(
        [setup.prior.features(frame.astype(numeric_columns)) for frame in frames]
    )
    index = torch.arange(len(frames)).repeat_interleave(torch.tensor(list(map(len, frames))))

    def format_record(name: str, features: Tensor, index: Tensor, seconds: float) -> dict[str, str]:
        change, requested_count = (
            features - setup.prior.features(references)[index],
            count * len(references),
        )
        return {
            "search": name,
            "ms each": f"{1000 * seconds / requested_count:.1f}",
            "speed-up": f"{peer_seconds / seconds:.0f}×",
            "valid": f"{(setup.model(features).argmax(1) == 1).sum() / requested_count:.1%}",
            "L2": f"{change.norm(dim=1).mean():.2f}",
            "L1 / MAD": f"{(change / setup.prior.deviations).norm(1, dim=1).mean():.2f}",
            "diversity": f"{compute_diversity(features, index).nanmean():.2f}",
        }

    yield format_record("dice-ml", peer_features, index, peer_seconds)
    settings: dict[str, Any] = {
        "search": "dice",
        "count": count,
        "confidence": 0.5,
        "device": str(device),
    }
    for method in ("wachter", "wachter-l1", "joint"):
        explain = partial(
            cfimg.explain, setup.model, references, 1, prior=setup.prior, method=method
        )
        result, seconds = measure_time(partial(explain, **settings), repeats=3)
        yield format_record(f"dice, {method}", result.images, result.index, seconds)


def compare_with_randomized_pca(device: torch.device) -> Iterator[dict[str, str]]:
    """The Gaussian against scikit-learn, at rank 512."""
    from sklearn.decomposition import PCA

    data = load_cats_vs_dogs(64)
    images = torch.cat([data.train.images, data.validation.images])
    vectors = LogitSpace(data.train.shape).encode(to_float(images)).numpy()
    prior, seconds = measure_time(
        partial(cfimg.fit_prior, images, rank=512, device=device), repeats=3
    )
    pca, pca_seconds = measure_time(
        partial(PCA(512, svd_solver="randomized", random_state=0).fit, vectors)
    )
    variance_ratio = prior.gaussian.covariance.factor.square().sum() / pca.explained_variance_.sum()
    yield {
        "data": f"Cats vs Dogs, {len(vectors):,} × {vectors.shape[1]:,}",
        "seconds": f"{seconds:.1f} / {pca_seconds:.1f}",
        "speed-up": f"{pca_seconds / seconds:.1f}×",
        "variance kept": f"{variance_ratio:.2%}",
    }
