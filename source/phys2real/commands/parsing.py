"""From the arguments to a command."""

import io
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from dataclasses import MISSING, fields, is_dataclass
from typing import Annotated, Any, Protocol, TextIO, get_args, get_origin

import tyro

from phys2real.commands.calibrate import Calibrate
from phys2real.commands.deploy import Deploy
from phys2real.commands.diagnose import Diagnose
from phys2real.commands.doctor import Doctor
from phys2real.commands.evaluate import Evaluate
from phys2real.commands.export import Export
from phys2real.commands.fit import Fit
from phys2real.commands.identify import Identify
from phys2real.commands.imitate import Imitate
from phys2real.commands.import_mesh import Import
from phys2real.commands.prior import Prior
from phys2real.commands.scan import Scan
from phys2real.commands.sheet import Sheet
from phys2real.commands.track import Track
from phys2real.commands.train import Train
from phys2real.commands.view import Demo, View
from phys2real.core.errors import InputError
from phys2real.core.terminal import note


class Command(Protocol):
    def run(self, stdout: TextIO) -> None: ...


COMMANDS: dict[str, Callable[..., Command]] = {
    "demo": Demo,
    "eval": Evaluate,
    "deploy": Deploy,
    "view": View,
    "import": Import,
    "scan": Scan,
    "sheet": Sheet,
    "prior": Prior,
    "train": Train,
    "calibrate": Calibrate,
    "diagnose": Diagnose,
    "fit": Fit,
    "identify": Identify,
    "track": Track,
    "imitate": Imitate,
    "export": Export,
    "doctor": Doctor,
}


def _hide_empty_defaults(command: Any) -> None:
    """Keep "(default: None)", "(default: False)" and "(default: )" out of the help of a command's dataclass.

    An option's own text says what leaving it out means. tyro has no setting for all options, so each is annotated.
    """
    for option in fields(command):
        kind = get_args(option.type)[0] if get_origin(option.type) is Annotated else option.type
        if is_dataclass(kind):
            _hide_empty_defaults(kind)
        if option.default is MISSING and get_origin(kind) is tuple:
            hint = "(required)"
        elif option.default is None or option.default is False or option.default in ((), ""):
            hint = ""
        else:
            continue
        command.__annotations__[option.name] = Annotated[option.type, tyro.conf.arg(help_behavior_hint=hint)]


for _command in COMMANDS.values():
    _hide_empty_defaults(_command)


def parse(args: Sequence[str]) -> Command:
    complaint = io.StringIO()
    try:
        with redirect_stderr(complaint):
            command = tyro.extras.subcommand_cli_from_dict(
                COMMANDS,
                prog="phys2real",
                description="Train a Franka to push an object to a goal pose while it learns the centre of mass.",
                args=args or ["--help"],
                config=(tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone),
            )
    except SystemExit as stop:
        if not stop.code:
            raise
        raise InputError(_one_line(complaint.getvalue())) from None
    _warn_of_repeats(args)
    return command


def _warn_of_repeats(args: Sequence[str]) -> None:
    options = Counter(arg.partition("=")[0].replace("_", "-") for arg in args if re.match(r"--[a-z]", arg))
    for option, count in options.items():
        if count > 1:
            remedy = "For goals in turn, use trial.then in a --task file." if option == "--goal" else "Give it once."
            note(f"Warning: {option} is given {count} times, and only the last counts. {remedy}")


def _one_line(panel: str) -> str:
    """tyro draws its complaint in a box, under a title."""
    _, *lines = re.sub(r"\x1b\[[0-9;]*m|\[/?bold\]", "", panel).strip().splitlines()
    return " ".join(line.strip("│╰╯─ ") for line in lines).replace("Argument helptext:", "Expected:")
