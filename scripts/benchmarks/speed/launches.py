"""Counting what a piece of work asks of the device. The counts are the same on the CPU as on a GPU."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
import warp as wp
from torch.utils._python_dispatch import _disable_current_modes

from phys2real.sim.cuda_graphs import cpu, cuda
from phys2real.sim.cuda_graphs.recorded import Recorded
from phys2real.sim.cuda_graphs.trace import Trace

OUR_PACKAGES = ("phys2real", "phys2real_tasks")
_LIBRARIES_OF_ARRAYS = ("torch", "warp", "tensordict", "numpy")


@dataclass
class Counts:
    operators: int = 0
    """torch's, outside graphs. Views are not counted, as they launch nothing."""
    kernels: int = 0
    """Warp's launches, copies and fills, outside graphs."""
    graphs: int = 0
    """Launches of a graph. On the CPU, the replay of a recording stands for one."""
    waits: list[str] = field(default_factory=list)
    """For each wait for the device, the module that asked for it."""

    @property
    def launches(self) -> int:
        return self.operators + self.kernels + self.graphs

    @property
    def our_waits(self) -> list[str]:
        return [module for module in self.waits if module.partition(".")[0] in OUR_PACKAGES]


class _WaitsByCaller(list[str]):
    def append(self, name: str) -> None:
        super().append(f"{_caller()}: {name}")


def _caller() -> str:
    """The innermost module on the stack that is neither a library of arrays nor a part of the counting."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = frame.f_globals["__name__"]
        if module.partition(".")[0] not in _LIBRARIES_OF_ARRAYS and module not in (__name__, Trace.__module__):
            return module
        frame = frame.f_back
    return ""


class Counter:
    """Open it before the work is set up, so that it knows every recording. Then `count` any part of that work."""

    def __init__(self) -> None:
        self._counts = Counts()
        self._depth = 0
        self.fallen_back: list[str] = []
        """The name of each recording that was given up, and why."""
        self._patches = ExitStack()

    def __enter__(self) -> "Counter":
        for backend, maker in ((cpu, "replay_of"), (cuda, "capture")):
            self._patch(backend, maker, self._counting_replays(getattr(backend, maker)))
        self._patch(wp, "capture_launch", self._counted(wp.capture_launch, "graphs"))
        launchers = (wp, "launch"), (wp, "launch_tiled"), (wp.Launch, "launch"), (wp, "copy"), (wp, "clone")
        fillers = (wp, "zeros"), (wp.array, "zero_"), (wp.array, "fill_"), (wp.array, "assign")
        for owner, name in launchers + fillers:
            self._patch(owner, name, self._counted(getattr(owner, name), "kernels"))
        to_numpy = wp.array.numpy

        def read_back(array: wp.array, *args: Any, **kwargs: Any) -> Any:
            self._counts.waits.append("numpy")
            return to_numpy(array, *args, **kwargs)

        self._patch(wp.array, "numpy", read_back)
        give_up = Recorded._give_up

        def note_giving_up(recorded: Recorded[..., Any], problem: str) -> None:
            self.fallen_back.append(f"{recorded.name}: {problem}")
            give_up(recorded, problem)

        self._patch(Recorded, "_give_up", note_giving_up)
        return self

    def __exit__(self, *exception: object) -> None:
        self._patches.close()

    @contextmanager
    def count(self) -> Iterator[Counts]:
        """The counts of the block, in this thread. They are complete once it has ended."""
        trace = Trace()
        trace.waits = _WaitsByCaller()
        counts = Counts(waits=trace.waits)
        self._counts = counts
        with trace.watching():
            yield counts
        self._counts = Counts()
        counts.operators = sum(isinstance(call.function, torch._ops.OpOverload) for call in trace.calls)

    def _patch(self, owner: Any, name: str, replacement: Any) -> None:
        self._patches.enter_context(patch.object(owner, name, replacement))

    def _counting_replays(self, make_replay: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: self._counted(make_replay(*args), "graphs")

    def _counted(self, function: Callable[..., Any], kind: str) -> Callable[..., Any]:
        """The function, counted once for all that it does."""

        def counted(*args: Any, **kwargs: Any) -> Any:
            if not self._depth and not kwargs.get("record_cmd"):
                setattr(self._counts, kind, getattr(self._counts, kind) + 1)
            self._depth += 1
            try:
                with _disable_current_modes(), torch._C.DisableTorchFunction():
                    return function(*args, **kwargs)
            finally:
                self._depth -= 1

        return counted
