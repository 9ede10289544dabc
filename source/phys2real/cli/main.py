"""The `phys2real` command: parsing, exit status, and keeping standard output for results alone."""

import io
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from typing import Protocol, TextIO

import tyro

from phys2real.cli.calibrate import Calibrate
from phys2real.cli.deploy import Deploy
from phys2real.cli.doctor import Doctor
from phys2real.cli.evaluate import Evaluate
from phys2real.cli.import_mesh import Import
from phys2real.cli.output import reserved_stdout
from phys2real.cli.prior import Prior
from phys2real.cli.train import Train
from phys2real.errors import InputError, Phys2RealError
from phys2real.quiet import DEBUG


class Command(Protocol):
    def run(self, stdout: TextIO) -> None: ...


COMMANDS: dict[str, Callable[..., Command]] = {
    "import": Import,
    "prior": Prior,
    "train": Train,
    "eval": Evaluate,
    "calibrate": Calibrate,
    "deploy": Deploy,
    "doctor": Doctor,
}


def _parse(args: Sequence[str]) -> Command:
    complaint = io.StringIO()
    try:
        with redirect_stderr(complaint):
            return tyro.extras.subcommand_cli_from_dict(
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


def _one_line(panel: str) -> str:
    """tyro draws its complaint in a box, under a title."""
    _, *lines = re.sub(r"\x1b\[[0-9;]*m", "", panel).strip().splitlines()
    return " ".join(line.strip("│╰╯─ ") for line in lines).replace("Argument helptext:", "Expected:")


def _fail(message: object, status: int) -> int:
    print(f"phys2real: {' '.join(str(message).split())}", file=sys.stderr)
    return status


def main(args: Sequence[str] | None = None) -> int:
    return execute(lambda: _parse(sys.argv[1:] if args is None else args))


def execute(parse: Callable[[], Command]) -> int:
    """Return 0 when done, 2 for bad input and 1 for any other failure."""
    os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")  # or importing rsl-rl fails where git is not installed
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        command = parse()
        with warnings.catch_warnings(action="default" if DEBUG else "ignore"), reserved_stdout() as stdout:
            command.run(stdout)
    except InputError as error:
        return _fail(error, 2)
    except Phys2RealError as error:
        return _fail(error, 1)
    except KeyboardInterrupt:
        return _fail("Stopped.", 1)
    except Exception as error:
        if DEBUG:
            raise
        if isinstance(error, OSError):
            return _fail(f"{error}. Check the path, its permissions and the free disk space.", 1)
        return _fail(
            f"{type(error).__name__}: {error}. Run `phys2real doctor`, or set PHYS2REAL_DEBUG=1 to see more.", 1
        )
    return 0
