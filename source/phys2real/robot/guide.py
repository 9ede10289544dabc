"""Leading an operator, real or simulated, through the touches of a calibration."""

import itertools
import math
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.patches import Circle

from phys2real.errors import InputError, Phys2RealError
from phys2real.objects.model import PushObject
from phys2real.objects.picture import to_png, top_view
from phys2real.robot.arm import Arm
from phys2real.robot.cell import Cell
from phys2real.robot.messages import Touch
from phys2real.robot.operator import ask
from phys2real.robot.sim.director import Director
from phys2real.robot.sim.staging import touch_staging
from phys2real.robot.touches import MAX_LEAN, Fit, fit_touches, lean, places, touch_spots
from phys2real.terminal import note

MAX_REPEATS = 4


class Guide:
    def __init__(self, arm: Arm, director: Director | None, cell: Cell, obj: PushObject, seed: int) -> None:
        self._arm, self._director, self._cell, self._obj = arm, director, cell, obj
        self._places, self._spots = places(cell, obj), touch_spots(obj, cell.rod.radius)
        self._random = np.random.default_rng(seed)

    def calibrate(self) -> Fit:
        steps = list(itertools.product(self._places, range(len(self._spots))))
        spots = self._spots[[spot for _, spot in steps]]
        with tempfile.TemporaryDirectory(prefix="phys2real-") as scratch:
            if self._director is None:
                Path(scratch, "spots.png").write_bytes(self.picture())
                note(f"Open {scratch}/spots.png: it numbers the spots. Guide the arm by hand; it will not move itself.")
            touches = [self._touch(place, spot, is_new_place=spot == 0) for place, spot in steps]
            for repeats in itertools.count():
                fit = fit_touches(touches, spots, self._obj, self._cell.rod.radius)
                if fit.is_good:
                    break
                worst = int(fit.badness.argmax())
                place, spot = steps[worst]
                poor = (
                    f"The fit is poor: gaps of {1000 * fit.rms_gap:.1f} mm RMS. The worst touch is spot {spot + 1}, "
                    f"{place}: a gap of {1000 * fit.gaps[worst]:.1f} mm, {1000 * fit.slips[worst]:.0f} mm from its "
                    f"spot, with the marker {1000 * fit.misfits[worst]:.1f} mm out of its plane."
                )
                if repeats == MAX_REPEATS:
                    raise Phys2RealError(
                        f"{poor} Nothing was saved. Check the rod's size, and that the marker is firm."
                    )
                note(f"{poor} Repeat it.")
                touches[worst] = self._touch(place, spot, is_new_place=True)
        return fit

    def picture(self) -> bytes:
        figure, axes = top_view(self._obj, None, (6.0, 6.0))
        for number, (x, y) in enumerate(100 * self._spots, start=1):
            axes.add_patch(Circle((x, y), 100 * self._cell.rod.radius, color="#d55e00", zorder=3, clip_on=False))
            axes.text(x, y, str(number), color="white", weight="bold", ha="center", va="center_baseline", zorder=4)
        axes.set_title("Where to put the rod, from above", pad=24)
        return to_png(figure)

    def _touch(self, place: str, spot: int, is_new_place: bool) -> Touch:
        x, y, yaw = pose = self._places[place]
        if is_new_place:
            note(
                f"Place {list(self._places).index(place) + 1} of {len(self._places)}: put the object {place} as the "
                f"robot sees it, at about ({x:.2f}, {y:.2f}) m, with its +y to the {'right' if yaw else 'left'}."
            )
        if self._director is not None:
            self._director.stage(touch_staging(self._cell, self._obj, pose, self._spots[spot], self._random))
            return self._arm.measure()
        while (
            ask(f"Stand the rod upright on the table, against the object at spot {spot + 1}. Press Enter:") is not None
        ):
            try:
                touch = self._arm.measure()
            except InputError as error:
                note(str(error))
                continue
            if lean(touch) <= MAX_LEAN:
                return touch
            note(f"The rod leans by {math.degrees(lean(touch)):.0f}°. Keep it within {math.degrees(MAX_LEAN):.0f}°.")
        raise InputError("Calibration needs an operator at the keyboard, and the input has ended. Nothing was saved.")
