"""Run one standard trial on franka-sim, a second simulator of the arm's protocol, with its motion limits enforced.

It goes through `deploy` exactly as hardware does, in real time, so it needs two idle cores.
"""

import json
import math
import socket
import subprocess
import sys
import time
import xml.etree.ElementTree as ET
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tyro

from benchmarks.side_environment import install
from phys2real.control.scenarios import Scenario, choose_scenarios
from phys2real.core.files import make_numbered_folder, write_json
from phys2real.hardware.cell import EXAMPLE_CELL
from phys2real.hardware.franka.driver import FCI_PORT
from phys2real.hardware.simulated_cell.client import DEFAULT_CELL
from phys2real.hardware.simulated_cell.fr3 import fr3_mjcf
from phys2real.hardware.simulated_cell.objects import SolidObject, body_name
from phys2real.hardware.simulated_cell.physics import build
from phys2real.perception.calibration.file import make_calibration
from phys2real.runs.run import ConfiguredRun

FRANKA_SIM = "franka-sim==1.1.7"
HOST = "127.90.0.1"
TRACKER_PORT = 5005
READY_POSE = (0.0, -math.pi / 4, 0.0, -3 * math.pi / 4, 0.0, math.pi / 2, math.pi / 4)
"""The joint angles of Franka's ready pose [rad]."""


def write_scene(path: Path, run: ConfiguredRun, scenario: Scenario, yaw: float) -> None:
    """Write the simulated cell's MuJoCo scene, with the object at the standard start and at `yaw` [rad]."""
    scene = build(DEFAULT_CELL, fr3_mjcf(), {run.obj.name: SolidObject.load(run.object_folder)})
    (body,) = scene.findall(f".//body[@name='{body_name(0)}']")
    (table,) = scene.findall(".//body[@name='table']/geom")
    start_x, start_y, _ = run.task.trial_start(0)
    body.attrib.update(pos=f"{start_x} {start_y} 0", euler=f"0 0 {yaw}")
    centroid_x, centroid_y, com_z = run.obj.centroid
    com_x, com_y = scenario.com or (centroid_x, centroid_y)
    body.findall("inertial")[0].set("pos", f"{com_x} {com_y} {com_z}")
    # franka-sim adds a ground of its own, whose friction the object's now overrides.
    table.attrib.update(contype="0", conaffinity="0")
    for geom in [*body.iter("geom"), *scene.findall(".//geom[@name='rod']")]:
        geom.attrib.update(friction="0.5", priority="1")
    ET.ElementTree(scene).write(path)


def write_cell(path: Path, run: ConfiguredRun) -> None:
    """Write the cell file, and beside it the calibration of a tracker that reports in the robot's base frame."""
    path.write_text(EXAMPLE_CELL.read_text().replace("127.0.0.1", HOST).replace("realtime = true", "realtime = false"))
    calibration = make_calibration(DEFAULT_CELL, run.obj, np.eye(4), np.eye(4))
    write_json(path.with_name("calibration.json"), calibration.model_dump())


@contextmanager
def serving(python: Path, scene_file: Path, log_file: Path) -> Iterator[None]:
    """Run franka-sim on the scene, with the Python of its own environment."""
    script = Path(__file__).with_name("franka_sim_server.py")
    command = [str(part) for part in (python, script, scene_file, HOST, TRACKER_PORT, *READY_POSE)]
    with log_file.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            while server.poll() is None and not is_listening():
                time.sleep(0.5)
            time.sleep(2.0)  # it listens before its scene is loaded
            yield
        finally:
            server.kill()


def main(run: str = "tblock", /, yaw: float = 3 * math.pi / 4) -> None:
    """Run one trial on franka-sim. The arm starts in Franka's ready pose, and the object at `yaw` [rad]."""
    python = install("franka-sim", FRANKA_SIM)
    opened = ConfiguredRun.open(run)
    scenario = choose_scenarios(opened.obj)[0]
    folder = make_numbered_folder(Path("deployments", "franka-sim"))
    scene_file = folder / "scene.xml"
    cell_file = folder / "cell.toml"
    log_file = folder / "franka-sim.log"
    write_scene(scene_file, opened, scenario, yaw)
    write_cell(cell_file, opened)

    deploy = [sys.executable, str(Path(__file__).parents[1] / "deploy.py"), run, "--robot", HOST]
    deploy += ["--scenario", scenario.name, "--cell", str(cell_file), "--out", str(folder / "trial"), "--json"]
    with serving(python, scene_file, log_file):
        done = subprocess.run(deploy, input="move\n", stdout=subprocess.PIPE, text=True, check=False)

    violations = [line for line in log_file.read_text().splitlines() if "violat" in line.lower()]
    for line in violations:
        print(line)
    is_success = done.returncode == 0 and json.loads(done.stdout)["successes"] == 1
    print(f"Simulated: {'success' if is_success else 'failure'}, {len(violations)} violations.")
    print(f"Report and franka-sim's log: {folder}")
    sys.exit(0 if is_success and not violations else 1)


def is_listening() -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, FCI_PORT)) == 0


def cli(arguments: list[str], program: str) -> int:
    tyro.cli(main, args=arguments, prog=program)
    return 0
