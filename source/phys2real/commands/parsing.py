"""From the command-line arguments to a command's config."""

import io
import pkgutil
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stderr
from dataclasses import fields, make_dataclass

import tyro

from phys2real.commands.config import CommandConfig, config_from, parser_class
from phys2real.core.errors import InputError
from phys2real.core.options import flag_of, spec_of
from phys2real.core.terminal import note

COMMANDS = {
    "demo": "demo:DemoConfig",
    "eval": "evaluate:EvaluateConfig",
    "deploy": "deploy:DeployConfig",
    "view": "view:ViewConfig",
    "import": "import_mesh:ImportConfig",
    "scan": "scan:ScanConfig",
    "sheet": "scan:SheetConfig",
    "prior": "prior:PriorConfig",
    "train": "train:TrainConfig",
    "calibrate": "calibrate:CalibrateConfig",
    "check-arm": "check_arm:CheckArmConfig",
    "diagnose": "diagnose:DiagnoseConfig",
    "fit": "fit:FitConfig",
    "identify": "identify:IdentifyConfig",
    "track": "track:TrackConfig",
    "imitate": "imitate:ImitateConfig",
    "export": "export:ExportConfig",
    "doctor": "doctor:DoctorConfig",
}
"""Each command's config class in this package, in the order of `--help`. A command imports only its own module."""
_STYLE = (tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone)


def config_class(command: str) -> type[CommandConfig]:
    """The config class of one of the `COMMANDS`."""
    return pkgutil.resolve_name(f"{__package__}.{COMMANDS[command]}")


def parse(args: Sequence[str]) -> CommandConfig:
    """The config that the arguments describe, not yet checked. A usage error raises `InputError`; --help exits."""
    complaint = io.StringIO()
    try:
        with redirect_stderr(complaint):
            if not args or args[0] not in COMMANDS:
                _show_commands(args or ["--help"])
            config = config_class(args[0])
            parsed: object = tyro.cli(parser_class(config), prog=f"phys2real {args[0]}", args=args[1:], config=_STYLE)
    except SystemExit as stop:
        if not stop.code:
            raise
        raise InputError(_with_help_of_choice(_one_line(complaint.getvalue()), args[0])) from None
    _warn_of_repeats(args)
    return config_from(config, parsed)


def _show_commands(args: Sequence[str]) -> None:
    """Print the help that lists the commands, or complain that the first argument is none of them, and exit."""
    summaries = {command: (config_class(command).__doc__ or "").partition("\n")[0] for command in COMMANDS}
    tyro.extras.subcommand_cli_from_dict(
        {command: make_dataclass(command, [], namespace={"__doc__": text}) for command, text in summaries.items()},
        prog="phys2real",
        description="Push objects to goal poses with a robot arm, while estimating their centres of mass.",
        args=args[:1],
        config=_STYLE,
    )


def _warn_of_repeats(args: Sequence[str]) -> None:
    """Warn of an option that is given twice, since only the last counts."""
    options = Counter(arg.partition("=")[0].replace("_", "-") for arg in args if re.match(r"--[a-z]", arg))
    for option, count in options.items():
        if count > 1:
            remedy = "For goals in turn, use trial.then in a --task file." if option == "--goal" else "Give it once."
            note(f"Warning: {option} is given {count} times, and only the last counts. {remedy}")


def _one_line(panel: str) -> str:
    """tyro's complaint as one line, without the box and the title that tyro draws around it."""
    _, *lines = re.sub(r"\x1b\[[0-9;]*m|\[/?bold\]", "", panel).strip().splitlines()
    complaint = " ".join(line.strip("│╰╯─ ") for line in lines).replace("Argument helptext:", "Expected:")
    return re.sub(r"\s+Perhaps you meant:", ". Perhaps you meant:", complaint)


def _with_help_of_choice(complaint: str, command: str) -> str:
    """A complaint about an invalid choice, with that option's help, and without tyro's inner choice 'None'."""
    refused = re.match(r"(invalid choice .* for argument '(--[\w-]+)'.*?) For full helptext", complaint)
    if refused is None:
        return complaint
    texts = [spec_of(each).help for each in fields(config_class(command)) if flag_of(each) == refused[2]]
    return " ".join([re.sub("'None', |, 'None'", "", refused[1]), *texts])
