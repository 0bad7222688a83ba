"""The command-line interface. Arguments are parsed and validated before torch is imported."""

import io
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from cfimg.cli.parsing import parse_options
from cfimg.errors import CfimgError, require
from cfimg.options import GenerateOptions, SweepOptions, TrainOptions
from cfimg.options.audit import AuditCommandOptions
from cfimg.options.export import ExportCommandOptions as ExportOptions
from cfimg.options.repair import RepairCommandOptions
from cfimg.options.tracking import get_agent_trial_id
from cfimg.runtime.signals import Terminated, raise_on_sigterm

_USAGE = f"""usage: cfimg COMMAND [--help] [--OPTION VALUE ...]

  generate  {GenerateOptions.__doc__}
  audit     {AuditCommandOptions.__doc__}
  repair    {RepairCommandOptions.__doc__}
  export    {ExportOptions.__doc__}
  train     {TrainOptions.__doc__}
  sweep     {SweepOptions.__doc__}"""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run `cfimg COMMAND ...` and return its exit status. Errors print one line to stderr."""
    command, *command_arguments = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):  # not every terminal can print α
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with raise_on_sigterm():
            _run_command(command, command_arguments)
    except (CfimgError, OSError) as error:
        print("error:", *str(error).split(), file=sys.stderr)
        return 2
    except (KeyboardInterrupt, Terminated) as interrupt:
        print("interrupted: run the same command again to resume", file=sys.stderr)
        return 128 + (signal.SIGTERM if isinstance(interrupt, Terminated) else signal.SIGINT)
    return 0


def _run_command(command: str, arguments: Sequence[str]) -> None:
    if command == "generate":
        options = parse_options(GenerateOptions, "cfimg generate", arguments)
        if options.figure is None:
            _execute_run(options)
        else:
            from cfimg.cli.figures import make_figures

            make_figures(options)
    elif command == "train":
        _execute_run(parse_options(TrainOptions, "cfimg train", arguments))
    elif command == "audit":
        audit_options = parse_options(AuditCommandOptions, "cfimg audit", arguments)
        from cfimg.cli.audit import run_audit

        run_audit(audit_options)
    elif command == "repair":
        repair_options = parse_options(RepairCommandOptions, "cfimg repair", arguments)
        repair_options.require_inputs()
        from cfimg.cli.repair import run_repair_command

        run_repair_command(repair_options)
    elif command == "export":
        export_options = parse_options(ExportOptions, "cfimg export", arguments)
        from cfimg.cli.export import run_export

        run_export(export_options)
    elif command == "sweep":
        sweep_options = parse_options(SweepOptions, "cfimg sweep", arguments)
        from cfimg.cli.sweep import run_sweep

        run_sweep(sweep_options)
    elif command in ("-h", "--help"):
        print(_USAGE)
    else:
        raise CfimgError(
            f"unknown command {command!r}: use generate, audit, repair, export, train or sweep"
        )


def _execute_run(options: GenerateOptions | TrainOptions) -> None:
    from cfimg.cli.generate import GenerateRun
    from cfimg.cli.runs import ResourceCache, Run, execute_tracked
    from cfimg.cli.train import TrainRun
    from cfimg.runtime.devices import configure_malloc
    from cfimg.runtime.distributed import init_distributed
    from cfimg.tracking import require_login

    configure_malloc()
    if trial_id := get_agent_trial_id():
        options = replace(options, out=str(Path(options.out or "out/sweeps", trial_id)))
    with (
        init_distributed() as distributed,
        redirect_stdout(sys.stdout if distributed.is_rank_zero else io.StringIO()),
    ):
        config = options.as_config()
        require(
            all(other == config for other in distributed.all_gather_object(config)),
            "the options differ between ranks: launch each configuration as a separate job",
        )
        distributed.run_on_rank_zero(lambda: require_login(options.wandb))
        resources = ResourceCache(distributed)
        run: Run = (
            TrainRun(options, resources)
            if isinstance(options, TrainOptions)
            else GenerateRun(options, resources)
        )
        execute_tracked(run, options.wandb, distributed)
