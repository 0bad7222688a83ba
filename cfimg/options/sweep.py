"""The options of `cfimg sweep`."""

import re
from dataclasses import dataclass, field

from cfimg.errors import CfimgError
from cfimg.options.fields import MAX_SEED, CommandOptions, option
from cfimg.options.tracking import WandbOptions
from cfimg.runtime.limits import MAX_TRIALS


@dataclass(frozen=True)
class SweepOptions(CommandOptions):
    """Run the trials of a W&B sweep file on this machine, and compare them."""

    file: str = option("", "a grid or random sweep file, or a bundled one's name", positional=True)
    out: str | None = option(None, "output directory; by default out/sweep-FILE")
    count: int | None = option(
        None, "maximum number of trials; by default run_cap", ge=1, le=MAX_TRIALS
    )
    shard: str = option("0/1", "i/n runs every nth trial; i goes from 0 to n - 1, or from 1 to n")
    seed: int = option(0, "seed of a random sweep", ge=0, le=MAX_SEED)
    overwrite: bool = option(False, "replace another sweep, or outdated trials, in --out")
    wandb: WandbOptions = field(default_factory=WandbOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.parse_shard()

    def parse_shard(self) -> tuple[int, int]:
        """Return (0-based shard index, shard count)."""
        match = re.fullmatch(r"(\d+)/([1-9]\d*)", self.shard)
        if not match or int(match[1]) > int(match[2]):
            raise CfimgError(f"shard must be i/n with i <= n, such as 0/4, got {self.shard!r}")
        return int(match[1]) % int(match[2]), int(match[2])
