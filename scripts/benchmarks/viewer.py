"""Measure how soon `demo` is ready and how much of a core it takes, a video's time, and what `train --view` costs."""

import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import av
import msgspec
import psutil
import tyro
import viser
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect
from websockets.typing import Subprotocol

from benchmarks.machine import on_one_core
from phys2real import evaluate
from phys2real.runs.run import ConfiguredRun
from phys2real.task.training import TrainingBudget
from phys2real.viewer.demo_objects import stock_objects
from phys2real.viewer.demo_page import FRAME_SECONDS, DemoPage
from phys2real.viewer.serving import Address, serving

PROGRAM = (sys.executable, "-m", "phys2real")


def _read_until_closed(url: str) -> None:
    """Be a tab that takes every message and draws nothing, since the browser's own work is not ours."""
    protocol = Subprotocol(f"viser-v{viser.__version__}")
    with (
        suppress(ConnectionClosed, OSError),
        connect(url.replace("http", "ws"), subprotocols=[protocol], max_size=None) as tab,
    ):
        camera = {
            "wxyz": (1.0, 0.0, 0.0, 0.0),
            "position": (1.0, 0.0, 1.0),
            "look_at": (0.0, 0.0, 0.0),
            "up_direction": (0.0, 0.0, 1.0),
        }
        lens = {"fov": 1.0, "near": 0.01, "far": 100.0, "image_height": 720, "image_width": 1280}
        tab.send(msgspec.msgpack.encode({"type": "ViewerCameraMessage", **camera, **lens}))
        for _ in tab:
            pass


def _open_tab(url: str) -> None:
    threading.Thread(target=_read_until_closed, args=(url,), daemon=True).start()


@contextmanager
def _running(*arguments: object) -> Iterator["subprocess.Popen[str]"]:
    with subprocess.Popen(
        [*PROGRAM, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def _url(process: "subprocess.Popen[str]") -> str:
    assert process.stderr is not None
    return next(found[0] for line in process.stderr if (found := re.search(r"http://\S+", line)))


def _demo(scratch: Path) -> None:
    began = time.perf_counter()
    with _running("demo") as process:
        _url(process)
        print(f"demo: ready after {time.perf_counter() - began:.1f} s")
    with on_one_core(), serving(Address(), "benchmark") as server:
        page = DemoPage(server, ConfiguredRun.open("any"), stock_objects(), scratch)
        _open_tab(f"http://127.0.0.1:{server.get_port()}")
        frames = []
        used = time.process_time()
        for _ in range(900):
            began = time.perf_counter()
            page.update(FRAME_SECONDS)
            frames.append(time.perf_counter() - began)
            time.sleep(max(0.0, FRAME_SECONDS - frames[-1]))
        share = (time.process_time() - used) / (len(frames) * FRAME_SECONDS)
        print(
            f"demo: {share:.0%} of one core in real time, for {len(server.get_clients())} tab; "
            f"the longest frame took {1000 * max(frames):.0f} ms"
        )


def _videos(scratch: Path) -> None:
    folder = evaluate(
        "any", object="tblock", methods=["filter", "dr"], episodes=4, seconds=14, out=scratch / "eval"
    ).folder
    for name, options in (("one trial", ("--trials", "1")), ("two side by side", ())):
        video = scratch / f"{name}.mp4"
        began = time.perf_counter()
        subprocess.run([*PROGRAM, "view", folder, "--video", video, *options], check=True, capture_output=True)
        seconds = time.perf_counter() - began
        with av.open(video) as opened:
            length = opened.streams.video[0].frames / 30
        print(f"video of {name}: {length:.1f} s of it took {seconds:.0f} s, {seconds / length:.1f} times as long")


def _training(scratch: Path, repeats: int) -> None:
    """Each is timed from the teacher's first line of progress to its last, with a tab open on the page."""
    times: dict[bool, list[float]] = {False: [], True: []}
    last_line = f"teacher (planar) {TrainingBudget().teacher_iterations}/"
    for repeat in range(repeats):
        for view in (False, True):
            out = scratch / f"run-{repeat}-{view}"
            with _running("train", "tblock", "--no-verify", "--out", out, *["--view"] * view) as process:
                assert process.stderr is not None
                if view:
                    _open_tab(_url(process))
                next(line for line in process.stderr if line.startswith("teacher (planar) 0/"))
                began = time.perf_counter()
                next(line for line in process.stderr if line.startswith(last_line))
                times[view].append(time.perf_counter() - began)
                children = psutil.Process(process.pid).children()
            psutil.wait_procs(children)
    ratio = statistics.median(times[True]) / statistics.median(times[False])
    listed = {view: ", ".join(f"{each:.1f}" for each in values) for view, values in times.items()}
    print(f"train --view: {ratio:.2f} times as long ({listed[True]} s, against {listed[False]} s)")


def main(parts: tuple[Literal["demo", "video", "train"], ...] = ("demo", "video", "train"), repeats: int = 9) -> None:
    """Print a line or two for each part."""
    with tempfile.TemporaryDirectory() as scratch:
        if "demo" in parts:
            _demo(Path(scratch))
        if "video" in parts:
            _videos(Path(scratch))
        if "train" in parts:
            _training(Path(scratch), repeats)


def cli(arguments: list[str], program: str) -> int:
    tyro.cli(main, args=arguments, prog=program)
    return 0
