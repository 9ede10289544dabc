"""Phys2Real: push an object to a goal pose while learning its centre of mass."""

from importlib import import_module
from typing import TYPE_CHECKING

from phys2real.core.errors import InputError, Phys2RealError

__all__ = [
    "Arm",
    "ArmState",
    "Arranger",
    "Belief",
    "Beliefs",
    "Box",
    "Cell",
    "Controller",
    "DepthFrame",
    "Frame",
    "InputError",
    "Method",
    "Obstacle",
    "Phys2RealError",
    "Region",
    "Scene",
    "SimulatedArm",
    "State",
    "Stop",
    "Sweep",
    "connect",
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
    from phys2real.commands.connect import connect
    from phys2real.commands.deploy import deploy
    from phys2real.commands.evaluate import evaluate
    from phys2real.commands.export import export
    from phys2real.commands.identify import identify
    from phys2real.commands.imitate import imitate
    from phys2real.commands.track import track
    from phys2real.commands.train import train
    from phys2real.control.arranging.arranger import Arranger
    from phys2real.control.controller import Controller
    from phys2real.control.method import Method
    from phys2real.control.registry import register_method
    from phys2real.core.belief import Belief, Beliefs
    from phys2real.core.stops import Stop
    from phys2real.geometry.boxes import Box
    from phys2real.hardware.arm import Arm, ArmState, Sweep
    from phys2real.hardware.cell import Cell
    from phys2real.hardware.simulated_cell.arm import SimulatedArm
    from phys2real.perception.frames import DepthFrame
    from phys2real.task.goals import Region
    from phys2real.task.observations import mirrored
    from phys2real.task.scene import Frame, Scene
    from phys2real.task.state import State
    from phys2real.task.surroundings import Obstacle
else:
    _HOMES = {
        "Arm": "hardware.arm",
        "ArmState": "hardware.arm",
        "Arranger": "control.arranging.arranger",
        "Belief": "core.belief",
        "Beliefs": "core.belief",
        "Box": "geometry.boxes",
        "Cell": "hardware.cell",
        "Controller": "control.controller",
        "DepthFrame": "perception.frames",
        "Frame": "task.scene",
        "Method": "control.method",
        "Obstacle": "task.surroundings",
        "Region": "task.goals",
        "Scene": "task.scene",
        "SimulatedArm": "hardware.simulated_cell.arm",
        "State": "task.state",
        "Stop": "core.stops",
        "Sweep": "hardware.arm",
        "connect": "commands.connect",
        "deploy": "commands.deploy",
        "evaluate": "commands.evaluate",
        "export": "commands.export",
        "identify": "commands.identify",
        "imitate": "commands.imitate",
        "mirrored": "task.observations",
        "register_method": "control.registry",
        "track": "commands.track",
        "train": "commands.train",
    }

    def __getattr__(name: str) -> object:
        """These load on first use, so that a command can catch Ctrl-C first, and a robot never imports torch."""
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
