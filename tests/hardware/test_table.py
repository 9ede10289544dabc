import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from phys2real import deploy
from phys2real.commands.main import main
from phys2real.hardware.cell import EXAMPLE_CELL
from phys2real.perception.observations import TablePlane, fit_table

slopes = st.floats(-0.03, 0.03)


@given(st.floats(-0.1, 0.1), st.tuples(slopes, slopes), st.integers(0, 15))
def test_the_plane_is_found_though_one_touch_hovered(height, slope, hovering):
    random = np.random.default_rng(0)
    places = np.repeat([(0.35, 0.25), (0.55, 0.35), (0.55, -0.35), (0.35, -0.25)], 4, axis=0)
    feet = places + random.uniform(-0.08, 0.08, places.shape)
    heights = height + (feet - (0.5, 0.0)) @ slope
    heights[hovering] += 0.008
    found = fit_table(np.column_stack([feet, heights]))
    assert found.height_at((0.7, 0.3)) == pytest.approx(TablePlane(height, slope).height_at((0.7, 0.3)), abs=2e-4)


@pytest.mark.slow
def test_the_rod_follows_a_tilted_table_at_the_cells_clearance(tmp_path, monkeypatch, capfd, whole_log):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cell.toml").write_text(EXAMPLE_CELL.read_text().replace("# clearance = 0.003", "clearance = 0.005"))
    flaws = ["table_slope_x=-0.01", "table_slope_y=0.025"]
    assert main(["calibrate", "tblock", "--robot", "sim", "--json", "--plant", *flaws]) == 0
    calibration = json.loads(capfd.readouterr().out)
    assert calibration["table_slope"] == pytest.approx((-0.01, 0.025), abs=0.002)

    options = {"cell": "cell.toml", "calibration": calibration["calibration"], "plant": flaws, "seconds": 4}
    result = deploy("tblock", "sim", method="dr", **options)
    log = whole_log(result.folder / "trial-001.csv")
    table = -0.01 * (log["pusher_x"] - 0.5) + 0.025 * log["pusher_y"]
    assert (result.trials[0].stop, result.trials[0].has_scraped) == ("time_limit", False)
    assert np.median(table) > 0.005 and np.median(log["pusher_z"] - table) == pytest.approx(0.005, abs=0.001)
