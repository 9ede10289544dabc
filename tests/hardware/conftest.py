import os
import socket
from pathlib import Path

import pytest
from short_trial import PRIOR, thin

from phys2real import Controller
from phys2real.commands.main import main
from phys2real.hardware.connecting import open_cell
from phys2real.hardware.franka.driver import FCI_PORT, HAND_PORT
from phys2real.hardware.simulated_cell.setups import true_calibration


@pytest.fixture(scope="module")
def controller():
    return Controller.load("tblock", PRIOR)


@pytest.fixture(scope="module")
def connect(cell, controller):
    run = controller.run
    return lambda: open_cell("sim", cell, thin(run.obj), run.object_folder, true_calibration(cell, run.obj))


@pytest.fixture(scope="module")
def simulated(connect):
    with connect() as (arm, simulator):
        yield arm, simulator


@pytest.fixture
def refusal(capfd):
    """Runs a command that must end with `status`, having made and printed no result. Returns its last line."""

    def last_line(*arguments, status):
        assert main(list(arguments)) == status
        printed = capfd.readouterr()
        assert (printed.out, "Traceback" in printed.err, Path("deployments").exists()) == ("", False, False)
        return printed.err.splitlines()[-1]

    return last_line


@pytest.fixture
def dead_arm():
    """The socket of an arm that refuses connections until it is told to `listen`. Its Hand always refuses them."""
    host = "127.91.{}.{}".format(*divmod(os.getpid() % 65536, 256))  # the ports are fixed, so each process has its own
    with socket.socket() as arm, socket.socket() as hand:
        for reserved, port in ((arm, FCI_PORT), (hand, HAND_PORT)):
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind((host, port))
        yield arm


@pytest.fixture
def dead_host(dead_arm):
    """The loopback address of `dead_arm`."""
    host, _ = dead_arm.getsockname()
    return host
