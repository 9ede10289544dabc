"""Phys2Real: push an object to a goal pose while learning its centre of mass."""

from phys2real.control.controller import Controller
from phys2real.errors import InputError, Phys2RealError
from phys2real.estimation.belief import Belief

__all__ = ["Belief", "Controller", "InputError", "Phys2RealError"]
