"""The demo, and replaying trials in a browser or into a video."""

import os
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from phys2real.core.errors import InputError
from phys2real.core.processes import start_warp_quietly
from phys2real.core.terminal import Progress, note
from phys2real.core.text import printable
from phys2real.objects.model import find_object, load_object
from phys2real.runs.compatibility import require_pushable_in_task
from phys2real.runs.run import Run
from phys2real.viewer.replays import Replay, read_replays
from phys2real.viewer.serving import Address, serving


def demo(objects: Sequence[str | os.PathLike[str]], address: Address, push_anyway: bool = False) -> None:
    """Serve the demo until Ctrl-C. `objects` are folders or built-in names, which are listed before the stock ones.

    One that the rod would miss, hit with the wrist or tip over is refused, as is such an upload, unless `push_anyway`.
    """
    from phys2real.viewer.demo_objects import DemoObject, stock_objects
    from phys2real.viewer.demo_page import DemoPage

    address.require_usable()
    folders = [find_object(os.fspath(each)) for each in objects]
    run = Run.open("any")
    if not push_anyway:
        for folder in folders:
            require_pushable_in_task(run.with_object(folder))
    own = {
        printable(folder.resolve().name): DemoObject(load_object(folder), folder, os.fspath(given))
        for given, folder in zip(objects, folders, strict=True)
    }
    choices = own | {name: choice for name, choice in stock_objects().items() if name not in own}
    start_warp_quietly()
    with (
        tempfile.TemporaryDirectory(prefix="phys2real-", ignore_cleanup_errors=True) as scratch,
        serving(address, "Phys2Real demo") as server,
    ):
        page = DemoPage(server, run, choices, Path(scratch), push_anyway)
        address.announce(server.get_port())
        note("Ctrl-C ends the demo.")
        page.run()


def view(folder: Path, address: Address) -> None:
    """Serve the trials of a folder from `eval` or `deploy` until Ctrl-C."""
    from phys2real.viewer.replay_page import ReplayPage

    address.require_usable()
    replays = read_replays(folder)
    with serving(address, "Phys2Real replay") as server:
        page = ReplayPage(server, replays)
        address.announce(server.get_port())
        note(f"{page.summary} Ctrl-C ends the replay.")
        page.run()


def require_film(video: Path, out: str | Path | None) -> None:
    """Refuse now a video that could not be written once the trials, whose folder is `out`, are over."""
    from phys2real.viewer.video import require_video

    if out is not None and Path(out).resolve() == video.resolve():
        raise InputError("--video and --out are the same path. Give each its own.")
    require_video(video)


def film(folder: Path, video: Path, numbers: Sequence[int] = ()) -> None:
    """Write a video of the trials that have these `numbers` in the viewer's list.

    By default it shows an evaluation's methods on one trial of its first case, or a deployment's first listed trial.
    """
    from phys2real.viewer.video import MOST_PANELS, Panel, require_video, write_video

    replays = read_replays(folder)
    trials = replays.trials
    if len(numbers) > MOST_PANELS or not all(1 <= number <= len(trials) for number in numbers):
        raise InputError(f"--trials takes up to {MOST_PANELS} numbers from 1 to {len(trials)}, as the page lists them.")
    require_video(video)
    chosen: list[Replay] = [trials[number - 1] for number in numbers] or replays.compared[:MOST_PANELS] or trials[:1]
    panels = [Panel(trial.title, trial.scenery, trial.episode()) for trial in chosen]
    with Progress() as progress:
        label = "Simulated" if replays.is_simulated else "Drawn from a real arm's log"
        write_video(video, panels, label, partial(progress.show, "video frames"))
