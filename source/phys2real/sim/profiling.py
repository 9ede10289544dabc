"""Counting the kernel launches and host synchronisations that a piece of work causes.

With tensors as small as ours, a GPU's time depends on these counts and hardly on the batch size. They are the same on
the CPU as on a GPU, so the tests guard them, and `scripts/check_gpu` reports them.
"""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
import warp as wp
from torch.utils._python_dispatch import _disable_current_modes

from phys2real.sim import cuda_graphs
from phys2real.sim.tracing import OperatorTrace


def wall_time(device: str) -> float:
    """The clock [s], read once the device has finished its work."""
    if device != "cpu":
        torch.cuda.synchronize()
    return time.perf_counter()


@dataclass
class LaunchCounts:
    """What a block of code asked of the device."""

    operators: int = 0
    """torch operators outside graphs. Views are not counted, because they launch nothing."""
    kernels: int = 0
    """Warp launches, copies and fills outside graphs."""
    graphs: int = 0
    """Graph launches. On the CPU, a replay counts as one."""
    waits: list[str] = field(default_factory=list)
    """For each synchronisation with the device: the module that caused it, and the call."""

    @property
    def launches(self) -> int:
        """Launches of every kind."""
        return self.operators + self.kernels + self.graphs

    @property
    def our_waits(self) -> list[str]:
        """The synchronisations that Phys2Real caused, as opposed to a library."""
        return [wait for wait in self.waits if wait.partition(".")[0] in ("phys2real", "phys2real_tasks")]


class LaunchCounter:
    """Enter it before the work is set up, so that it sees each graph captured. Then `count` any part of the work."""

    def __init__(self) -> None:
        self._counts = LaunchCounts()
        self._depth = 0
        self._earlier_fallbacks = len(cuda_graphs.fallbacks)
        self._patches = ExitStack()

    def __enter__(self) -> "LaunchCounter":
        for name in ("replay_on_cpu", "capture_cuda_graph"):
            self._patch(cuda_graphs, name, self._counting_replays(getattr(cuda_graphs, name)))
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
        return self

    def __exit__(self, *exception: object) -> None:
        self._patches.close()

    @property
    def fallen_back(self) -> list[str]:
        """A message for each function that has fallen back to eager execution since the counter was made."""
        return cuda_graphs.fallbacks[self._earlier_fallbacks :]

    @contextmanager
    def count(self) -> Iterator[LaunchCounts]:
        """Count what the block does in this thread. The counts are complete once the block has ended."""
        trace = OperatorTrace()
        trace.waits = _WaitsByCaller()
        counts = LaunchCounts(waits=trace.waits)
        self._counts = counts
        with trace.watching():
            yield counts
        self._counts = LaunchCounts()
        counts.operators = sum(isinstance(call.function, torch._ops.OpOverload) for call in trace.calls)

    def _patch(self, owner: Any, name: str, replacement: Any) -> None:
        self._patches.enter_context(patch.object(owner, name, replacement))

    def _counting_replays(self, make_replay: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: self._counted(make_replay(*args), "graphs")

    def _counted(self, function: Callable[..., Any], kind: str) -> Callable[..., Any]:
        """The function, counted as one launch of this kind whatever it calls in turn."""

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


class _WaitsByCaller(list[str]):
    """Prefixes each entry with the innermost module on the stack that is neither an array library nor the tracer."""

    def append(self, name: str) -> None:
        frame: FrameType | None = sys._getframe()
        while frame is not None and _is_plumbing(frame.f_globals["__name__"]):
            frame = frame.f_back
        super().append(f"{frame.f_globals['__name__'] if frame else ''}: {name}")


def _is_plumbing(module: str) -> bool:
    is_array_library = module.partition(".")[0] in ("torch", "warp", "tensordict", "numpy")
    return is_array_library or module in (__name__, OperatorTrace.__module__)
