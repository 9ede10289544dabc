"""Phys2Real: push an object to a goal pose while learning its centre of mass."""

from importlib import import_module
from typing import TYPE_CHECKING

from phys2real.errors import InputError, Phys2RealError

__all__ = ["Belief", "Controller", "InputError", "Phys2RealError"]

if TYPE_CHECKING:
    from phys2real.estimation.belief import Belief
    from phys2real.methods.controller import Controller
else:
    _HOMES = {"Belief": "phys2real.estimation.belief", "Controller": "phys2real.methods.controller"}

    def __getattr__(name: str) -> object:
        """These load on first use, so that a command can catch Ctrl-C before the slow imports begin."""
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)
