"""The `phys2real` command: exit status, and keeping standard output for results alone.

Whatever is slow to import waits until `execute` can catch Ctrl-C.
"""

import _thread
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from phys2real.core.errors import InputError, Phys2RealError, interrupted
from phys2real.core.processes import DEBUG
from phys2real.core.text import printable

if TYPE_CHECKING:
    from phys2real.commands.parsing import Command


def _interrupt(number: int, frame: object) -> None:
    interrupted.set()
    raise KeyboardInterrupt


def _fail(message: object, status: int) -> int:
    print(f"phys2real: {printable(' '.join(str(message).split()))}", file=sys.stderr)
    return status


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg = printable(record.getMessage())
    record.args = ()
    return True


def _interrupt_again(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python drops a Ctrl-C that lands in a `__del__`, and every Warp array has one."""
    if issubclass(unraisable.exc_type, KeyboardInterrupt):
        threading.Timer(0.05, _thread.interrupt_main, [signal.SIGTERM]).start()
    else:
        sys.__unraisablehook__(unraisable)


def _thread_failed(failure: threading.ExceptHookArgs) -> None:
    """TensorBoard's writer hands a full disk on to the main thread, which reports it."""
    if DEBUG or not issubclass(failure.exc_type, OSError):
        threading.__excepthook__(failure)


def main(args: Sequence[str] | None = None) -> int:
    """Run the command that the arguments name, by default the process's own, and return its exit status."""

    def parse_arguments() -> "Command":
        from phys2real.commands.parsing import parse

        return parse(sys.argv[1:] if args is None else args)

    return execute(parse_arguments)


def execute(parse: Callable[[], "Command"]) -> int:
    """Return 0 when done, 2 for bad input and 1 for any other failure."""
    os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")  # or importing rsl-rl fails where git is not installed
    signal.signal(signal.SIGTERM, _interrupt)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job ignores it, and should
        signal.signal(signal.SIGINT, _interrupt)
    sys.unraisablehook = _interrupt_again
    threading.excepthook = _thread_failed
    assert logging.lastResort is not None
    logging.lastResort.addFilter(_make_printable)
    try:
        from phys2real.commands.output import reserved_stdout

        command = parse()
        with reserved_stdout() as stdout:
            command.run(stdout)
    except InputError as error:
        return _fail(error, 2)
    except Phys2RealError as error:
        if DEBUG and error.__cause__ is not None:  # a user's method has raised
            raise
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
    finally:
        interrupted.clear()
    return 0
