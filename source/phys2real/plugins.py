"""Finding users' own code by name, and saying in one line what went wrong in it."""

import os
import pkgutil
import re
import sys
import traceback
from pathlib import Path
from typing import Any

from phys2real.errors import InputError

_IMPORT_PATH = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")
_PACKAGE = Path(__file__).parent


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
    """What `module:attribute` names."""
    module = import_path.partition(":")[0]
    try:
        return pkgutil.resolve_name(import_path)
    except Exception as error:
        is_absent = isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")
        remedy = "Install it, or add its folder to PYTHONPATH." if is_absent else "Mend that, or the name."
        raise InputError(f"Cannot load {import_path}: {describe(error)}. {remedy}") from None


def describe(error: BaseException) -> str:
    """An exception from a user's code, with the last line of that code that it passed through."""
    text = f"{type(error).__name__}: {str(error).rstrip('.'):.300}".removesuffix(": ")
    return text + users_line(traceback.extract_tb(error.__traceback__))


def users_line(frames: traceback.StackSummary) -> str:
    """Such as " (line 4 of mine.py)", for the innermost of these frames that is in a user's code; else nothing."""
    for frame in reversed(frames):
        path = Path(frame.filename)
        is_library = any(path.is_relative_to(root) for root in (_PACKAGE, sys.prefix, sys.base_prefix))
        if path.suffix == ".py" and not is_library:
            return f" (line {frame.lineno} of {path.name})"
    return ""
