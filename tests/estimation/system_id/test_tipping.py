import csv

import pytest

from phys2real.core.files import write_json
from phys2real.estimation.system_id.diagnosis import diagnose
from phys2real.evaluation.logged_trials import open_setup, read_attempts


@pytest.fixture
def examine(planted, tblock, tmp_path):
    """Diagnose a log of a T-block of this height, which is lost for good in the middle of a push."""

    def examined(stop, height=tblock.height):
        rows = list(csv.DictReader(planted()[0].open()))
        times, xs, ys = ([float(row[name]) for row in rows] for name in ("t", "object_x", "object_y"))
        lost = next(
            i for i, t in enumerate(times) if t > 3 and abs(xs[i] - xs[i - 10]) + abs(ys[i] - ys[i - 10]) > 0.01
        )
        rows = [row | {"stop": ""} for row, t in zip(rows, times, strict=True) if t < times[lost] + 0.5]
        for row in rows[lost:]:
            row.update(object_x="nan", object_y="nan", object_yaw="nan")
        rows[-1]["stop"] = stop
        with (tmp_path / "log.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        write_json(tmp_path / "object.json", tblock.model_dump() | {"height": height})
        setup = open_setup(str(tmp_path))
        return diagnose(read_attempts([tmp_path / "log.csv"], setup)[0], setup, [], lambda *_: None), times[lost]

    return examined


@pytest.mark.parametrize("stop", ["tipped", "toppled", "implausible_pose"])
def test_a_trial_that_stopped_on_a_tilt_is_not_blamed_on_the_camera(examine, stop):
    found, time = examine(stop)
    assert (found.gap, found.cause.name) == ("dynamics", "object tipped over")
    assert found.earliest[1].time == pytest.approx(time, abs=0.15)
    assert not any(each.is_out for each in found.measurements if each.gap == "visual")


def test_an_object_that_is_lost_for_good_has_tipped_only_if_its_shape_lets_it(examine):
    assert examine("untracked")[0].gap == "visual"
    found, _ = examine("untracked", height=0.2)
    assert found.cause.name == "object tipped over"
    assert "rod of 21 cm" in found.next_step
