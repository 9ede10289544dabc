import csv
import json
import socket
from pathlib import Path

import numpy as np
import pytest
from short_trial import PRIOR

from phys2real import Controller
from phys2real.commands.main import main
from phys2real.core.logs.writing import COLUMNS
from phys2real.hardware.compatibility import fit_cell
from phys2real.hardware.connecting import open_cell
from phys2real.hardware.simulated_cell.client import DEFAULT_CELL
from phys2real.hardware.simulated_cell.setups import true_calibration
from phys2real.perception.cell_layout import UdpSettings
from phys2real.perception.trackers.udp import UdpTracker
from phys2real.task.settings import TaskSettings

RELEASED_COLUMNS = tuple(name for name in COLUMNS if name not in ("force_x", "force_y", "confidence"))


@pytest.fixture(scope="session")
def cell(tblock):
    return fit_cell(DEFAULT_CELL, tblock, TaskSettings())


@pytest.fixture(scope="session")
def whole_log():
    """Read a push log as columns, after checking that no row of it is cut short."""

    def read(path):
        text = path.read_text()
        header, *rows = csv.reader(text.splitlines())
        assert text.endswith("\n")
        assert tuple(header) in (COLUMNS, RELEASED_COLUMNS)
        assert all(len(row) == len(header) and row[-1] == "1" for row in rows)
        columns = {name: [row[index] for row in rows] for index, name in enumerate(header)}
        stops = np.array(columns.pop("stop"))
        return {"stop": stops} | {name: np.array([float(x or "nan") for x in cells]) for name, cells in columns.items()}

    return read


@pytest.fixture
def free_port():
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def udp(free_port):
    """A UDP tracker, and a function that sends it bytes or a JSON message."""
    tracker = UdpTracker(UdpSettings(port=free_port))
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
        sender.bind(("127.0.0.1", 0))

        def send(raw=None, **message):
            sender.sendto(json.dumps(message).encode() if raw is None else raw, ("127.0.0.1", free_port))

        yield tracker, send
    tracker.close()


@pytest.fixture(scope="module")
def controller():
    return Controller.load("tblock", PRIOR)


@pytest.fixture(scope="module")
def connect(cell, controller):
    run = controller.run
    return lambda: open_cell("sim", cell, run.obj, run.object_folder, true_calibration(cell, run.obj))


@pytest.fixture(scope="module")
def simulated(connect):
    with connect() as (arm, director):
        yield arm, director


@pytest.fixture
def refusal(capfd):
    """Runs a command that must end with `status`, having made and printed no result. Returns its last line."""

    def last_line(*arguments, status):
        assert main(list(arguments)) == status
        printed = capfd.readouterr()
        assert (printed.out, "Traceback" in printed.err, Path("deployments").exists()) == ("", False, False)
        return printed.err.splitlines()[-1]

    return last_line
