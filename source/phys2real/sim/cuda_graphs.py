"""CUDA graph capture, with a check against eager execution and a fallback to it.

Our tensors are small, so a GPU would spend most of its time waiting for Python. The planar step, the policy, each
mini-batch's update, and Isaac Lab's terms, action and resets are therefore each wrapped in `Graphed`, which captures
the function once and then replays it. On the CPU the same wrapper replays a list of operators (see `tracing`), which
saves the Python, autograd and allocations, and lets the tests exercise the same code without a GPU.

`torch.compile` is not used: it needs a C++ compiler, and adds 20 s or more to the start of each process.
"""

import gc
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from phys2real.core.plugins import describe, watching_prints
from phys2real.core.terminal import note
from phys2real.sim.tracing import OperatorTrace, default_generator, replay_on_cpu, tensors_in

EAGER_VARIABLE = "PHYS2REAL_EAGER"
"""Set this environment variable to turn capture off, for example to debug a term."""
WARM_UP_CALLS = 2
"""Eager calls before the capture. They load kernels and allocate the optimisers' state."""
CHECKED_CALLS = 3
"""Calls after the capture in which the replay is compared with eager execution."""
STARTING_CALLS = WARM_UP_CALLS + 1 + CHECKED_CALLS
"""The calls that run the function's Python. Every later call is only a replay."""

fallbacks: list[str] = []
"""A message for each function in this process that has fallen back to eager execution."""


class Graphed[**Parameters, Result]:
    """A function of tensors that is captured once and then replayed. Call it as you would call the function.

    The function may change tensors in place and draw random numbers. Its Python runs only in the first few calls, so
    it must keep all of its state in tensors that it never replaces. It is captured again if a tensor argument changes
    shape, or any other argument changes value.

    It falls back to eager execution, with a note that says why, if it synchronises with the device, prints from a
    user's code, cannot be captured, or gives other values when it is replayed.
    """

    def __init__(self, function: Callable[Parameters, Result], name: str, device: torch.device | str) -> None:
        """Wrap a function.

        Args:
            function: The function to capture.
            name: What the note about a fallback calls it, such as "the planar step".
            device: The device of its tensors.
        """
        self.name = name
        self.problem: str | None = f"{EAGER_VARIABLE} is set" if os.environ.get(EAGER_VARIABLE) else None
        """Why the function runs eagerly, if it does."""
        self._function = function
        self._device = torch.empty(0, device=device).device  # turns "cuda" into "cuda:0"
        self._signature: Any = None
        self._calls = 0
        self._inputs: list[Tensor] = []
        self._written: list[Tensor] = []
        self._generators: list[torch.Generator] = []
        self._replay: Callable[[], Any] = tuple

    @property
    def is_replaying(self) -> bool:
        """Whether the next call with the same signature is only a replay."""
        return self.problem is None and self._calls >= STARTING_CALLS

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if self.problem is not None:
            return self._function(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        signature = structure, [(leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        if signature != self._signature:
            self._signature = signature
            self._calls = 0
        self._calls += 1

        if self._calls <= WARM_UP_CALLS:
            return self._function(*args, **kwargs)
        if self._calls == WARM_UP_CALLS + 1:
            with torch.inference_mode(False):  # the static inputs may take part in a backward pass
                static = [leaf.detach().clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            self._inputs = tensors_in(static)
            static_args, static_kwargs = tree_unflatten(static, structure)
            return self._capture(partial(self._function, *static_args, **static_kwargs))
        if self._calls <= STARTING_CALLS:
            return self._check(partial(self._function, *args, **kwargs), tensors_in(leaves))
        return self._replay_with(tensors_in(leaves))

    def _replay_with(self, arguments: list[Tensor]) -> Any:
        with torch.inference_mode():
            for static, given in zip(self._inputs, arguments, strict=True):
                static.copy_(given)
            outputs = self._replay()
        return tree_map_only(Tensor, Tensor.clone, outputs)

    def _capture(self, function: Callable[[], Result]) -> Result:
        """Run the function once under a trace, and build its replay unless the trace shows a reason not to."""
        on_cuda = self._device.type == "cuda"
        printed: list[str] = []
        with (
            _on_capture_stream(self._device) if on_cuda else nullcontext(),
            watching_prints(printed.append),
            OperatorTrace().watching() as trace,
        ):
            outputs = function()
        self._written = list({(each.data_ptr(), each.shape, each.stride()): each for each in trace.written}.values())
        self._generators = list(trace.generators)
        if printed:
            self._fall_back("one of your terms prints, which a replay would not do")
        elif trace.waits:
            self._fall_back(f"it calls {trace.waits[0]}, for which a GPU would have to wait")
        else:
            with self._falling_back_on_errors():
                if on_cuda:
                    self._replay = capture_cuda_graph(function, self._generators, self._device)
                else:
                    self._replay = replay_on_cpu(trace, outputs)
        return tree_map_only(Tensor, Tensor.clone, outputs)  # the outputs may be views of the static inputs

    def _check(self, function: Callable[[], Result], arguments: list[Tensor]) -> Result:
        """Replay, undo the replay, run the function eagerly, and compare what the two returned and wrote."""
        with torch.inference_mode():
            before = [tensor.clone() for tensor in self._written]
            random_states = [generator.get_state() for generator in self._generators]
            with self._falling_back_on_errors():
                replayed = tensors_in(self._replay_with(arguments)) + [tensor.clone() for tensor in self._written]
            for tensor, values in zip(self._written, before, strict=True):
                if not torch.equal(tensor, values):  # a tensor that a Warp kernel only reads may not be writable
                    tensor.copy_(values)
            for generator, state in zip(self._generators, random_states, strict=True):
                generator.set_state(state)

        outputs = function()
        if self.problem is None and not _all_close(replayed, tensors_in(outputs) + self._written):
            self._fall_back("its replay gave other values")
        return outputs

    @contextmanager
    def _falling_back_on_errors(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._fall_back(f"it could not be captured as a graph ({describe(error)})")

    def _fall_back(self, problem: str) -> None:
        self.problem = problem
        self._replay = tuple
        message = f"Running {self.name} eagerly, which is slower: {problem}."
        if message not in fallbacks:  # each training phase captures the same functions again
            note(message)
        fallbacks.append(message)


def _all_close(replayed: list[Tensor], eager: list[Tensor]) -> bool:
    """Whether two lists of tensors are equal within rounding, since a GPU may sum in any order."""
    if [tensor.shape for tensor in replayed] != [tensor.shape for tensor in eager]:
        return False
    return all(map(partial(torch.allclose, rtol=1e-4, atol=1e-6, equal_nan=True), replayed, eager))


def capture_cuda_graph(
    function: Callable[[], Any], generators: Collection[torch.Generator], device: torch.device
) -> Callable[[], Any]:
    """Capture a function's kernels as one CUDA graph. The capture itself runs none of them.

    Args:
        function: It must have run on the capture stream before, so that every library has initialised itself.
        generators: The generators from which it draws random numbers.
        device: The GPU.

    Returns:
        A function that launches the graph. It returns the result, in memory that its next call overwrites.
    """
    graph = torch.cuda.CUDAGraph()
    states = {generator: generator.clone_state() for generator in {*generators, default_generator(device)}}
    try:
        with _on_capture_stream(device), _garbage_collector_paused():
            # A generator's first graph allocates its state tensors, which later graphs must be able to write.
            with torch.inference_mode(False):
                for generator in generators:
                    graph.register_generator_state(generator)
                graph.capture_begin(capture_error_mode="thread_local")  # NCCL's own thread goes on calling CUDA
            try:
                outputs = function()
            finally:
                graph.capture_end()
    except RuntimeError:
        for generator, state in states.items():  # a failed capture leaves the generators unusable
            generator.graphsafe_set_state(state)
        raise

    def replay() -> Any:
        graph.replay()
        return outputs

    return replay


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """CUDA cannot capture on its default stream."""
    return torch.cuda.Stream(device)


@contextmanager
def _on_capture_stream(device: torch.device) -> Iterator[None]:
    """Run the block on the capture stream, after all earlier work and before all later work."""
    torch.cuda.synchronize(device)
    with torch.cuda.stream(_capture_stream(device)):
        yield
    torch.cuda.synchronize(device)


@contextmanager
def _garbage_collector_paused() -> Iterator[None]:
    """Collecting an earlier graph or a Warp array frees device memory, which would abort a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
