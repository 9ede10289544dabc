"""Capturing a function as a CUDA graph."""

import gc
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from phys2real.sim.cuda_graphs.trace import default_generator


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def on_capture_stream(device: torch.device) -> Iterator[None]:
    """Run the block on the stream that graphs are captured on, in order with all other work. CUDA's own cannot be."""
    torch.cuda.synchronize(device)
    with torch.cuda.stream(_capture_stream(device)):
        yield
    torch.cuda.synchronize(device)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Collecting an earlier graph, or a Warp array, would free memory on the device, which ends a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def capture(
    function: Callable[[], Any], generators: Collection[torch.Generator], device: torch.device
) -> Callable[[], Any]:
    """A function that launches all of the given one's kernels at once. Capturing them runs none.

    It returns the function's result, in memory that its next call overwrites. The function must have run on the
    capture stream before, so that every library has set itself up.
    """
    graph = torch.cuda.CUDAGraph()
    states = {generator: generator.clone_state() for generator in {*generators, default_generator(device)}}
    try:
        with on_capture_stream(device), _collector_paused():
            # A generator's first graph gives it tensors, which later ones must be able to write in any mode.
            with torch.inference_mode(False):
                for generator in generators:
                    graph.register_generator_state(generator)
                graph.capture_begin(capture_error_mode="thread_local")  # NCCL's own thread goes on calling CUDA
            try:
                outputs = function()
            finally:
                graph.capture_end()
    except RuntimeError:
        for generator, state in states.items():  # after a failed capture, they would refuse to draw
            generator.graphsafe_set_state(state)
        raise

    def replay() -> Any:
        graph.replay()
        return outputs

    return replay
