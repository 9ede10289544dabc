"""Array types, and helpers that let one formula run on NumPy or torch. The robot's side never imports torch."""

import sys
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[np.floating]
type Point = tuple[float, float]
type Corners = tuple[Point, ...]
"""The corners of a polygon, in order around it."""
type Vector3 = tuple[float, float, float]
type Vector4 = tuple[float, float, float, float]
type Matrix4 = tuple[Vector4, Vector4, Vector4, Vector4]
"""A homogeneous transform, row by row, as a file holds it."""
type AnyArray = Any
"""A NumPy array or a torch tensor. Results are of the same kind as the arguments."""


def library(values: AnyArray) -> ModuleType:
    """torch for a tensor, and NumPy for anything else."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and isinstance(values, torch.Tensor) else np


def as_array(values: AnyArray) -> AnyArray:
    """A tensor as it is, and numbers in any other form as a NumPy array."""
    return np.asarray(values) if library(values) is np else values


def columns(*components: AnyArray) -> AnyArray:
    """Stack arrays (...) into one (..., k) that keeps each component contiguous.

    Arithmetic keeps that layout. On thousands of environments it is several times faster than interleaved components.
    """
    xp = library(components[0])
    return xp.moveaxis(xp.stack(components), 0, -1)


def join(*parts: AnyArray) -> AnyArray:
    """Concatenate arrays (n, k) along their last dimension, in the layout of `columns`."""
    return library(parts[0]).concatenate([part.T for part in parts]).T
