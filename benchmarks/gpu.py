"""Check cfimg on a GPU within eight minutes, and print one table of results and times.

It runs from the checkout and needs no network. Each step has its own process and timeout, so that
a device error or a hang does not stop the later steps.
"""

import argparse
import subprocess
import sys
import time

from benchmarks.common import ROOT, describe_hardware
from benchmarks.gpu_steps import STEPS, run_step
from cfimg.report.tables import format_markdown_table

TOTAL_TIMEOUT, STEP_TIMEOUT = 450, 150  # in seconds


def run_in_subprocess(name: str, arguments: list[str], timeout: float) -> tuple[bool, str]:
    """Return whether the step passed, and its last line of output or the cause of its failure."""
    command = [sys.executable, "-m", "benchmarks.gpu", *arguments, "--step", name]
    try:
        process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        return False, f"FAILED: timeout after {timeout:.0f} s"
    if process.returncode:
        print(process.stdout, process.stderr, file=sys.stderr, flush=True)
        return False, f"FAILED: exit status {process.returncode}"
    return True, process.stdout.splitlines()[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--images", type=int, default=10_000, help="images in a large job")
    parser.add_argument("--step", choices=STEPS, help="run this step alone, in this process")
    options = parser.parse_args()
    if options.step:
        print(run_step(options.step, options.device, options.images))
        return
    deadline = time.monotonic() + TOTAL_TIMEOUT
    print(describe_hardware(options.device), flush=True)
    records, has_failure = [], False
    for name in STEPS:
        start = time.monotonic()
        timeout = max(0, min(STEP_TIMEOUT, deadline - start))
        has_passed, summary = run_in_subprocess(name, sys.argv[1:], timeout)
        has_failure |= not has_passed
        seconds = f"{time.monotonic() - start:.0f}"
        records.append({"step": name, "result": summary, "seconds": seconds})
    print(format_markdown_table(records))
    raise SystemExit(has_failure)


if __name__ == "__main__":
    main()
