"""The sweep command."""

import io
import os
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from cfimg.cli.generate import GenerateRun
from cfimg.cli.parsing import find_config, parse_options
from cfimg.cli.runs import ResourceCache, Run, execute_tracked
from cfimg.cli.train import TrainRun
from cfimg.errors import CfimgError, require
from cfimg.options import GenerateOptions, SweepOptions, TrainOptions, WandbOptions
from cfimg.runtime.devices import configure_malloc
from cfimg.runtime.distributed import detect_launch_environment
from cfimg.runtime.outputs import DirectoryLockedError
from cfimg.sweep.directory import SweepDirectory, TrialRecord
from cfimg.sweep.plan import SweepPlan, Trial, read_plan
from cfimg.sweep.summary import write_summary
from cfimg.tracking import require_login

_COMMANDS: dict[str, Any] = {
    "generate": (GenerateOptions, GenerateRun),
    "train": (TrainOptions, TrainRun),
}


def run_sweep(options: SweepOptions) -> None:
    require(
        detect_launch_environment().world_size == 1,
        "sweep requires world_size=1: start independent processes with --shard i/n",
    )
    configure_malloc()
    path = find_config(options.file, "configs/sweeps")
    plan = read_plan(path, options.count, options.seed)
    if options.seed and not plan.is_random:
        options.raise_if_set(["seed"], "on a grid")
    out = Path(options.out or f"out/sweep-{path.stem}").expanduser()
    runner = _TrialRunner(plan, SweepDirectory(out, plan, options.overwrite), options)
    shard, shard_count = options.parse_shard()
    with runner.directory.acquire_lock(shard=f"{shard}of{shard_count}"):
        runner.claim_directory()
        for trial in plan.trials[shard::shard_count]:
            status = runner.run_trial(trial)
            print(f"trial {trial.number}, {trial.format_title()}: {status}", flush=True)
        records = write_summary(plan, runner.directory)
    failed = [record for record in records if record.error]
    print(
        f"{len(records) - len(failed)} of {len(plan.trials)} trials are finished"
        + (f", and {len(failed)} failed" if failed else "")
        + f". Wrote {out / 'report.html'}, with sweep.csv and tradeoff.png."
    )
    shard_records = [record for record in records if record.number % shard_count == shard]
    if shard_records and all(record.error for record in shard_records):
        raise CfimgError(f"every trial failed; first error: {shard_records[0].error}")


class _TrialRunner:
    def __init__(self, plan: SweepPlan, directory: SweepDirectory, options: SweepOptions) -> None:
        self.plan, self.directory, self.options = plan, directory, options
        self.resources = ResourceCache()
        self._options_class, self._run_class = _COMMANDS[plan.command]
        require_login(options.wandb)
        self._require_runnable_trial(lambda trial_options: require_login(trial_options.wandb))

    def claim_directory(self) -> None:
        """Replace another sweep only once a trial has resolved and read its inputs."""
        if self.directory.is_another_run:
            self._require_runnable_trial(lambda options: self._run_class(options, self.resources))
        arguments = {text for trial in self.plan.trials for text in self.plan.get_arguments(trial)}
        values = {argument.partition("=")[2] or argument for argument in arguments}
        self.directory.replace_other_sweep([*map(Path, filter(os.path.exists, values))])

    def _require_runnable_trial(self, check: Callable[[Any], object]) -> None:
        """Raise the first error if `check` fails for every trial, i.e. the file is invalid."""
        errors = []
        for trial in self.plan.trials:
            try:
                check(self._parse_trial_options(trial))
                return
            except CfimgError as error:
                errors.append(error)
        raise errors[0]

    def _parse_trial_options(self, trial: Trial) -> Any:
        arguments = self.plan.get_arguments(trial)
        options = parse_options(self._options_class, f"cfimg {self.plan.command}", arguments)
        if getattr(options, "figure", None):
            raise CfimgError("--figure is not supported in a sweep: remove it")
        overrides = vars(self.options.wandb).items() - vars(WandbOptions()).items()
        wandb_options = replace(options.wandb, **dict(overrides))
        group = wandb_options.group or f"sweep-{self.plan.content_hash[:6]}"
        if wandb_options.get_requested_mode():
            wandb_options = replace(
                wandb_options,
                group=group,
                name=f"{wandb_options.name or group}-{trial.number}",
                project=wandb_options.project or self.plan.project,
                entity=wandb_options.entity or self.plan.entity,
            )
        # Overwriting is safe: `run_trial` protects finished results in the trial's directory.
        out = str(self.directory.get_trial_path(trial.number))
        return replace(options, out=out, overwrite=True, wandb=wandb_options)

    def run_trial(self, trial: Trial) -> str:
        """Run and record `trial` unless it has already finished, and return a status line."""
        previous_record, start = self.directory.load_record(trial.number), time.perf_counter()
        finished_record = previous_record if previous_record and not previous_record.error else None
        try:
            options = self._parse_trial_options(trial)
            run: Run = self._run_class(options, self.resources)
            if finished_record and finished_record.version == run.content_hash:
                return "finished earlier"
            require(
                not finished_record or self.options.overwrite,
                f"the checkpoint, the images or cfimg have changed since trial {trial.number} ran: "
                "choose another --out, or pass --overwrite",
            )
            finished_record = None
            self.directory.clear_record(trial.number)
            with redirect_stdout(io.StringIO()) as stdout:
                result = execute_tracked(run, options.wandb)
        except Exception as error:  # one failed trial must not abort the others
            if finished_record or isinstance(error, DirectoryLockedError):
                raise
            cause = " ".join(str(error).split())
            cause = cause if isinstance(error, CfimgError) else f"{type(error).__name__}: {cause}"
            self.directory.save_record(TrialRecord(trial.number, error=cause))
            return f"failed: {cause}"
        seconds = time.perf_counter() - start
        location = result.directory.relative_to(self.directory.path).as_posix()
        rows, metrics = result.results.rows, result.metrics
        record = TrialRecord(trial.number, run.content_hash, metrics, rows, location, seconds)
        self.directory.save_record(record, stdout.getvalue())
        metric = self.plan.metric
        value = f"{metric} {metrics[metric]:.4g}" if metric in metrics else "done"
        return f"{value}, {seconds:.1f} s"
