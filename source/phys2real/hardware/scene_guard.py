"""The arm's own guard against what is on the table during a trial: obstacles, the edge, and whatever comes new."""

from typing import Any

import shapely

from phys2real.core.belief import Belief
from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose
from phys2real.hardware.fence import Fence, require_room_at_base
from phys2real.hardware.hardware import Hardware
from phys2real.hardware.safety import Stop, check_edge, check_obstacles

LONGEST_WAIT = 10.0
"""The arm holds still for at most this long while something keeps moving on the table [s]."""


class SceneGuard:
    """Follows the hardware's `cell` as a depth camera updates it, and raises `Stop` for what must end the trial."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._waiting_for = 0.0
        self._waited = 0.0
        self._take_cell()

    @property
    def must_wait(self) -> bool:
        """Whether the arm has to hold still, because the camera sees something that is not yet among the obstacles."""
        return self._hardware.disturbance is not None

    def update(self, seconds: float) -> None:
        """Take in a tick of this length."""
        hardware = self._hardware
        try:
            hardware.update_cell()
            if hardware.cell is not self._cell:
                self._take_cell()
                require_room_at_base(self._cell.obstacles, self._cell.table_height)
        except InputError as error:
            raise Stop("no_route", str(error)) from None
        if hardware.disturbance is None:
            self._waiting_for = 0.0
            return
        (x, y), is_near = hardware.disturbance
        self._waiting_for += seconds
        self._waited += seconds
        if is_near:
            raise Stop(
                "intrusion",
                f"Something came near the arm or the object, at ({x:z.2f}, {y:z.2f}). Keep hands out of the cell.",
            )
        if self._waiting_for > LONGEST_WAIT:
            raise Stop(
                "intrusion", f"Something kept moving at ({x:z.2f}, {y:z.2f}) for {LONGEST_WAIT:g} s. Clear the cell."
            )

    def check_push(self, pose: Pose, belief: Belief | None, command: Array) -> None:
        """Check an object at this pose, with this belief about its centre of mass, and the rod's `command` (2,)."""
        if self.fence is not None:
            check_obstacles(self._hardware.solid.footprint, pose, self._obstacles)
            if self.fence.forbids(command):
                raise Stop("no_route", "The camera has found an obstacle too near the arm. Take it away.")
        if self._cell.table:
            check_edge(self._hardware.obj.centroid[:2] if belief is None else belief.mean, pose, self._table)

    def record(self) -> dict[str, Any]:
        """The fields of a `Trial` that say what was on the table."""
        return {"obstacles": self._cell.obstacles, "table": self._cell.table, "waited": round(self._waited, 3)}

    def _take_cell(self) -> None:
        cell = self._cell = self._hardware.cell
        self.fence = Fence(cell.obstacles, cell.pusher) if cell.obstacles else None
        self._obstacles = [shapely.Polygon(each.polygon) for each in cell.obstacles]
        self._table = shapely.Polygon(cell.table)
