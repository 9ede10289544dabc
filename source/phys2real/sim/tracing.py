"""Tracing the torch operators and Warp launches that a function makes, and replaying them on the CPU.

`OperatorTrace` records the calls, and notes each one that would make the host synchronise with a GPU. It judges that
from the call alone, so a test on the CPU finds what would break a CUDA graph capture. `replay_on_cpu` is the CPU's
counterpart of a CUDA graph: it repeats the traced calls on preallocated memory, without the function's Python.
"""

import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from inspect import isbuiltin
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from phys2real.core.plugins import users_line
from phys2real.geometry.lanes import launch, prepared_launch

_aten = torch.ops.aten
_HOST_TRANSFERS = {Tensor.cpu, Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.new_tensor, torch.tensor}
_INDEXING = {_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_}
_CHECKED_ON_THE_HOST = {_aten._linalg_check_errors, _aten._linalg_svd, _aten._linalg_eigh, _aten.isin}
_SAMPLING_WITH_CHECKED_STD = {_aten.normal.Tensor_Tensor, _aten.normal.float_Tensor}
_ALLOCATIONS = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}
_COPIES = {_aten.clone, _aten._to_copy}
_ALLOCATION_OPTIONS = {"dtype", "layout", "device", "pin_memory"}


def tensors_in(values: Any) -> list[Tensor]:
    """The tensors among nested tuples, lists and dicts."""
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def default_generator(device: torch.device) -> torch.Generator:
    """The random number generator that torch uses on this device when it is given none."""
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


@dataclass(frozen=True)
class Temporary:
    """A placeholder for a tensor that was allocated during the trace, so that the trace does not keep it alive."""

    buffer: int
    """An index into `OperatorTrace.buffer_bytes`."""
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class TracedCall(NamedTuple):
    """One operator or Warp launch. Each tensor argument is either a `Temporary` or older than the trace."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Temporary]
    """The tensors that the call allocated."""


class OperatorTrace:
    """The calls that this thread makes inside `watching`. Views are left out, because they launch no kernel."""

    def __init__(self) -> None:
        self.calls: list[TracedCall] = []
        self.waits: list[str] = []
        """The name of each call that would synchronise with a GPU, and the line of the user's code that made it."""
        self.buffer_bytes: list[int] = []
        """The size of each allocation, in order."""
        self.written: list[Tensor] = []
        """The tensors that existed before the trace and may have been changed by it."""
        self.generators: set[torch.Generator] = set()
        """The generators from which random numbers were drawn."""
        self._buffers: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()

    @contextmanager
    def watching(self) -> Iterator["OperatorTrace"]:
        """Trace the calls that the block makes."""
        with _FunctionWatcher(self), _OperatorWatcher(self):
            yield self

    def with_placeholders(self, values: Any) -> Any:
        """Nested values, with a `Temporary` in place of each tensor that was allocated during the trace."""
        return tree_map_only(Tensor, self._placeholder, values)

    def add(self, function: Callable[..., Any], args: Any, kwargs: Any, written: Any, result: Any) -> None:
        """Add a call that has returned. One that neither allocates nor writes a tensor is dropped.

        Args:
            function: The operator, or the function that launches a Warp kernel.
            args: Its positional arguments.
            kwargs: Its keyword arguments.
            written: Nested values that hold every tensor which the call may have changed in place.
            result: What it returned.
        """
        known = {tensor.untyped_storage() for tensor in tensors_in((args, kwargs))}
        allocated = [tensor for tensor in tensors_in(result) if tensor.untyped_storage() not in known]
        changed = [self._placeholder(tensor) for tensor in tensors_in(written)]
        if not (allocated or changed):
            return
        for tensor in allocated:
            self._buffers[tensor.untyped_storage()] = len(self.buffer_bytes)
            self.buffer_bytes.append(tensor.untyped_storage().nbytes())
        self.written += [tensor for tensor in changed if isinstance(tensor, Tensor)]
        self.calls.append(TracedCall(function, *self.with_placeholders((args, kwargs, allocated))))

    def add_wait(self, name: str) -> None:
        """Note that the call of this name synchronises with the device."""
        self.waits.append(f"`{name}`{users_line(traceback.extract_stack())}")

    def _placeholder(self, tensor: Tensor) -> Tensor | Temporary:
        buffer = self._buffers.get(tensor.untyped_storage())
        if buffer is None:
            return tensor.detach()
        return Temporary(buffer, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


class _FunctionWatcher(TorchFunctionMode):
    """Traces the calls that never reach ATen: Warp launches, and conversions to and from Python or NumPy."""

    def __init__(self, trace: OperatorTrace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _function_waits(function, args):
            self._trace.add_wait(function.__name__)
        result = function(*args, **(kwargs or {}))
        if function is launch:
            self._trace.add(launch, args, {}, written=args, result=None)
        return result


class _OperatorWatcher(TorchDispatchMode):
    """Traces ATen operators."""

    def __init__(self, trace: OperatorTrace) -> None:
        super().__init__()
        self._trace = trace

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, operator: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_composite(operator):
            with self:  # in inference mode, composite operators such as `linear` arrive undecomposed
                return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        result = operator(*args, **kwargs)
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            with torch._C.DisableTorchFunction():
                self._add(operator, args, kwargs, result)
        return result

    def _add(self, operator: OpOverload, args: Any, kwargs: Any, result: Any) -> None:
        if _operator_waits(operator, args):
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


def _function_waits(function: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    """Whether a function of torch's Python interface copies values between the host and the device."""
    if function in (torch.as_tensor, torch.asarray):
        return not isinstance(args[0], Tensor)
    if function is Tensor.__setitem__:
        _, index, value = args
        return _index_holds(index, list) or (_index_holds(index, Tensor) and not isinstance(value, Tensor))
    if function is Tensor.__getitem__:
        return _index_holds(args[1], list)
    return function in _HOST_TRANSFERS


def _operator_waits(operator: OpOverload, args: tuple[Any, ...]) -> bool:
    """Whether an ATen operator reads values back from the device: to return them, check them, or size its result."""
    if operator.overloadpacket in _INDEXING:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    if operator.overloadpacket in _CHECKED_ON_THE_HOST or operator in _SAMPLING_WITH_CHECKED_STD:
        return True
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags


def _index_holds(index: Any, kind: type) -> bool:
    """Whether an index is of this type along any dimension."""
    return any(isinstance(part, kind) for part in (index if isinstance(index, tuple) else (index,)))


def replay_on_cpu(trace: OperatorTrace, outputs: Any) -> Callable[[], Any]:
    """A function that repeats the traced calls. It returns `outputs`, in memory that its next call overwrites."""
    outputs = trace.with_placeholders(outputs)
    memory = _plan_memory(trace, outputs)

    def placed(tensor: Temporary) -> Tensor:
        return memory[tensor.buffer].view(tensor.dtype).as_strided(tensor.shape, tensor.strides, tensor.offset)

    calls = [call for call in trace.calls if getattr(call.function, "overloadpacket", None) not in _ALLOCATIONS]
    steps = [_in_place(call) for call in tree_map_only(Temporary, placed, calls)]
    outputs = tree_map_only(Temporary, placed, outputs)

    def replay() -> Any:
        for step in steps:
            step()
        return outputs

    return replay


def _plan_memory(trace: OperatorTrace, outputs: Any) -> list[Tensor]:
    """The bytes of each buffer. A buffer reuses the memory that was freed last, which is still in the CPU's cache."""
    last_use = {
        value.buffer: position
        for position, values in enumerate([*trace.calls, outputs])
        for value in tree_leaves(values)
        if isinstance(value, Temporary)
    }
    freed_after = defaultdict(list)
    for buffer, position in last_use.items():
        freed_after[position].append(buffer)

    memory: list[Tensor] = []
    spare: dict[int, list[Tensor]] = defaultdict(list)
    for position, call in enumerate(trace.calls):
        for result in call.results:
            size = trace.buffer_bytes[result.buffer]
            memory.append(spare[size].pop() if spare[size] else torch.empty(size, dtype=torch.uint8))
        for buffer in freed_after[position]:
            spare[len(memory[buffer])].append(memory[buffer])
    return memory


def _in_place(call: TracedCall) -> Callable[[], Any]:
    """The call as a function of no arguments, which writes its results into their preallocated tensors."""
    operator, args, kwargs, _ = call
    results: list[Any] = call.results
    if not isinstance(operator, OpOverload):
        return prepared_launch(*args).launch
    if operator.overloadpacket in _COPIES:
        return partial(results[0].copy_, args[0])
    args = _with_numbers_as_tensors(operator, args)
    if not results:
        return partial(operator, *args, **kwargs)
    if (variant := _out_variant(operator)) is None:
        return lambda: torch._foreach_copy_(results, tree_leaves(operator(*args, **kwargs)))

    parameters = variant._schema.arguments
    options = {parameter.name: kwargs[parameter.name] for parameter in parameters if parameter.name in kwargs}
    targets = dict(zip((parameter.name for parameter in parameters if parameter.is_out), results, strict=True))
    # The function of the same name in `torch` parses its arguments in half the time that the overload takes.
    function = getattr(torch, operator.overloadpacket.__name__, None)
    return partial(function if isbuiltin(function) and "out" in targets else variant, *args, **options, **targets)


def _with_numbers_as_tensors(operator: OpOverload, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Convert scalars once. torch converts the 2 of `x * 2` at every call, which takes longer than the product."""
    if not (args and isinstance(args[0], Tensor) and args[0].dtype == torch.float32):
        return args
    return tuple(
        args[0].new_tensor(value) if isinstance(value, int | float) and str(parameter.type) == "Tensor" else value
        for value, parameter in zip(args, operator._schema.arguments, strict=False)
    )


@cache
def _out_variant(operator: OpOverload) -> OpOverload | None:
    """The overload that writes into `out` tensors instead of allocating its results, if there is one."""

    def signature(overload: OpOverload) -> list[tuple[str, str]]:
        parameters = (each for each in overload._schema.arguments if not each.is_out)
        return [(each.name, str(each.type)) for each in parameters if each.name not in _ALLOCATION_OPTIONS]

    if any(str(result.type) != "Tensor" for result in operator._schema.returns):
        return None
    for name in operator.overloadpacket.overloads():
        overload = getattr(operator.overloadpacket, name)
        writes_directly = torch.Tag.generated not in overload.tags and any(p.is_out for p in overload._schema.arguments)
        if writes_directly and signature(overload) == signature(operator):
            return overload
    return None
