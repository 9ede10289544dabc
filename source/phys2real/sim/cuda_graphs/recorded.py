"""A function of tensors that is recorded once and then replayed, if the replay proves to do the same."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from phys2real.core.plugins import describe, watching_prints
from phys2real.core.terminal import note
from phys2real.sim.cuda_graphs import cpu, cuda
from phys2real.sim.cuda_graphs.trace import Trace, tensors_in

EAGER_VARIABLE = "PHYS2REAL_EAGER"
"""With this environment variable set, nothing is recorded."""
WARM_UP_CALLS = 2
"""These load kernels and make optimisers' buffers. Arguments that change at every call never get past them."""
CHECKED_CALLS = 3
STARTING_CALLS = WARM_UP_CALLS + 1 + CHECKED_CALLS
"""The calls that run the function's Python. Each later one is a replay."""


class Recorded[**Parameters, Result]:
    """Called like its function. On CUDA a call becomes one graph launch, and on the CPU a list of bare operators.

    The function may change tensors in place and draw random numbers. But its Python runs in the first few calls only,
    so it must keep all of its state in tensors that it never replaces. If an argument other than a tensor changes, or
    a tensor's shape, it is recorded anew.

    A function that waits for the device, prints from a user's code, cannot be captured, or whose replay differs from
    it, goes on running eagerly, and a note says why.
    """

    def __init__(self, function: Callable[Parameters, Result], name: str, device: torch.device | str) -> None:
        """`name`, such as "the planar step", is for that note."""
        self.name = name
        self.problem: str | None = f"{EAGER_VARIABLE} is set" if os.environ.get(EAGER_VARIABLE) else None
        """Why it runs eagerly, if it does."""
        self._function = function
        self._device = torch.empty(0, device=device).device  # with its index
        self._signature: Any = None
        self._calls = 0
        self._inputs: list[Tensor] = []
        self._written: list[Tensor] = []
        self._generators: list[torch.Generator] = []
        self._replay: Callable[[], Any] = tuple

    @property
    def is_replaying(self) -> bool:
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
            with torch.inference_mode(False):  # so that they can take part in a backward pass
                own = [leaf.detach().clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            self._inputs = tensors_in(own)
            own_args, own_kwargs = tree_unflatten(own, structure)
            return self._record(partial(self._function, *own_args, **own_kwargs))
        if self._calls <= STARTING_CALLS:
            return self._check(partial(self._function, *args, **kwargs), tensors_in(leaves))
        return self._replayed(tensors_in(leaves))

    def _replayed(self, arguments: list[Tensor]) -> Any:
        with torch.inference_mode():
            for own, given in zip(self._inputs, arguments, strict=True):
                own.copy_(given)
            outputs = self._replay()
        return tree_map_only(Tensor, Tensor.clone, outputs)

    def _record(self, function: Callable[[], Result]) -> Result:
        """Run the function once, and make its replay."""
        on_cuda = self._device.type == "cuda"
        printed: list[str] = []
        with (
            cuda.on_capture_stream(self._device) if on_cuda else nullcontext(),
            watching_prints(printed.append),
            Trace().watching() as trace,
        ):
            outputs = function()
        self._written = list({_place(tensor): tensor for tensor in trace.written}.values())
        self._generators = list(trace.generators)
        if printed:
            self._give_up("one of your terms prints, which a replay would not do")
        elif trace.waits:
            self._give_up(f"it calls {trace.waits[0]}, for which a GPU would have to wait")
        else:
            with self._giving_up_on_errors():
                if on_cuda:
                    self._replay = cuda.capture(function, self._generators, self._device)
                else:
                    self._replay = cpu.replay_of(trace, outputs)
        return tree_map_only(Tensor, Tensor.clone, outputs)  # they may be views of the inputs

    def _check(self, function: Callable[[], Result], arguments: list[Tensor]) -> Result:
        """Replay, undo that, run the function itself, and compare what each returned and left behind."""
        with torch.inference_mode():
            before = [tensor.clone() for tensor in self._written]
            random_states = [generator.get_state() for generator in self._generators]
            with self._giving_up_on_errors():
                replayed = tensors_in(self._replayed(arguments)) + [tensor.clone() for tensor in self._written]
            for tensor, values in zip(self._written, before, strict=True):
                if not torch.equal(tensor, values):  # what a kernel only reads may not be writable
                    tensor.copy_(values)
            for generator, state in zip(self._generators, random_states, strict=True):
                generator.set_state(state)

        outputs = function()
        if self.problem is None and not _agree(replayed, tensors_in(outputs) + self._written):
            self._give_up("its replay gave other values")
        return outputs

    @contextmanager
    def _giving_up_on_errors(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._give_up(f"it could not be recorded ({describe(error)})")

    def _give_up(self, problem: str) -> None:
        self.problem = problem
        self._replay = tuple
        _say_once(f"Running {self.name} eagerly, which is slower: {problem}.")


@cache
def _say_once(message: str) -> None:
    """Each phase of a run records the same functions again."""
    note(message)


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _agree(replayed: list[Tensor], eager: list[Tensor]) -> bool:
    """Whether two lists of tensors are equal within rounding, as a GPU may add up in any order."""
    if [tensor.shape for tensor in replayed] != [tensor.shape for tensor in eager]:
        return False
    return all(map(partial(torch.allclose, rtol=1e-4, atol=1e-6, equal_nan=True), replayed, eager))
