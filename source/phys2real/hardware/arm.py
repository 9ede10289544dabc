"""`Arm`: all that Phys2Real asks of a robot. docs/extending.md shows how to write one, and examples/gantry.py is one.

Positions are those of the pusher's tip, in metres, in the robot's base frame. That frame has z up, and the table in
front of it along +x.
"""

import math
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from scipy.spatial.transform import Rotation

from phys2real.core import plugins
from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.stops import Stop
from phys2real.geometry.arrays import Array
from phys2real.geometry.boxes import Box
from phys2real.geometry.transforms import UPRIGHT
from phys2real.hardware.cell import Cell
from phys2real.task.surroundings import FOREARM_CLEARANCE, HEIGHT_MARGIN

LOST_WITHOUT_FORCE = (
    "The arm senses no force, so limits.force, limits.scraping_force and the check of the force at rest do not act, "
    "and objects cannot be weighed. A blocked pusher is stopped only by limits.target_to_arm, so limit the arm's own "
    "motors."
)
ANSWER_SECONDS = 30.0
"""An arm that is not connected has this long to be made and to answer a question about itself [s]."""


@dataclass(frozen=True, kw_only=True)
class ArmState:
    """One reading of an arm, in the base frame. Only `tip` is required."""

    tip: Array
    """(3,): the measured position of the pusher's tip [m]."""
    time: float = field(default_factory=time.monotonic)
    """When it was measured [s], by any steady clock. The default is the present, by this computer's."""
    orientation: Array = field(default_factory=UPRIGHT.as_matrix().copy)
    """(3, 3): the pusher's axes, as columns. Its z points from the flange to the tip."""
    force: Array = field(default_factory=lambda: np.zeros(3))
    """(3,): the force on the pusher [N], if the arm `senses_force`. No check relies on its sign."""
    joints: Array = field(default_factory=lambda: np.zeros(0))
    """The positions of its joints, for the arm's own `prepare` and `body`."""
    fault: Stop | None = None
    """Why the arm would refuse to move: a `Stop` for "user_stop", "reflex" or "arm_error". None if it would move."""

    def __post_init__(self) -> None:
        for name, shape in (("tip", (3,)), ("orientation", (3, 3)), ("force", (3,))):
            value = np.array(getattr(self, name), dtype=float)
            if value.shape != shape:
                raise ValueError(f"the {name} of an ArmState must have the shape {shape}, not {value.shape}")
            object.__setattr__(self, name, value)
        if not isinstance(self.fault, Stop | None):
            raise TypeError(f"the fault of an ArmState must be a Stop or None, not {self.fault!r}")

    @property
    def robot_from_tip(self) -> Array:
        """The pose (4, 4) of the pusher's tip."""
        pose = np.eye(4)
        pose[:3, :3] = self.orientation
        pose[:3, 3] = self.tip
        return pose

    @property
    def rotation(self) -> Rotation:
        """The pusher's orientation."""
        return Rotation.from_matrix(self.orientation)


class Sweep(NamedTuple):
    """Where a part of an arm may be, wherever its pusher is: above the z `lowest`, within `radius` of the base [m]."""

    part: str
    lowest: float
    radius: float = math.inf


@runtime_checkable
class Arm(Protocol):
    """The driver of an arm. Derive from this class, and write `connect`, `read` and `command`. The rest is optional.

    The cell file names a factory as `arm.driver`, which is called as `factory(cell, **options)`. It must not touch the
    hardware, since several processes make an arm to ask for its reach. One of them then calls `connect`.

    While the arm moves, `read` and `command` are called in turn every 5 ms, and together should take under 2 ms. If a
    method raises or hangs, the arm is stopped and the error is shown. If no more commands come, as when the program is
    killed, the arm must come to rest at the last one by itself.
    """

    senses_force: bool = False
    """Whether `read` reports the force on the pusher."""
    can_tilt: bool = False
    """Whether the arm follows the commanded orientation. If not, its pusher must stand upright."""
    needs_realtime: bool = False
    """Whether the driver needs a real-time kernel, as one does that closes a control loop on this computer."""
    sweeps: Sequence[Sweep] = ()
    """Where its links may be. Obstacles there are refused. With none, so is any obstacle well above the flange."""
    remedy: str = "Check its controller and its cable."
    """What the operator is told to do if the arm does not answer or ends control."""
    is_in_control: bool | None = None
    """Whether the arm is following commands. Left at None, it is taken to be from `start` until `stop` returns.

    A driver sets it if its arm can end control by itself, or needs time to stop.
    """

    @abstractmethod
    def connect(self, address: str, is_simulated: bool) -> None:
        """Connect to the address given as `--robot`, and move nothing. After a failure it may be called again."""

    @abstractmethod
    def read(self) -> ArmState:
        """The arm's newest state. Raise if there is none from the last 0.1 s."""

    @abstractmethod
    def command(self, tip: Array, rotation: Rotation, velocity: Array) -> None:
        """Move the set point, and return at once. Successive set points lie at most a few millimetres apart.

        Args:
            tip: (3,): the position of the pusher's tip [m].
            rotation: The pusher's orientation, for an arm that `can_tilt`.
            velocity: (3,): the tip's velocity [m/s]. It may serve as feed-forward, but must not be integrated.
        """

    def start(self) -> None:
        """Take control, holding the present pose. Nothing may move before this."""
        if self.is_in_control is not None:
            self.is_in_control = True

    def stop(self) -> None:
        """Come to rest, and give up control. It is called again while `is_in_control` is True.

        The default leaves the arm at its last set point.
        """
        if self.is_in_control is not None:
            self.is_in_control = False

    def finish(self) -> Stop | None:
        """Clean up after control has ended. If the arm ended it by itself, return the reason."""
        return None

    def check_pusher(self) -> None:
        """Raise `InputError` if the pusher is not as the cell file says, such as a gripper that is open."""

    def prepare(self, state: ArmState) -> None:
        """Apply any settings before a motion. Raise `InputError` if none should start from this state."""

    def recover(self) -> None:
        """Clear a "reflex" fault, without moving. It is called only when the operator says so."""

    def close(self) -> None:
        """Restore any settings, and disconnect."""

    def reach(self, lowest: float, highest: float) -> tuple[float, float] | None:
        """How near to the base's axis, and how far from it, the tip can go at every z between these two [m].

        It is None if the tip cannot go that low or that high. The cell file's workspace limits the tip as well.
        """
        return 0.0, math.inf

    def body(self, state: ArmState) -> Sequence[Box]:
        """Boxes around all of the robot that a depth camera may see, apart from the pusher. The camera ignores them.

        With none, it ignores a column 20 cm wide above the flange, and takes any other part for an intruder.
        """
        return ()


def make_arm(cell: Cell) -> Arm:
    """The cell's arm, not yet connected."""
    arm = plugins.make(cell.arm.driver, cell, **cell.arm.options)
    if not isinstance(arm, Arm):
        raise InputError(f"{cell.arm.driver} made a {type(arm).__name__}. Derive the driver from phys2real.Arm.")
    return arm


_asked_arms: dict[tuple[int, str], Arm] = {}
"""The arms that `ask_arm` has made. A factory may be slow, and one plan asks many questions."""


def ask_arm[Answer](cell: Cell, question: Callable[[Arm], Answer]) -> Answer:
    """Put a question to an arm that is not connected. If the driver raises or hangs, this raises `InputError`."""
    plugins.search_current_folder()
    factory = plugins.load(cell.arm.driver)  # some libraries can be imported only by the main thread
    key = id(factory), cell.model_dump_json(exclude={"obstacles", "table", "workspace"})  # a camera changes these
    answer: Future[Answer] = Future()

    def ask() -> None:
        try:
            if key not in _asked_arms:
                _asked_arms[key] = make_arm(cell)
            answer.set_result(question(_asked_arms[key]))
        except Phys2RealError as error:
            answer.set_exception(error)
        except BaseException as error:
            answer.set_exception(InputError(f"{cell.arm.driver} failed: {plugins.describe(error)}. Fix the driver."))

    threading.Thread(target=ask, daemon=True).start()
    if not wait([answer], ANSWER_SECONDS).done:
        raise InputError(
            f"{cell.arm.driver} hung for {ANSWER_SECONDS:g} s while it was made or asked for its reach. "
            "Touch the hardware only from connect on."
        )
    return answer.result()


def reach_of(cell: Cell, lowest: float, highest: float) -> tuple[float, float] | None:
    """The answer of `Arm.reach`.

    Args:
        cell: Names the arm.
        lowest: The least z of the tip [m].
        highest: The greatest.
    """

    def checked_reach(arm: Arm) -> tuple[float, float] | None:
        if (reach := arm.reach(lowest, highest)) is None:
            return None
        inner, outer = map(float, reach)
        return inner, outer

    return ask_arm(cell, checked_reach)


def sweeps_of(cell: Cell) -> Sequence[Sweep]:
    """The arm's own `sweeps`. If it declares none, its links may be anywhere a little above the flange."""
    above_flange = cell.table_height + cell.pusher.length + FOREARM_CLEARANCE - HEIGHT_MARGIN
    return ask_arm(cell, lambda arm: [Sweep(*each) for each in arm.sweeps]) or [Sweep("links", above_flange)]
