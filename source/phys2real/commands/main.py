"""The entry point of the `phys2real` command: signals, one-line errors and the exit status.

Standard output holds only results; progress and warnings go to standard error. PHYS2REAL_DEBUG=1 shows tracebacks.
Slow imports wait until the handler for Ctrl-C is in place.
"""

import _thread
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol, TextIO

from phys2real.core.errors import InputError, Phys2RealError, interrupted
from phys2real.core.processes import DEBUG
from phys2real.core.text import printable


class Program(Protocol):
    """What `execute` runs. The benchmarks use it to get the commands' exit statuses and error lines."""

    def run(self, stdout: TextIO) -> None: ...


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
    """Send Ctrl-C again if it landed in a `__del__`, where Python drops it. Every Warp array has a `__del__`."""
    if issubclass(unraisable.exc_type, KeyboardInterrupt):
        threading.Timer(0.05, _thread.interrupt_main, [signal.SIGTERM]).start()
    else:
        sys.__unraisablehook__(unraisable)


def _thread_failed(failure: threading.ExceptHookArgs) -> None:
    """Hide a thread's `OSError`. TensorBoard's writer passes a full disk on to the main thread, which reports it."""
    if DEBUG or not issubclass(failure.exc_type, OSError):
        threading.__excepthook__(failure)


@contextmanager
def prompt_stop(message: str, grace_seconds: float = 7.0) -> Iterator[None]:
    """After SIGTERM or Ctrl-C, fail with `message`. If the block has not unwound after `grace_seconds`, exit at once.

    Docker and a cloud's spot market allow only a few seconds after SIGTERM. Python cannot raise an exception while a
    library compiles a kernel or waits for another rank, but a thread still receives the signal.
    """
    listener, speaker = socket.socketpair()
    speaker.setblocking(False)
    unwound = threading.Event()
    stderr = os.dup(2)  # the block may redirect the real one

    def watch() -> None:
        while heard := listener.recv(1):
            if heard[0] in (signal.SIGTERM, signal.SIGINT) and not unwound.wait(grace_seconds):
                os.write(stderr, f"phys2real: {printable(message)}\n".encode())
                os._exit(1)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    previous = signal.set_wakeup_fd(speaker.fileno())
    try:
        yield
    except KeyboardInterrupt:
        raise Phys2RealError(message) from None
    finally:
        signal.set_wakeup_fd(previous)
        unwound.set()
        speaker.close()
        watcher.join()
        listener.close()
        os.close(stderr)


def main(args: Sequence[str] | None = None) -> int:
    """Run the command that the arguments name, by default the process's own, and return its exit status."""

    def prepare() -> Callable[[TextIO], None]:
        from phys2real.commands.parsing import parse

        config = parse(sys.argv[1:] if args is None else args)
        config.check()
        return config.main

    return _exit_status(prepare)


def execute(parse: Callable[[], Program]) -> int:
    """Run the program that `parse` returns as a command is run, and return its exit status."""
    return _exit_status(lambda: parse().run)


def _exit_status(prepare: Callable[[], Callable[[TextIO], None]]) -> int:
    """Prepare some work and do it. Return 0 when done, 2 for bad input and 1 for any other failure."""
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

        work = prepare()
        with reserved_stdout() as stdout:
            work(stdout)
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
