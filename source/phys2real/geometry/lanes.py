"""What the Warp kernels share: branch-free helpers, a memory layout for SIMD, and launching from torch.

On CUDA a thread serves one environment. On the CPU it serves a row of independent environments, its lanes. The compiler
turns a loop over lanes into vector instructions, which makes a kernel some eight times faster. It does so only for a
`while` loop with no branch and no `wp.vec2` in it.
"""

import math
from functools import cache
from typing import Any

import warp as wp

from phys2real.geometry.arrays import AnyArray, library

type Tensor = AnyArray
"""torch's tensor. torch is not imported, since the filter runs a kernel beside the arm."""

CPU_LANES = 32
CUDA_BLOCK = 64
"""Threads in a block. With Warp's 256, 16,384 environments would occupy only 64 of an H100's 132 multiprocessors."""
_CPU_FLAGS = "-march=native -vectorize-loops -ffp-contract=fast"
KERNEL_OPTIONS = {"enable_backward": False, "max_unroll": 0, "cpu_compiler_flags": _CPU_FLAGS}


@wp.func
def choose(condition: bool, chosen: float, other: float) -> float:
    """Select between two values without a branch. Called directly, `wp.where` would take their addresses.

    Args:
        condition: Which value to take.
        chosen: The result if it is true.
        other: The result if it is false.
    """
    return wp.where(condition, chosen, other)


@wp.func
def replace(condition: bool, new: float, old: float) -> float:
    """`choose`, for a value to store over `old`. `choose` would become a masked store, which is slow on some CPUs.

    Args:
        condition: Whether to replace the value.
        new: The result if it is true. It must be finite.
        old: The result if it is false. It must be finite.
    """
    weight = choose(condition, 1.0, 0.0)
    return weight * new + (1.0 - weight) * old


@wp.func
def clamp(value: float, low: float, high: float) -> float:
    """Clamp without a branch.

    Args:
        value: The number to clamp.
        low: The least result.
        high: The greatest result.
    """
    return choose(value > high, high, choose(value < low, low, value))


@wp.func_native("return wp::address(outline, row, corner, axis, 0)[lane];")
def _coordinate(outline: wp.array4d[float], row: int, corner: int, axis: int, lane: int) -> float:  # type: ignore[empty-body]
    """Warp's own indexing allows for any stride, which keeps a loop from being vectorised."""


@wp.func
def edge(
    outline: wp.array4d[float], row: int, start: int, end: int, lane: int
) -> tuple[float, float, float, float, float]:
    """One edge of one outline: the x and y of its start, the x and y of its vector, and 1 / its squared length.

    Args:
        outline: Outlines in the layout of `in_rows`.
        row: The thread's row of environments.
        start: The index of the corner at which the edge starts.
        end: The index of the corner at which it ends.
        lane: The environment within the row.
    """
    x = _coordinate(outline, row, start, 0, lane)
    y = _coordinate(outline, row, start, 1, lane)
    edge_x = _coordinate(outline, row, end, 0, lane) - x
    edge_y = _coordinate(outline, row, end, 1, lane) - y
    return x, y, edge_x, edge_y, 1.0 / (edge_x * edge_x + edge_y * edge_y + 1.0e-30)


def lanes_for(tensor: Tensor) -> int:
    """How many environments one thread serves on this tensor's device."""
    return 1 if tensor.is_cuda else CPU_LANES


def in_rows(outline: Tensor, lanes: int) -> Tensor:
    """Outlines (n, corners, 2) as (rows, corners, 2, lanes), with each row's lanes side by side in memory.

    Copies of the last outline fill up the last row. For outlines from `padded`, the result is mostly a view.
    """
    if spare := -len(outline) % lanes:
        outline = library(outline).cat([outline, outline[-1:].expand(spare, -1, -1)])
    return outline.permute(2, 1, 0).contiguous().unflatten(2, (-1, lanes)).permute(2, 1, 0, 3)


def launch(kernel: wp.Kernel, environments: int, *tensors: Tensor) -> None:
    """Run a kernel with a thread for each row of environments, on the tensors' device.

    Args:
        kernel: The Warp kernel.
        environments: How many environments the tensors hold.
        tensors: The kernel's arguments, in order.
    """
    torch = library(tensors[0])
    if torch.overrides.has_torch_function(tensors):  # a trace is being taken, and must see this launch
        return torch.overrides.handle_torch_function(launch, tensors, kernel, environments, *tensors)
    # On torch's own stream, the kernel is ordered with the tensor operations around it.
    stream = _warp_stream(torch.cuda.current_stream(tensors[0].device)) if tensors[0].is_cuda else None
    return prepared_launch(kernel, environments, *tensors).launch(stream)


def prepared_launch(kernel: wp.Kernel, environments: int, *tensors: Tensor) -> wp.Launch:
    """Pack the arguments of a `launch` once, so that it can be repeated cheaply.

    Args:
        kernel: The Warp kernel.
        environments: How many environments the tensors hold.
        tensors: The kernel's arguments, in order. Their memory must stay in place.
    """
    wp.init()
    return wp.launch(
        kernel,
        dim=math.ceil(environments / lanes_for(tensors[0])),
        inputs=[wp.from_torch(tensor, return_ctype=True) for tensor in tensors],
        device=wp.device_from_torch(tensors[0].device),
        record_cmd=True,
        block_dim=CUDA_BLOCK,
    )


@cache
def _warp_stream(torch_stream: Any) -> wp.Stream:
    """Warp registers each new handle with the driver, which must not happen while a CUDA graph is captured."""
    return wp.stream_from_torch(torch_stream)
