"""Stopping a stage, and the keys that stages are kept under. If one changes, every user's scans are made again."""

import threading
import time

import pytest

from phys2real.scanning.segmentation import Hint
from phys2real.scanning.sfm import _stoppable
from phys2real.scanning.splat import Budget
from phys2real.scanning.stages import Stages


def test_stages_have_the_keys_that_the_release_gave_them(tmp_path):
    stages = Stages(tmp_path, on_kept=print)
    hint = Hint(point=(10.0, 20.0), box=None)
    budget = Budget(steps=2000, edge=480, gaussians=30_000)
    assert stages.result("masks", ("cameras-0", hint, "sam"), lambda out: None).name == "masks-c3e56aa248"
    assert stages.result("splat", ("hull-0", budget, 0), lambda out: None).name == "splat-57bdc08fb1"


def test_ctrl_c_while_colmaps_thread_starts_leaves_no_work_running_on_files_that_are_then_deleted(monkeypatch):
    start = threading.Thread.start
    threads = []
    running = []

    def interrupted_start(thread):
        start(thread)
        threads.append(thread)
        time.sleep(0.05)
        raise KeyboardInterrupt

    def work(cancellation_token):
        running.append(True)
        time.sleep(0.3)
        running.pop()

    monkeypatch.setattr(threading.Thread, "start", interrupted_start)
    with pytest.raises(KeyboardInterrupt):
        _stoppable(work)
    assert len(threads) == 1 and not running
