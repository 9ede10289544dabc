"""A camera's poses come late, so the rod seems to end each push inside the object."""

import numpy as np
from planted.catalogue import Plan
from planted.logs import write_planar_log

from phys2real import identify

PLAN = Plan("late", None, "clean", 0.0, "tblock", 11)
ROWS_LATE = 3


def test_a_latency_is_warned_of_unless_the_log_states_it(tmp_path):
    rows = np.loadtxt(write_planar_log(PLAN, tmp_path, seconds=14), delimiter=",", skiprows=1, usecols=range(6))
    now, then = rows[ROWS_LATE:], rows[:-ROWS_LATE]
    late = np.column_stack([now[:, 0], then[:, 1:4], now[:, 4:], now[:, 0] - then[:, 0]])

    def warnings(last_column):
        path = tmp_path / f"with-{last_column}.csv"
        header = f"t,object_x,object_y,object_yaw,pusher_x,pusher_y,{last_column}"
        np.savetxt(path, late, "%.6f", ",", header=header, comments="")
        return identify("tblock", path, out=path.with_suffix("")).warnings

    assert "calibration and latency" in " ".join(warnings("other"))
    assert not warnings("pose_age")
