"""Replaying a trace on the CPU, as a CUDA graph does on a GPU: the same calls on the same memory, with no Python."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from inspect import isbuiltin
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from phys2real.geometry.lanes import prepared_launch
from phys2real.sim.cuda_graphs.trace import Call, Temporary, Trace

_aten = torch.ops.aten
_ALLOCATIONS = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}
_COPIES = {_aten.clone, _aten._to_copy}
_OPTIONS_OF_ALLOCATION = {"dtype", "layout", "device", "pin_memory"}


def replay_of(trace: Trace, outputs: Any) -> Callable[[], Any]:
    """A function that repeats the traced calls, and returns `outputs` in memory that its next call overwrites."""
    outputs = trace.stand_ins(outputs)
    memory = _share_memory(trace, outputs)

    def placed(tensor: Temporary) -> Tensor:
        return memory[tensor.buffer].view(tensor.dtype).as_strided(tensor.shape, tensor.strides, tensor.offset)

    calls = [call for call in trace.calls if getattr(call.function, "overloadpacket", None) not in _ALLOCATIONS]
    steps = [_step(call) for call in tree_map_only(Temporary, placed, calls)]
    outputs = tree_map_only(Temporary, placed, outputs)

    def replay() -> Any:
        for step in steps:
            step()
        return outputs

    return replay


def _share_memory(trace: Trace, outputs: Any) -> list[Tensor]:
    """Bytes for each of the trace's buffers. A buffer takes over those that were freed last, and are still cached."""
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


def _step(call: Call) -> Callable[[], Any]:
    """The call, writing its results into the tensors that stand ready for them."""
    operator, args, kwargs, _ = call
    results: list[Any] = call.results
    if not isinstance(operator, OpOverload):
        return prepared_launch(*args).launch
    if operator.overloadpacket in _COPIES:
        return partial(results[0].copy_, args[0])
    args = _with_numbers_as_tensors(operator, args)
    if not results:
        return partial(operator, *args, **kwargs)
    if (writing := _writing_variant(operator)) is None:
        return lambda: torch._foreach_copy_(results, tree_leaves(operator(*args, **kwargs)))

    parameters = writing._schema.arguments
    options = {parameter.name: kwargs[parameter.name] for parameter in parameters if parameter.name in kwargs}
    targets = dict(zip((parameter.name for parameter in parameters if parameter.is_out), results, strict=True))
    # torch's own function of that name parses its arguments in half the time.
    function = getattr(torch, operator.overloadpacket.__name__, None)
    return partial(function if isbuiltin(function) and "out" in targets else writing, *args, **options, **targets)


def _with_numbers_as_tensors(operator: OpOverload, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """torch would convert the 2 of `x * 2` at every call, which takes longer than the product."""
    if not (args and isinstance(args[0], Tensor) and args[0].dtype == torch.float32):
        return args
    return tuple(
        args[0].new_tensor(value) if isinstance(value, int | float) and str(parameter.type) == "Tensor" else value
        for value, parameter in zip(args, operator._schema.arguments, strict=False)
    )


@cache
def _writing_variant(operator: OpOverload) -> OpOverload | None:
    """The overload that takes `out` tensors in place of allocating, if there is one for these results."""

    def signature(overload: OpOverload) -> list[tuple[str, str]]:
        parameters = (each for each in overload._schema.arguments if not each.is_out)
        return [(each.name, str(each.type)) for each in parameters if each.name not in _OPTIONS_OF_ALLOCATION]

    if any(str(result.type) != "Tensor" for result in operator._schema.returns):
        return None
    for name in operator.overloadpacket.overloads():
        overload = getattr(operator.overloadpacket, name)
        writes_directly = torch.Tag.generated not in overload.tags and any(p.is_out for p in overload._schema.arguments)
        if writes_directly and signature(overload) == signature(operator):
            return overload
    return None
