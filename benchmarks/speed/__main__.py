"""Print every speed table. Needs the `benchmarks` extra, the public data and two timm models."""

import argparse
import time

from benchmarks.common import describe_hardware
from benchmarks.speed import coverage, overheads, paper, peers
from cfimg.report.tables import format_markdown_table
from cfimg.runtime.devices import choose_device

BENCHMARKS = {
    "paper": paper.compare_with_paper,
    "ddn": peers.compare_with_ddn,
    "dice": peers.compare_with_dice_ml,
    "pca": peers.compare_with_randomized_pca,
    "repeat": overheads.time_repeated_call,
    "step": overheads.time_search_step,
    "epoch": overheads.time_training_epoch,
    "start": overheads.time_generate_process,
    "python": coverage.time_python_api,
    "commands": coverage.time_commands,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS)
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    device, start = choose_device(arguments.device), time.perf_counter()
    print(describe_hardware(arguments.device))
    for name in arguments.only:
        benchmark = BENCHMARKS[name]
        print(
            f"\n{benchmark.__doc__}\n\n{format_markdown_table(list(benchmark(device)))}", flush=True
        )
    print(f"\n{(time.perf_counter() - start) / 60:.1f} minutes in all")


if __name__ == "__main__":
    main()
