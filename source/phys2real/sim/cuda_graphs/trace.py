"""Watching what code asks of the device: torch's operators, and the launches of this package's Warp kernels."""

import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from phys2real.core.plugins import users_line
from phys2real.geometry.lanes import launch
from phys2real.sim.cuda_graphs.waits import function_waits, operator_waits


@dataclass(frozen=True)
class Temporary:
    """A tensor whose memory was allocated within the trace. It stands in for that tensor, so as not to keep it."""

    buffer: int
    """An index into `Trace.buffer_bytes`."""
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Call(NamedTuple):
    """One operator or launch. Each tensor among its arguments is a `Temporary`, or one that was there before."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Temporary]
    """The tensors that it allocated."""


class Trace:
    """What was called within `watching`, by this thread. Views are left out, as they ask nothing of the device."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.waits: list[str] = []
        """The name of each call that would have waited for a GPU, with the user's line that made it."""
        self.buffer_bytes: list[int] = []
        self.written: list[Tensor] = []
        """The tensors from before the trace that it may have changed."""
        self.generators: set[torch.Generator] = set()
        """Those that it drew random numbers from."""
        self._buffers: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()

    @contextmanager
    def watching(self) -> Iterator["Trace"]:
        with _FunctionWatcher(self), _OperatorWatcher(self):
            yield self

    def stand_ins(self, values: Any) -> Any:
        """Nested values, with a `Temporary` for each tensor that was allocated within the trace."""
        return tree_map_only(Tensor, self._stand_in, values)

    def add(self, function: Callable[..., Any], args: Any, kwargs: Any, written: Any, result: Any) -> None:
        """Note a call that has returned `result`, and may have changed the tensors among `written`."""
        known = {tensor.untyped_storage() for tensor in tensors_in((args, kwargs))}
        allocated = [tensor for tensor in tensors_in(result) if tensor.untyped_storage() not in known]
        changed = [self._stand_in(tensor) for tensor in tensors_in(written)]
        if not (allocated or changed):
            return
        for tensor in allocated:
            self._buffers[tensor.untyped_storage()] = len(self.buffer_bytes)
            self.buffer_bytes.append(tensor.untyped_storage().nbytes())
        self.written += [tensor for tensor in changed if isinstance(tensor, Tensor)]
        self.calls.append(Call(function, *self.stand_ins((args, kwargs, allocated))))

    def add_wait(self, name: str) -> None:
        self.waits.append(f"`{name}`{users_line(traceback.extract_stack())}")

    def _stand_in(self, tensor: Tensor) -> Tensor | Temporary:
        buffer = self._buffers.get(tensor.untyped_storage())
        if buffer is None:
            return tensor.detach()
        return Temporary(buffer, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def tensors_in(values: Any) -> list[Tensor]:
    """The tensors among nested tuples, lists and dicts."""
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


class _FunctionWatcher(TorchFunctionMode):
    """Sees what never reaches ATen: Warp's launches, and conversions to and from Python or NumPy."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function_waits(function, args):
            self._trace.add_wait(function.__name__)
        result = function(*args, **(kwargs or {}))
        if function is launch:
            self._trace.add(launch, args, {}, written=args, result=None)
        return result


class _OperatorWatcher(TorchDispatchMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds

    def __torch_dispatch__(self, operator: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_composite(operator):
            with self:  # in inference mode, such as `linear` arrive whole
                return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        result = operator(*args, **kwargs)
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            with torch._C.DisableTorchFunction():
                self._note(operator, args, kwargs, result)
        return result

    def _note(self, operator: OpOverload, args: Any, kwargs: Any, result: Any) -> None:
        if operator_waits(operator, args):
            self._trace.add_wait(operator.overloadpacket.__name__.replace("_local_scalar_dense", "item"))
        if torch.Tag.nondeterministic_seeded in operator.tags:
            self._trace.generators.add(kwargs.get("generator") or default_generator(tensors_in(result)[0].device))
        parameters = operator._schema.arguments
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        written = [given.get(parameter.name) for parameter in parameters if parameter.is_write]
        self._trace.add(operator, args, kwargs, written, result)


@cache
def _is_composite(operator: OpOverload) -> bool:
    """Whether the operator has no kernel of its own, and only calls others."""
    has_kernel_for = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return has_kernel_for("CompositeImplicitAutograd") and not has_kernel_for("CPU")


def default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
