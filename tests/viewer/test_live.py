"""The demo's table, and the feed behind --view."""

import math
import os
import socket
from pathlib import Path

import numpy as np
import psutil
import pytest

from phys2real import InputError
from phys2real.runs.run import Run
from phys2real.viewer.demo_page import MAX_UPLOAD_BYTES, import_upload, stock_objects
from phys2real.viewer.demo_table import DemoTable
from phys2real.viewer.live import LiveFeed, live_page
from phys2real.viewer.moments import Moment
from phys2real.viewer.serving import LOOPBACK, Address


def push_until_there(table):
    for _ in range(400):
        table.advance(0.1)
        if table.has_arrived:
            return
    raise AssertionError(f"it is still at {table.pose}")


@pytest.mark.parametrize("name", ["tblock", "bracket"])
def test_the_belief_finds_a_moved_weight_and_a_knocked_object_comes_back(name):
    table = DemoTable(Run.open("any"), *stock_objects()[name], "filter")
    table.move_weight(-9, 0.0)
    prior = table.moment.belief
    push_until_there(table)
    belief = table.moment.belief
    assert math.dist(belief.mean, table.com) < 0.5 * math.dist(prior.mean, table.com)
    assert max(belief.sigma) < max(prior.sigma)
    table.knock()
    assert not table.has_arrived
    push_until_there(table)


@pytest.mark.parametrize(
    ("name", "size", "complaint"),
    [("../../a.exe", 9, "not a mesh"), ("a.stl", MAX_UPLOAD_BYTES + 1, "larger than 50 MB")],
)
def test_an_upload_that_cannot_be_a_mesh_never_reaches_the_disk(tmp_path, name, size, complaint):
    with pytest.raises(InputError, match=complaint):
        import_upload(name, bytes(size), "m", tmp_path / "1")
    assert not list(Path(tmp_path).iterdir())


def test_a_page_that_has_hung_or_gone_holds_up_nothing():
    sender, receiver = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
    feed = LiveFeed(sender)
    feed.begin("title", [])
    for step in range(5000):  # a send that waited would never return
        feed.show(step, [Moment(np.zeros(3), np.zeros(3))])
    receiver.setblocking(False)
    with pytest.raises(BlockingIOError):
        for _ in range(5000):
            receiver.recv(2**16)
    receiver.close()
    feed.show(0.0, [])
    sender.close()


def test_the_page_gives_way_to_the_work_though_it_has_a_session_of_its_own():
    with live_page(Address(LOOPBACK, 0)):
        (page,) = (each for each in psutil.Process().children() if "phys2real.viewer.live_process" in each.cmdline())
        assert all(os.getpriority(os.PRIO_PROCESS, thread.id) >= 10 for thread in page.threads())
        for autogroup in Path(f"/proc/{page.pid}").glob("autogroup"):
            assert int(autogroup.read_text().split()[-1]) >= 10
