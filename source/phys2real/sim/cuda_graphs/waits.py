"""Which torch calls make the host wait for a GPU. A CUDA graph can hold none of them.

The rules read only the call, so they give the same answer on the CPU.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

_aten = torch.ops.aten
_HOST_TRANSFERS = {Tensor.cpu, Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.new_tensor, torch.tensor}
_INDEXING = {_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_}
_CHECKING_ON_THE_HOST = {_aten._linalg_check_errors, _aten._linalg_svd, _aten._linalg_eigh, _aten.isin}
_SAMPLING_WITH_CHECKED_DEVIATIONS = {_aten.normal.Tensor_Tensor, _aten.normal.float_Tensor}


def function_waits(function: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    """Whether a function of torch's Python interface moves values between the host and the device."""
    if function in (torch.as_tensor, torch.asarray):
        return not isinstance(args[0], Tensor)
    if function is Tensor.__setitem__:
        _, index, value = args
        return _holds(index, list) or (_holds(index, Tensor) and not isinstance(value, Tensor))
    if function is Tensor.__getitem__:
        return _holds(args[1], list)
    return function in _HOST_TRANSFERS


def operator_waits(operator: OpOverload, args: tuple[Any, ...]) -> bool:
    """Whether an ATen operator reads values back: to return them, to check them, or to size its result."""
    if operator.overloadpacket in _INDEXING:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    if operator.overloadpacket in _CHECKING_ON_THE_HOST or operator in _SAMPLING_WITH_CHECKED_DEVIATIONS:
        return True
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags


def _holds(index: Any, kind: type) -> bool:
    """Whether an index, or its part for any dimension, is of this type."""
    return any(isinstance(part, kind) for part in (index if isinstance(index, tuple) else (index,)))
