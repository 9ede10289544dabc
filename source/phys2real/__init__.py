"""Phys2Real: push an object to a goal pose while learning its centre of mass."""

from importlib import import_module
from typing import TYPE_CHECKING

from phys2real.errors import InputError, Phys2RealError

__all__ = [
    "Belief",
    "Beliefs",
    "Controller",
    "DepthFrame",
    "Frame",
    "InputError",
    "Method",
    "Obstacle",
    "Phys2RealError",
    "Scene",
    "State",
    "deploy",
    "evaluate",
    "export",
    "identify",
    "imitate",
    "mirrored",
    "register_method",
    "track",
    "train",
]

if TYPE_CHECKING:
    from phys2real.api.deploying import deploy
    from phys2real.api.evaluating import evaluate
    from phys2real.api.exporting import export
    from phys2real.api.identifying import identify
    from phys2real.api.imitating import imitate
    from phys2real.api.tracking import track
    from phys2real.api.training import train
    from phys2real.estimation.belief import Belief, Beliefs
    from phys2real.methods.controller import Controller
    from phys2real.methods.method import Method
    from phys2real.methods.registry import register_method
    from phys2real.robot.depth.frame import DepthFrame
    from phys2real.task.observations import mirrored
    from phys2real.task.obstacles import Obstacle
    from phys2real.task.scene import Frame, Scene
    from phys2real.task.state import State
else:
    _HOMES = {
        "Belief": "estimation.belief",
        "Beliefs": "estimation.belief",
        "Controller": "methods.controller",
        "DepthFrame": "robot.depth.frame",
        "Frame": "task.scene",
        "Method": "methods.method",
        "Obstacle": "task.obstacles",
        "Scene": "task.scene",
        "State": "task.state",
        "deploy": "api.deploying",
        "evaluate": "api.evaluating",
        "export": "api.exporting",
        "identify": "api.identifying",
        "imitate": "api.imitating",
        "mirrored": "task.observations",
        "register_method": "methods.registry",
        "track": "api.tracking",
        "train": "api.training",
    }

    def __getattr__(name: str) -> object:
        """These load on first use, so that a command can catch Ctrl-C first, and a robot never imports torch."""
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
