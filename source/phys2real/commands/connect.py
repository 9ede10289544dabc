"""`phys2real.connect`, which has no command of its own: a user's script is the program."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from phys2real.commands.config import CommandConfig, folder_option, python_function
from phys2real.hardware.deployment_options import ConnectOptions

if TYPE_CHECKING:
    from phys2real.hardware.robot import Robot


@dataclass(frozen=True, kw_only=True)
class ConnectConfig(ConnectOptions, CommandConfig):
    """Connect to a robot, or to a simulated cell."""

    LISTED_FIRST = ("tracker", "on_table", "objects", "out")

    out: Path | None = folder_option("the logs and the report", "deployments")

    def connect(self) -> "Robot":
        """Connect to a robot, or to a simulated cell, and return a `Robot`. Nothing moves yet.

        Use the result in a `with` block, from the main thread. However the block ends, the arm is at rest, and the
        logs and the report are kept.

        Raises:
            InputError: An argument or a file cannot be used.
            Phys2RealError: The arm or the tracker cannot be reached.
        """
        from phys2real.hardware.script_connection import open_robot

        return open_robot(self, self.out)


connect = python_function(ConnectConfig, ConnectConfig.connect)
