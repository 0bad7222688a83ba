"""The effect of the prior's rank on the counterfactuals, on validation images."""

import argparse
from functools import partial

import cfimg
from benchmarks.common import (
    compute_oracle_agreement,
    describe_hardware,
    format_mean_l2,
    measure_time,
    sample_other_targets,
)
from cfimg.report.tables import format_markdown_table

RANKS = (784, 256, 128, 64, 32, 16, 4)  # the first is the full covariance


def compare_ranks(name: str, image_count: int) -> list[dict[str, str]]:
    checkpoint = cfimg.load(name)
    data = checkpoint.load_data()
    images = data.validation.sample(image_count, seed=0).images
    explain = partial(
        cfimg.explain, checkpoint.model, images, sample_other_targets(checkpoint, images)
    )
    runs = {
        rank: measure_time(partial(explain, prior=cfimg.fit_prior(data.train.images, rank=rank)), 3)
        for rank in RANKS
    }
    full_rank_result = runs[RANKS[0]][0]
    return [
        {
            "rank": str(rank),
            "seconds": f"{seconds:.2f}",
            "L2": format_mean_l2(result.change),
            "oracle": f"{compute_oracle_agreement(checkpoint, result).mean():.1%}",
            "from full rank": format_mean_l2(result.images - full_rank_result.images),
        }
        for rank, (result, seconds) in runs.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=512)
    image_count = parser.parse_args().images
    print(f"{image_count} validation images, random targets, α = 0.99; {describe_hardware('auto')}")
    for name in ("fashion-mnist", "mnist"):
        print(f"\n{name}\n\n{format_markdown_table(compare_ranks(name, image_count))}", flush=True)


if __name__ == "__main__":
    main()
