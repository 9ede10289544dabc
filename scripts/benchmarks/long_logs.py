"""Measure how the time and memory of `identify` grow with a log of one long episode, up to the size limit."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tyro

from phys2real.control.cases import choose_cases
from phys2real.core.logs.csv_reading import MAX_BYTES
from phys2real.evaluation.trials import run_trials, standard_trials
from phys2real.geometry.arrays import Array
from phys2real.runs.run import ConfiguredRun

ROWS_PER_STEP = 20
_HEADER = "t,object_x,object_y,object_yaw,pusher_x,pusher_y"


def planar_rows() -> Array:
    """The pose and the rod (n, 5) in a planar trial of the T-block, at 50 Hz, and then backwards to its start."""
    run = ConfiguredRun.open("tblock")
    case = choose_cases(run.obj)[0]
    trials = standard_trials(run, [case], episodes=1, seed=0)
    (batch,) = run_trials(run, [case], ["vlm"], trials, engine="planar", steps=30, seed=0, device="cpu")
    (episode,) = batch.episodes
    assert episode.true_pose is not None
    steps = np.column_stack([episode.true_pose[:, :2], np.unwrap(episode.true_pose[:, 2]), episode.rod])
    places = np.arange(0, len(steps) - 1, 1 / ROWS_PER_STEP)
    rows = np.column_stack([np.interp(places, np.arange(len(steps)), column) for column in steps.T])
    return np.concatenate([rows, rows[::-1]])


def write_log(path: Path, rows: Array, size: int) -> int:
    """Repeat the rows with fresh noise until the file has nearly `size` bytes. Returns how many it holds."""
    random = np.random.default_rng(0)
    count = 0
    with path.open("w") as file:
        print(_HEADER, file=file)
        while file.tell() < size - 100 * len(rows):
            t = 0.02 * (count + np.arange(len(rows)))
            noise = random.normal(size=rows.shape) * (0.0003, 0.0003, 0.003, 0, 0)
            np.savetxt(file, np.column_stack([t, rows + noise]), "%.6f", ",")
            count += len(rows)
    return count


def main(megabytes: tuple[int, ...] = (2, 20, MAX_BYTES // 10**6)) -> None:
    """Print the CPU time, with start-up, and the peak memory for a log of each size."""
    rows = planar_rows()
    for size in megabytes:
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder, "log.csv")
            count = write_log(log, rows, size * 10**6)
            command = [sys.executable, "-m", "phys2real", "identify", "tblock", str(log)]
            process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("identify failed.")
        seconds = usage.ru_utime + usage.ru_stime
        print(f"{size} MB, {count:,} rows: {seconds:.0f} CPU-s, {usage.ru_maxrss / 1e6:.2f} GB")


def cli(arguments: list[str], program: str) -> int:
    tyro.cli(main, args=arguments, prog=program)
    return 0
