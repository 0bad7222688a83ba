"""The options of logging to Weights & Biases."""

import os
from dataclasses import dataclass

from cfimg.options.fields import Options, option


@dataclass(frozen=True)
class WandbOptions(Options):
    """Whether a run is logged, and what is uploaded."""

    mode: str | None = option(
        None,
        "by default $WANDB_MODE, else disabled except under an agent",
        choices=("online", "offline", "disabled"),
    )
    media: str = option(
        "none", "which images and checkpoints may be uploaded", choices=("none", "public", "all")
    )
    project: str | None = option(None, "by default $WANDB_PROJECT, or cfimg")
    entity: str | None = option(None, "the user or team")
    name: str | None = option(None, "the run's name")
    group: str | None = option(None, "the run's group")

    def resolve_mode(self) -> str:
        return self.get_requested_mode() or "disabled"

    def get_requested_mode(self) -> str | None:
        agent_mode = "online" if get_agent_trial_id() else None
        return self.mode or os.environ.get("WANDB_MODE") or agent_mode


def get_agent_trial_id() -> str | None:
    """Return "SWEEP_ID/RUN_ID", the trial's subdirectory, under a W&B sweep agent; else None."""
    ids = [os.environ.get(key) for key in ("WANDB_SWEEP_ID", "WANDB_RUN_ID")]
    return "/".join(map(str, ids)) if all(ids) else None
