import math

import numpy as np
import pytest
import shapely

from phys2real.geometry.poses import to_base_frame
from phys2real.geometry.transforms import UPRIGHT, transform
from phys2real.hardware.compatibility import fit_cell
from phys2real.hardware.simulated_cell.client import example_cell
from phys2real.hardware.simulated_cell.setups import standard_setup, touch_setup
from phys2real.objects.pusher import Pusher
from phys2real.perception.calibration.touches import touch_spots
from phys2real.task.file import TaskFile
from phys2real.task.settings import TaskSettings
from phys2real.task.workspace import Workspace


@pytest.mark.parametrize("radius", [0.005, 0.05])
@pytest.mark.parametrize("workspace", [(0.33, 0.68, 0.7), (0.35, 0.6, 0.3)])
def test_on_a_small_table_the_rod_waits_inside_it_and_clear_of_the_object(obj, radius, workspace):
    inner, outer, half_angle = workspace
    settings = TaskSettings(
        pusher=Pusher(radius=radius), workspace=Workspace(inner=inner, outer=outer, half_angle=half_angle)
    )
    cell = fit_cell(example_cell(settings.pusher), obj, settings)
    for index in range(8):
        start = TaskFile(settings=settings).trial_start(index)
        setup = standard_setup(cell, obj, start, None, index + 1, seed=0)
        x, y, z = setup.tip
        gap = shapely.Polygon(to_base_frame(obj.outline, setup.pose)).distance(shapely.Point(x, y)) - radius
        assert setup.pose == (*start[:2], math.remainder(start[2], math.tau))
        assert cell.workspace.contains(x, y)
        assert gap > 0.03 or z > obj.height + 0.03


@pytest.mark.parametrize("kind", ["rod", "hand"])
def test_the_simulated_operator_stands_the_pusher_against_the_object(tblock, kind):
    cell = example_cell(Pusher(kind=kind))
    for spot in touch_spots(tblock, cell.pusher.radius):
        setup = touch_setup(cell, tblock, (0.5, 0.1, 1.0), spot, np.random.default_rng(0))
        pusher = cell.pusher.shape.shadow(transform(setup.tip, UPRIGHT), tblock.height)
        assert 0 < pusher.distance(shapely.Polygon(to_base_frame(tblock.outline, setup.pose))) < 0.001
