import math

import pytest
import shapely

from phys2real.geometry.poses import to_base_frame
from phys2real.hardware.compatibility import fit_cell
from phys2real.hardware.simulated_cell.client import example_cell
from phys2real.hardware.simulated_cell.setups import standard_setup
from phys2real.objects.pusher import Pusher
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
        start = settings.trial_start(index)
        staging = standard_setup(cell, obj, start, None, index + 1, seed=0)
        x, y, z = staging.tip
        gap = shapely.Polygon(to_base_frame(obj.outline, staging.pose)).distance(shapely.Point(x, y)) - radius
        assert staging.pose == (*start[:2], math.remainder(start[2], math.tau))
        assert cell.workspace.contains(x, y)
        assert gap > 0.03 or z > obj.height + 0.03
