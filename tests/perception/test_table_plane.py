import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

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
