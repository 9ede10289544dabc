"""What `deploy` and `calibrate` refuse before the arm moves."""

import io
import json
import re
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import franky
import numpy as np
import pytest
import shapely

from phys2real import InputError, deploy
from phys2real.commands.main import main
from phys2real.core.files import write_json
from phys2real.hardware.cell import EXAMPLE_CELL
from phys2real.hardware.realtime import realtime_problem
from phys2real.hardware.simulated_cell.client import start_simulator
from phys2real.hardware.simulated_cell.setups import true_calibration
from phys2real.objects.folder import write_prism_folder
from phys2real.objects.model import find_object, flat_object


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def hardware_files(cell, tblock, free_port):
    """A cell file and a calibration as for a real arm. Returns a function that edits the cell file."""
    write_json(Path("calibration.json"), {**true_calibration(cell, tblock).model_dump(), "simulated": False})
    Path("cell.toml").write_text(EXAMPLE_CELL.read_text().replace("5005", str(free_port)))

    def edit(pattern, new):
        text, count = re.subn(f"^{pattern}", new, Path("cell.toml").read_text(), count=1, flags=re.MULTILINE)
        assert count == 1
        Path("cell.toml").write_text(text)

    return edit


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"prior": (0.0, 0.04)}, "must be a Belief"),
        ({"prior": "absent.json"}, "Cannot read absent.json"),
        ({"cell": "absent.toml"}, "no cell file absent.toml"),
        ({"goal": (0.5, 0.0)}, "goal must be 3 finite numbers"),
        ({"trials": 1.5}, "trials must be a whole number"),
        ({"fault": "fire"}, "one of 'silence"),
        ({"plant": "offset_x=12"}, "Give metres"),
        ({"method": "guess"}, "Unknown method"),
    ],
)
def test_bad_arguments_from_python_are_refused(arguments, complaint):
    with pytest.raises(InputError, match=complaint):
        deploy("tblock", "sim", **{"method": "vlm", **arguments})


def test_a_thread_that_cannot_hear_ctrl_c_may_not_deploy():
    with ThreadPoolExecutor() as pool, pytest.raises(InputError, match="main thread"):
        pool.submit(deploy, "tblock", "sim").result()


@pytest.mark.slow
def test_on_hardware_nothing_moves_in_a_dry_run_or_unarmed(capfd, refusal, monkeypatch, cell, tblock, hardware_files):
    with start_simulator() as simulator:
        host, tracker = simulator.build(cell, {"tblock": find_object("tblock")})
        simulator.pace.close()  # so that the cell runs by the wall clock, as an arm does
        command = ["deploy", "tblock", "--robot", host]
        hardware_files("port = .*", f"port = {tracker.port}")
        hardware_files("address = .*", f'address = "{tracker.address}"')
        if realtime_problem():
            assert "require_realtime" in refusal(*command, status=1)
        hardware_files("require_realtime = true", "require_realtime = false")

        assert main([*command, "--dry-run", "--json"]) == 0
        printed = capfd.readouterr()
        assert json.loads(printed.out)["trials"] == []
        assert "uniform density" in printed.err
        monkeypatch.setattr("sys.stdin", io.StringIO("\ny\nyes\n"))
        assert "not armed" in refusal(*command, status=2)
        monkeypatch.setattr("sys.stdin", io.StringIO("\n\n"))
        assert "needs an operator" in refusal("calibrate", "tblock", "--robot", host, "--out", "c.json", status=2)
        assert not Path("c.json").exists()
        assert simulator.truth().motions == 0
        with ThreadPoolExecutor() as pool:  # libfranka makes the thread that connects real-time, for good
            state = pool.submit(lambda: franky.Robot(host, realtime_config=franky.RealtimeConfig.Ignore).state).result()
        assert (state.m_load, state.NE_T_EE.matrix) == (0.0, pytest.approx(np.eye(4)))


def test_an_unreachable_arm_is_named(refusal, hardware_files, dead_host):
    assert f"No Franka answers at '{dead_host}'" in refusal("deploy", "tblock", "--robot", dead_host, status=1)


def test_another_protocol_version_gets_its_install_line(refusal, hardware_files, dead_arm, dead_host):
    def refuse(server):
        while True:
            with server.accept()[0] as client:
                if request := client.recv(100):
                    client.sendall(request[:8] + struct.pack("<IBH", 15, 1, 5))  # "incompatible; I speak 5"
                    client.recv(100)
                    return

    dead_arm.listen()
    threading.Thread(target=refuse, args=(dead_arm,), daemon=True).start()
    message = refusal("deploy", "tblock", "--robot", dead_host, status=1)
    assert "speaks protocol 5, and this build of franky speaks 10" in message
    assert "by-robot-server-version/5/" in message


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda edit: Path("cell.toml").unlink(), "no cell file"),
        (lambda edit: Path("calibration.json").unlink(), "no calibration"),
        (lambda edit: Path("calibration.json").write_text('{"object": "tblock"}'), "damaged"),
        (lambda edit: edit("table_height = 0.0", "table_height = -0.01"), "measured 0.0000"),
        (lambda edit: edit("length = 0.12", "length = 0.118"), "radius 10 mm, 0.12 m long"),
        (lambda edit: edit("speed = 0.1", "speed = 100"), "limits.speed"),
        (lambda edit: edit("radius = 0.01", "radius = 0.005"), "trained with 0.01"),
    ],
)
def test_bad_files_are_refused_before_connecting(refusal, hardware_files, dead_host, change, complaint):
    change(hardware_files)
    assert complaint in refusal("deploy", "tblock", "--robot", dead_host, status=2)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["tblock"], "--robot"),
        (["tblock", "--robot", ""], "--robot is empty"),
        (["tblock", "--robot", "sim", "--trials", "0"], "--trials"),
        (["tblock", "--robot", "sim", "--keep-learning", "--method", "fused"], "needs the method"),
        (["tblock", "--robot", "sim", "--seconds", "nan"], "--seconds"),
        (["tblock", "--robot", "sim", "--goal", "0.9", "0", "0"], "unreachable"),
        (["tblock", "--robot", "sim", "--goal", "0.5", "0", "90"], "in radians"),
        (["tblock", "--robot", "HOST", "--trials", "2"], "at a terminal"),
        (["tblock", "--robot", "sim", "--out", "cell.toml"], "already exists"),
        (["tblock", "--robot", "SIM", "--calibration", "calibration.json"], "made in a real cell"),
        (["tblock", "--robot", "HOST", "--fault", "jump"], "sim only"),
        (["tblock", "--robot", "HOST", "--method", "privileged"], "true centre of mass"),
        (["tblock", "--robot", "HOST", "--plant", "blink=0.5"], "sim only"),
        (["tblock", "--robot", "sim", "--plant", "latency=0.2"], "pose_latency"),
        (["tblock", "--robot", "sim", "--plant", "offset_x=12"], "Give metres"),
        (["hammer", "--robot", "HOST"], "outline is not this object's"),
    ],
)
def test_bad_options_are_refused_before_connecting(
    refusal, monkeypatch, hardware_files, dead_host, arguments, complaint
):
    monkeypatch.setattr("sys.stdin", io.StringIO())
    arguments = [dead_host if each == "HOST" else each for each in arguments]
    assert complaint in refusal("deploy", *arguments, status=2)


@pytest.mark.parametrize(
    ("extents", "complaint"), [((0.07, 0.07, 0.2), "wrist clears only"), ((0.085, 0.055, 0.001), "would miss it")]
)
def test_an_object_that_cannot_be_pushed_safely_is_refused_before_anything_starts(refusal, extents, complaint):
    width, length, height = extents
    Path("thing").mkdir()
    write_prism_folder(
        Path("thing"), flat_object("thing", shapely.box(0, 0, width, length).exterior.coords[:-1], height, 0.2)
    )
    line = refusal("deploy", "any", "--object", "thing", "--robot", "sim", status=2)
    assert complaint in line and "--push-anyway" in line
