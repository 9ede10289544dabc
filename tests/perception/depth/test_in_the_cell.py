"""`deploy` and `calibrate` with a depth camera, through the real client."""

import io
import json
import math
import os
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

from phys2real import Belief, Controller, InputError, Phys2RealError, deploy, track
from phys2real.commands.main import main
from phys2real.core.files import write_json
from phys2real.hardware.cell import EXAMPLE_CELL
from phys2real.hardware.connecting import open_cell
from phys2real.hardware.messages import RunTrial
from phys2real.hardware.records import DeploymentFolder
from phys2real.hardware.simulated_cell.client import start_simulator
from phys2real.hardware.simulated_cell.faults import Flaws
from phys2real.hardware.simulated_cell.setups import ROBOT_FROM_CAMERA, TrialSetup, true_calibration
from phys2real.objects.model import find_object, load_object
from phys2real.perception.calibration.file import read_calibration
from phys2real.perception.cell_layout import DepthSettings
from phys2real.perception.depth.client import WantedObject
from phys2real.task.settings import Tolerances

STAGING = TrialSetup(pose=(0.5, 0.2, 0.0), tip=(0.5, 0.05, 0.06), com=(0.0, 0.02), mass=0.4)
GOAL = (0.5, -0.2, 0.0)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)


@pytest.fixture(scope="module")
def controller():
    return Controller.load("tblock", Belief((0.0, 0.04), (0.005, 0.014)))


@pytest.fixture(scope="module")
def camera_cell(cell):
    return cell.model_copy(update={"tracker": DepthSettings()})


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({}, "simulated table is empty"),
        ({"on_table": "nothing"}, "Unknown object"),
        ({"on_table": "hammer", "mass": 665}, "in kilograms"),
        ({"on_table": "hammer", "point": (500, 200)}, "Give metres"),
        ({"on_table": "hammer", "scenario": "top"}, "object's own frame"),
        ({"on_table": "hammer", "save_object": "/"}, "already exists"),
        ({"object": "hammer", "mass": 0.5}, "whose shape the camera takes"),
        ({"object": "hammer", "plant": "marker_x=0.01"}, "tracker of markers"),
        ({"object": "hammer", "tracker": None, "plant": "shiny=1"}, "needs --tracker depth"),
        ({"object": "hammer", "tracker": None, "record_frames": True}, "is for a depth camera"),
        ({"object": "hammer", "tracker": "lidar"}, "tracker must be one of"),
    ],
)
def test_options_that_do_not_go_together_are_refused(arguments, complaint):
    with pytest.raises(InputError, match=complaint):
        deploy("any", "sim", **{"tracker": "depth", **arguments})


@pytest.mark.slow
class TestWithTheMesh:
    @pytest.fixture(scope="class")
    @staticmethod
    def connected(camera_cell, tblock, shapes):
        calibration = true_calibration(camera_cell, None)
        tracked = WantedObject(shapes["tblock"][1])
        with open_cell("sim", camera_cell, tblock, find_object("tblock"), calibration, tracked) as opened:
            yield opened

    @pytest.mark.parametrize(
        ("flaws", "complaint"),
        [
            ({"camera_y": 0.01}, "from where the arm says it is"),
            ({"camera_pitch": 1.2}, "No table is in view"),
            ({"copies": 2}, "2 things have the object's shape"),
            ({"frozen": True}, "frozen"),
        ],
    )
    def test_the_preflight_refuses_before_the_arm_moves(self, connected, flaws, complaint):
        arm, director = connected
        director.stage(replace(STAGING, flaws=Flaws(**flaws)))
        assert complaint in arm.preflight(0.4).failure.detail
        assert director.truth().motions == 0

    def test_a_hand_over_the_object_stops_the_arm(self, connected, controller, tmp_path, whole_log):
        arm, director = connected
        director.stage(replace(STAGING, fault="untracked"))
        assert arm.preflight(0.4).pose == pytest.approx(STAGING.pose, abs=0.01)
        trial = arm.push(RunTrial(DeploymentFolder(tmp_path), 1, (GOAL,), 4.0, 0.4, Tolerances()), controller, id)
        truth = director.truth()
        assert trial.stop == "intrusion" and truth.moved_at - truth.fault_at < 0.5
        log = whole_log(tmp_path / "trial-001.csv")
        assert log["confidence"][0] > 0.7 > 0.5 > log["confidence"][-1]
        assert 0.1 <= log["pose_age"][0] <= 0.15

    def test_the_arm_stops_when_the_trackers_process_is_killed(self, connected, controller, tmp_path):
        arm, director = connected
        director.stage(STAGING)
        assert arm.preflight(0.4).failure is None
        (tracker,) = psutil.Process(arm.process.pid).children()

        def kill(status):
            if tracker.status() != psutil.STATUS_ZOMBIE:
                os.kill(tracker.pid, signal.SIGKILL)

        trial = arm.push(RunTrial(DeploymentFolder(tmp_path), 1, (GOAL,), 4.0, 0.4, Tolerances()), controller, kill)
        assert trial.stop == "stale_pose" and "process has ended" in trial.detail


@pytest.mark.slow
def test_an_unknown_object_is_pushed_saved_recorded_and_judged_by_the_truth(capfd):
    arguments = ["--tracker", "depth", "--on-table", "tblock", "--goal", "0.5", "0.14", "0", "--seconds", "8"]
    assert main(["deploy", "any", "--robot", "sim", *arguments, "--record-frames", "--out", "out", "--json"]) == 0
    printed = json.loads(capfd.readouterr().out)
    (trial,) = printed["trials"]
    assert trial["success"] and trial["true_end"] != trial["end"]
    assert trial["position_error"] == pytest.approx(math.dist(trial["true_end"][:2], (0.5, 0.14)))
    assert math.dist(trial["true_end"][:2], trial["end"][:2]) < 0.005
    obj = load_object(printed["object"])
    assert np.ptp(obj.outline, axis=0) == pytest.approx((0.2, 0.2), abs=0.012)

    assert main(["diagnose", "any", "out", "--object", printed["object"], "--json"]) == 0
    measurements = {each["name"]: each for each in json.loads(capfd.readouterr().out)["measurements"]}
    assert measurements["tracker unsure"]["value"] == 0
    for frame in sorted(Path("out/frames-001/depth").iterdir())[:-3]:
        frame.unlink()
    assert track(printed["object"], "out/frames-001").to_json()["found"] == 3


def test_a_depth_cameras_calibration_serves_any_object_and_no_other_tracker(cell, camera_cell, tblock):
    calibration = true_calibration(camera_cell, None)
    write_json(path := Path("calibration.json"), calibration.model_dump())
    assert read_calibration(path, camera_cell, tblock, simulated=True) == calibration
    with pytest.raises(InputError, match="tracker of the kind 'depth'"):
        read_calibration(path, cell, tblock, simulated=True)


@pytest.mark.long
def test_the_camera_is_calibrated_once_for_any_object(capfd):
    Path("cell.toml").write_text(EXAMPLE_CELL.read_text().replace("speed = 0.1", "speed = 0.25"))
    cell = ["--robot", "sim", "--cell", "cell.toml"]
    assert main(["calibrate", *cell, "--tracker", "depth", "--plant", "camera_x=0.03", "--json"]) == 0
    found = np.array(json.loads(capfd.readouterr().out)["robot_from_tracker"])
    assert found[:3, 3] == pytest.approx(ROBOT_FROM_CAMERA[:3, 3] + (0.03, 0, 0), abs=0.002)
    assert found[:3, :3] == pytest.approx(ROBOT_FROM_CAMERA[:3, :3], abs=0.005)
    assert main(["deploy", "tblock", *cell, "--calibration", "calibration-sim.json"]) == 2
    assert "tracker of the kind 'depth'" in capfd.readouterr().err


OWN_CAMERA = """
    import time

    from depth_scenes import Studio
    from phys2real.objects.model import find_object
    from phys2real.perception.depth.surface import require_mesh
    from phys2real.objects.fr3 import pushing_posture
    from phys2real.geometry.transforms import planar_transform
    from phys2real.hardware.simulated_cell.rendering import Placed, RenderedBody


    class Camera:
        def __init__(self):
            self.studio = Studio()
            body = RenderedBody(require_mesh(find_object("tblock")), (1, 1, 1))
            thing = Placed(body, planar_transform((0.5, 0.2, 0), 0))
            self.things = [*self.studio.arm.at(pushing_posture((0.5, -0.05), 0.18)), thing]

        def read(self):
            return self.studio.renderer.render(self.things, time.monotonic())

        def close(self):
            pass
"""


@pytest.mark.slow
def test_on_hardware_nothing_moves_without_a_camera_an_approval_or_arming(
    camera_cell, tblock, own_module, monkeypatch, checkout
):
    own_module("own_camera", OWN_CAMERA)
    monkeypatch.setenv("PYTHONPATH", str(checkout / "tests/support"), prepend=os.pathsep)
    write_json(Path("calibration.json"), {**true_calibration(camera_cell, None).model_dump(), "simulated": False})
    text = EXAMPLE_CELL.read_text().replace("realtime = true", "realtime = false")
    Path("cell.toml").write_text(text)
    with start_simulator() as director:
        host, _ = director.build(camera_cell, {"tblock": find_object("tblock")})
        director.pace.close()  # so that the cell runs by the wall clock, as an arm does
        director.stage(replace(STAGING, tip=(0.5, -0.05, 0.06)))
        with pytest.raises(InputError, match="Cannot start a RealSense"):
            deploy("any", host, tracker="depth")

        start = text.index('kind = "udp"')
        own = 'kind = "Depth"\ncamera = "own_camera:Camera"'
        Path("cell.toml").write_text(text[:start] + own + text[text.index("\n", text.index("port = 5005")) :])
        monkeypatch.setattr("sys.stdin", io.StringIO("no\nyes\n"))
        with pytest.raises(Phys2RealError, match="not approved"):
            deploy("any", host)
        assert main(["calibrate", "--robot", host, "--out", "new.json"]) == 2
        assert director.truth().motions == 0
    assert {path.name for path in Path().iterdir()} - {"__pycache__"} == {
        "calibration.json",
        "cell.toml",
        "own_camera.py",
    }
