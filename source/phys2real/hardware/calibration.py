"""Guides an operator through a calibration, and fits it. The arm's own part is in `arm_calibration`.

A depth camera is calibrated once for all objects (hand-eye calibration): the arm shows it the pusher at six poses.

A marker tracker is calibrated for each object, by 16 touches. The object is put in four places on the table. In each,
the operator moves the pusher by hand against four spots on the object's outline, upright and with its tip on the table.
The fit gives the tracker's pose in the base frame, the marker's pose on the object, and the table's plane. While the
fit is poor, its worst touch is repeated.
"""

import itertools
import math
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.patches import Circle

from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.reports import to_png
from phys2real.core.terminal import Progress, ask, note
from phys2real.core.top_view import object_from_above
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose
from phys2real.hardware.arm_calibration import require_room_for_calibration
from phys2real.hardware.arm_client import ArmClient
from phys2real.hardware.arming import ARMING_WORD
from phys2real.hardware.cell import Cell
from phys2real.hardware.connecting import is_simulated, open_cell
from phys2real.hardware.session import require_ready, show_checks
from phys2real.hardware.simulated_cell.faults import Flaws
from phys2real.hardware.simulated_cell.setups import empty_setup, touch_setup
from phys2real.objects.contact_outline import as_met_by
from phys2real.objects.model import PushObject, find_object, load_object
from phys2real.objects.stability import height_hazard
from phys2real.perception.calibration.file import MAX_TABLE_DISAGREEMENT, Calibration, make_calibration
from phys2real.perception.calibration.touches import Touch, TouchFit, fit_touches, touch_spots
from phys2real.perception.observations import MAX_SLOPE, TablePlane

_MAX_BEARING = 0.6  # [rad]
_MIN_REACH_OFFSET = 0.07  # of the near and the far places from the workspace's middle [m]
BUMP_MARGIN = 0.001
"""The pusher's tip must pass this far above every place at which it has touched the table [m]."""
MAX_REPEATS = 4
"""While the fit is poor, its worst touch is repeated up to this many times."""
MAX_LEAN = math.radians(8)
"""A touch is refused if the pusher leans by more than this [rad]."""
_RESTING_CLEARANCE = 0.0001
"""During a touch, the pusher's tip rests on the table [m]."""


def calibrate_marker(robot: str, cell: Cell, object_folder: Path, seed: int, flaws: Flaws) -> Calibration:
    """Fit the touches that an operator makes by guiding the arm. The arm never moves by itself.

    Args:
        robot: The arm's address, or "sim".
        cell: The cell as its file describes it.
        object_folder: The folder of the object that carries the marker.
        seed: For "sim", seeds the simulated operator's errors and the tracker's noise.
        flaws: For "sim", the planted flaws.
    """
    obj = as_met_by(load_object(object_folder), object_folder, cell.pusher, clearance=_RESTING_CLEARANCE)
    with open_cell(robot, cell, obj, object_folder, None) as (arm, simulator):
        random = np.random.default_rng(seed)

        def simulated_operator(pose: Pose, spot: Array) -> None:
            assert simulator is not None
            simulator.stage(touch_setup(cell, obj, pose, spot, random, flaws))

        fit = TouchGuide(cell, obj, arm.measure, None if simulator is None else simulated_operator).calibrate()

    _warn_of_table_height(fit.table_plane, cell)
    return make_calibration(
        cell,
        obj,
        fit.robot_from_tracker,
        fit.object_from_marker,
        table=fit.table_plane,
        residuals=fit.gaps.tolist(),
        simulated=is_simulated(robot),
    )


def calibrate_camera(robot: str, cell: Cell, seed: int, flaws: Flaws) -> Calibration:
    """Once the operator has armed the arm, have it show its pusher to a depth camera, and fit the camera's pose.

    Args:
        robot: The arm's address, or "sim".
        cell: The cell as its file describes it.
        seed: For "sim", seeds the camera's noise.
        flaws: For "sim", the planted flaws.
    """
    from phys2real.perception.depth.hand_eye import fit_camera

    require_room_for_calibration(cell)
    with open_cell(robot, cell, None, find_object("tblock"), None) as (arm, simulator):
        if simulator is not None:
            simulator.stage(replace(empty_setup(cell), seed=seed, flaws=flaws.model_copy(update={"copies": 0})))
        readiness = arm.preflight(period=1.0)
        show_checks(readiness)
        require_ready(readiness)
        if simulator is None:
            _require_arming(arm)
        with Progress() as progress:
            stills = arm.show_pusher(lambda showing: progress.show("poses", showing.done, showing.total))

    fit = fit_camera(stills, cell)
    _warn_of_table_height(fit.table_plane, cell)
    return make_calibration(
        cell,
        None,
        fit.robot_from_camera,
        np.eye(4),
        table=fit.table_plane,
        residuals=fit.offsets.tolist(),
        simulated=is_simulated(robot),
    )


def _require_arming(arm: ArmClient) -> None:
    answer = ask(
        "The arm will move across the whole workspace, with its tip 5 to 16 cm above the table. Take everything off "
        f"the table, clear the cell and keep a hand at the stop button. Type {ARMING_WORD} to start the arm:"
    )
    if (answer or "").lower() != ARMING_WORD:
        raise InputError(f"The arm was not armed, so nothing moved. To calibrate, type {ARMING_WORD}.")
    require_ready(arm.preflight(period=1.0))


def _warn_of_table_height(table: TablePlane, cell: Cell) -> None:
    if abs(table.height - cell.table_height) > MAX_TABLE_DISAGREEMENT / 2:
        note(f"Warning: set table_height = {table.height:.4f} in the cell file. It says {cell.table_height:g}.")


def places(cell: Cell, obj: PushObject) -> dict[str, Pose]:
    """Four poses that span the workspace, with room for the pusher all around, named as the robot sees them."""
    workspace = cell.workspace
    depth = math.dist(*workspace.spread((0.0, 1.0), 0.0))
    offset = max(depth / 2 - obj.radius, _MIN_REACH_OFFSET) / depth
    near = 0.5 - offset
    far = 0.5 + offset
    side = min(_MAX_BEARING / workspace.half_angle, 0.6) if workspace.has_ring else 0.5

    def pose(share: float, side: float, yaw: float) -> Pose:
        x, y = workspace.spread(share, side).tolist()
        return x, y, yaw

    # The yaw changes only from side to side, or a marker far from the object's origin could undo the spread.
    return {
        "near left": pose(near, side, 0.0),
        "far left": pose(far, side, 0.0),
        "far right": pose(far, -side, math.pi),
        "near right": pose(near, -side, math.pi),
    }


class TouchGuide:
    """Asks the operator for every touch, and fits the calibration to them.

    Args:
        cell: Gives the workspace and the pusher.
        obj: The object that carries the marker.
        measure: Records one touch.
        simulated_operator: Stands in for the person. It is given the object's pose, and the spot (2,) in the
            object's frame, of each touch.
    """

    def __init__(
        self,
        cell: Cell,
        obj: PushObject,
        measure: Callable[[], Touch],
        simulated_operator: Callable[[Pose, Array], None] | None = None,
    ) -> None:
        hazard = height_hazard(obj.name, obj.height, cell.pusher, cell.clearance)
        has_own_overhang = cell.pusher.shape.overhang_height < cell.pusher.length
        if hazard is not None and has_own_overhang and hazard.kind == "too tall":
            raise InputError(f"{hazard.cause} Import it lying flat, or fit a rod.")
        self._cell = cell
        self._obj = obj
        self._measure = measure
        self._simulated_operator = simulated_operator
        self._places = places(cell, obj)
        self._spots = touch_spots(obj, cell.pusher.radius)

    def calibrate(self) -> TouchFit:
        """Take the touches and return a good fit, or raise."""
        with tempfile.TemporaryDirectory(prefix="phys2real-") as scratch:
            if self._simulated_operator is None:
                picture = Path(scratch, "spots.png")
                picture.write_bytes(self.picture())
                note(f"Open {picture}: it numbers the spots. Guide or jog the arm yourself; it will not move itself.")
            return self._touch_until_good()

    def picture(self) -> bytes:
        """A PNG of the object from above, with the spots numbered."""
        figure, axes = object_from_above(self._obj, None, (6.0, 6.0))
        for number, (x, y) in enumerate(100 * self._spots, start=1):
            axes.add_patch(Circle((x, y), 100 * self._cell.pusher.radius, color="#d55e00", zorder=3, clip_on=False))
            axes.text(x, y, str(number), color="white", weight="bold", ha="center", va="center_baseline", zorder=4)
        axes.set_title("Where to put the pusher, from above", pad=24)
        return to_png(figure)

    def _touch_until_good(self) -> TouchFit:
        steps = list(itertools.product(self._places, range(len(self._spots))))
        spots = self._spots[[spot for _, spot in steps]]
        touches = []
        for place, spot in steps:
            if spot == 0:
                self._announce(place)
            touches.append(self._touch(place, spot))

        repeats = 0
        while True:
            fit = fit_touches(touches, spots, self._obj, self._cell.pusher)
            if max(map(abs, fit.table_plane.slope)) > MAX_SLOPE:
                raise Phys2RealError(
                    f"The touches say that the table slopes by more than {math.degrees(MAX_SLOPE):.0f}°. Nothing was "
                    "saved. Level it, and rest the tip on it at every touch."
                )
            highest_bump = max(self._cell.clearance - BUMP_MARGIN, BUMP_MARGIN)
            if fit.is_good and fit.table_errors.max() <= highest_bump:
                return fit
            worst = int((fit.table_errors if fit.is_good else fit.relative_errors).argmax())
            place, spot = steps[worst]
            if fit.is_good:
                problem = (
                    f"At spot {spot + 1}, {place}, the tip stood {1000 * fit.table_errors[worst]:.1f} mm above the "
                    "table's plane. Either it hovered, or the table has a bump that the tip would scrape."
                )
                remedy = "If the tip rested on the table, flatten that, or raise the cell's clearance."
            else:
                problem = (
                    f"The fit is poor: gaps of {1000 * fit.rms_gap:.1f} mm RMS. The worst touch is spot {spot + 1}, "
                    f"{place}: a gap of {1000 * fit.gaps[worst]:.1f} mm, {1000 * fit.slips[worst]:.0f} mm from its "
                    f"spot, with the marker {1000 * fit.misfits[worst]:.1f} mm out of its plane."
                )
                remedy = "Check the pusher's size, and that the marker is firm."
            if repeats == MAX_REPEATS:
                raise Phys2RealError(f"{problem} Nothing was saved. {remedy}")
            note(f"{problem} Repeat it.")
            self._announce(place)
            touches[worst] = self._touch(place, spot)
            repeats += 1

    def _announce(self, place: str) -> None:
        x, y, yaw = self._places[place]
        number = list(self._places).index(place) + 1
        side = "left" if yaw == 0 else "right"
        note(
            f"Place {number} of {len(self._places)}: put the object {place} as the robot sees it, "
            f"at about ({x:.2f}, {y:.2f}) m, with its +y to the {side}."
        )

    def _touch(self, place: str, spot: int) -> Touch:
        if self._simulated_operator is not None:
            self._simulated_operator(self._places[place], self._spots[spot])
            return self._measure()
        instruction = f"Stand the pusher upright on the table, against the object at spot {spot + 1}. Press Enter:"
        while ask(instruction) is not None:
            try:
                touch = self._measure()
            except InputError as error:
                note(str(error))
                continue
            if touch.lean <= MAX_LEAN:
                return touch
            note(f"The pusher leans by {math.degrees(touch.lean):.0f}°. Keep it within {math.degrees(MAX_LEAN):.0f}°.")
        raise InputError("Calibration needs an operator at the keyboard, and the input has ended. Nothing was saved.")
