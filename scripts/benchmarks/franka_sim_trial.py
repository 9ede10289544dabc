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
from pathlib import Path

import numpy as np
import tyro

from benchmarks.side_environment import install
from phys2real.files import numbered_folder, write_json
from phys2real.methods.cases import choose_cases
from phys2real.objects.model import USD_FILE
from phys2real.objects.usd_reading import read_colliders
from phys2real.robot.arm.franka import FCI_PORT
from phys2real.robot.calibration import make_calibration
from phys2real.robot.cell import EXAMPLE_CELL
from phys2real.robot.sim.director import DEFAULT_CELL
from phys2real.robot.sim.scene import build
from phys2real.runs.run import Run

FRANKA_SIM, HOST, TRACKER_PORT = "franka-sim==1.1.7", "127.90.0.1", 5005
READY_POSE = (0.0, -math.pi / 4, 0.0, -3 * math.pi / 4, 0.0, math.pi / 2, math.pi / 4)


def write_cell(folder: Path, run: Run, yaw: float) -> str:
    """Write the scene, the cell file and the calibration, and return the name of the case."""
    case = choose_cases(run.obj)[0]
    scene = build(DEFAULT_CELL, run.obj, read_colliders(run.object_folder / USD_FILE)).scene
    (body,), (table,) = scene.findall(".//body[@name='object']"), scene.findall(".//geom[@name='table']")
    start_x, start_y, _ = run.settings.trial_start(0)
    body.attrib.update(pos=f"{start_x} {start_y} 0", euler=f"0 0 {yaw}")
    x, y = case.com or run.obj.centroid[:2]
    body.findall("inertial")[0].set("pos", f"{x} {y} {run.obj.centroid[2]}")
    # franka-sim adds a ground of its own, whose friction the object's now overrides.
    table.attrib.update(contype="0", conaffinity="0")
    for geom in [*body.iter("geom"), *scene.findall(".//geom[@name='rod']")]:
        geom.attrib.update(friction="0.5", priority="1")
    ET.ElementTree(scene).write(folder / "scene.xml")

    text = EXAMPLE_CELL.read_text().replace("127.0.0.1", HOST).replace("realtime = true", "realtime = false")
    (folder / "cell.toml").write_text(text)
    write_json(
        folder / "calibration.json",
        make_calibration(DEFAULT_CELL, run.obj, np.eye(4), np.eye(4)).model_dump(),
    )
    return case.name


def main(run: str = "tblock", /, yaw: float = 3 * math.pi / 4) -> None:
    """The arm starts in Franka's ready pose, and the object at `yaw` [rad]."""
    python, folder = install("franka-sim", FRANKA_SIM), numbered_folder("deployments", "franka-sim")
    folder.mkdir(parents=True, exist_ok=True)
    case = write_cell(folder, Run.open(run), yaw)
    arguments = map(str, (folder / "scene.xml", HOST, TRACKER_PORT, *READY_POSE))
    serve = [str(python), str(Path(__file__).with_name("franka_sim_server.py")), *arguments]
    deploy = [sys.executable, str(Path(__file__).parents[1] / "deploy.py"), run, "--robot", HOST, "--scenario", case]
    deploy += ["--cell", str(folder / "cell.toml"), "--out", str(folder / "trial"), "--json"]
    with (folder / "franka-sim.log").open("w") as log, subprocess.Popen(serve, stdout=log, stderr=log) as server:
        try:
            while server.poll() is None and not is_listening():
                time.sleep(0.5)
            time.sleep(2.0)  # it listens before its scene is loaded
            done = subprocess.run(deploy, input="move\n", stdout=subprocess.PIPE, text=True, check=False)
        finally:
            server.kill()
    violations = [line for line in (folder / "franka-sim.log").read_text().splitlines() if "violat" in line.lower()]
    is_success = done.returncode == 0 and json.loads(done.stdout)["successes"] == 1
    print(*violations, f"Simulated: {'success' if is_success else 'failure'}, {len(violations)} violations.", sep="\n")
    print(f"Report and franka-sim's log: {folder}")
    sys.exit(0 if is_success and not violations else 1)


def is_listening() -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, FCI_PORT)) == 0


def cli(arguments: list[str], program: str) -> int:
    tyro.cli(main, args=arguments, prog=program)
    return 0
