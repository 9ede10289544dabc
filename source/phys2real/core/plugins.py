"""Users' own code: finding it by name, passing on what it prints, and saying in one line what went wrong in it."""

import inspect
import os
import pkgutil
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any, TextIO, cast

from phys2real.core.errors import InputError, Phys2RealError

_IMPORT_PATH = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")
_PACKAGE = Path(__file__).parents[1]
_OWN_PACKAGES = ("phys2real", "phys2real_tasks")
_named_packages: set[str] = set()
"""The top-level packages that `load` was asked for. They are a user's code even if they are installed."""


def is_import_path(name: str) -> bool:
    """Whether a name has the form `module:attribute`."""
    return _IMPORT_PATH.fullmatch(name) is not None


def search_current_folder() -> None:
    """Let modules in the current folder be imported, after every installed one.

    This is for names that the user has typed. Names that a stored run holds must not run a file that came with it.
    """
    if (folder := os.fspath(Path.cwd())) not in sys.path:
        sys.path.append(folder)


def load(import_path: str) -> Any:
    """Import and return the object that `module:attribute` names. A failure becomes an `InputError`."""
    module = import_path.partition(":")[0]
    _named_packages.add(module.partition(".")[0])
    try:
        return pkgutil.resolve_name(import_path)
    except Exception as error:
        is_absent = isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")
        remedy = "Install it, or add its folder to PYTHONPATH." if is_absent else "Fix that error, or correct the name."
        raise InputError(f"Cannot load {import_path}: {describe(error)}. {remedy}") from None


def make(import_path: str, /, *arguments: Any, **options: Any) -> Any:
    """Call the factory that a user has named as `module:factory`. Any failure becomes an `InputError`."""
    search_current_folder()
    factory = load(import_path)
    try:
        return factory(*arguments, **options)
    except Phys2RealError:
        raise
    except Exception as error:
        raise InputError(f"{import_path} failed: {describe(error)}. Fix it, or correct its options.") from None


def describe(error: BaseException) -> str:
    """Describe an exception in one line, with the last line of a user's code that it passed through."""
    text = f"{type(error).__name__}: {str(error).rstrip('.'):.300}".removesuffix(": ")
    return text + users_line(traceback.extract_tb(error.__traceback__))


def users_line(frames: traceback.StackSummary) -> str:
    """Words such as " (line 4 of mine.py)" for the innermost frame that is in a user's code, or else ""."""
    for frame in reversed(frames):
        if _is_users_file(frame.filename):
            return f" (line {frame.lineno} of {Path(frame.filename).name})"
    return ""


@cache
def _is_users_file(filename: str) -> bool:
    """Whether this is a Python file outside this package, the standard library and the installed packages."""
    path = Path(filename)
    is_library = any(path.is_relative_to(root) for root in (_PACKAGE, sys.prefix, sys.base_prefix))
    return path.suffix == ".py" and not is_library and "site-packages" not in path.parts


def _is_called_by_user() -> bool:
    """Whether a user's code, and not this package's, is what led to the present call, directly or through libraries."""
    frame = inspect.currentframe()
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if package in _OWN_PACKAGES:
            if module != __name__:
                return False
        # Isaac Lab is often installed from a checkout, which lies where a user's files do.
        elif package in _named_packages or (
            _is_users_file(frame.f_code.co_filename) and not package.startswith("isaaclab")
        ):
            return True
        frame = frame.f_back
    return False


class _WatchedStream:
    """A text stream that also hands to `on_print` whatever a user's code writes to it."""

    def __init__(self, stream: TextIO, on_print: Callable[[str], object]) -> None:
        self._stream = stream
        self._on_print = on_print

    def write(self, text: str) -> int:
        if _is_called_by_user():
            self._on_print(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def watching_prints(on_print: Callable[[str], object]) -> Iterator[None]:
    """Within the block, call `on_print` with each piece of text that a user's code writes to `sys.stdout`."""
    with redirect_stdout(cast(TextIO, _WatchedStream(sys.stdout, on_print))):
        yield


@contextmanager
def passing_on_output(write: Callable[[str], object]) -> Iterator[None]:
    """Within the block, hand to `write` what a user's code prints or warns of. Libraries' warnings are dropped.

    This is for a process whose standard output goes nowhere.
    """

    def show_warning(message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: Any) -> None:
        if _is_called_by_user():
            write(warnings.formatwarning(message, category, filename, lineno))

    with watching_prints(write), warnings.catch_warnings(action="default"):
        warnings.showwarning = show_warning  # type: ignore[assignment]
        yield
