import numpy as np
import pytest
from benchmarks.scan import swap_body

from phys2real.objects.folder import write_prism_folder
from phys2real.objects.model import USD_FILE, flat_object, read_colliders
from phys2real.runs.run import Run


def test_a_run_with_another_body_opens_and_keeps_its_outline(run_copy, tblock, tmp_path):
    box = flat_object("box", [(-0.05, -0.08), (0.05, -0.08), (0.05, 0.08), (-0.05, 0.08)], 0.04, 0.3)
    (tmp_path / "box").mkdir()
    write_prism_folder(tmp_path / "box", box)

    swap_body(run_copy, tmp_path / "box")

    run = Run.open(run_copy)
    corners = np.concatenate(read_colliders(run.object_folder / USD_FILE))
    assert np.ptp(corners, axis=0) == pytest.approx((0.1, 0.16, 0.04), abs=1e-4)
    assert run.obj.outline == tblock.outline
