"""The frame that a network sees each scene in, so that one lesson serves at every face of the object and on both sides.

Vectors are turned until the outline's normal at the rod points along +y, and the scene is reflected so that the turn
still to make is positive. Both are read off the features themselves, so the task's observation stays in the object's
frame, and a checkpoint says how its own network sees it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from phys2real.core.errors import InputError
from phys2real.task.observations import contact_normal, push_effect, rod_position, turn_to_goal
from phys2real.task.terms import Features

VECTOR_SIGNS = (-1, 1)
"""A term with these mirror signs is a vector in the object's frame."""
SIDEWAYS_WEIGHT = 0.8
"""With little of a turn left, the side that the object must move to decides the reflection. The turn's own sign would
flicker with the tracker's noise there."""


class FrameRule(NamedTuple):
    """How a network's frame follows from its features (n, k). All zeros leave the scene as it is."""

    side_weights: Tensor
    """(k,): the scene is reflected where the features' sum with these weights is negative."""
    normal_weights: Tensor
    """(2, k): the same for the x and y of the direction that is turned to +y."""
    quarter_turn: Tensor
    """(k, k): it takes the features to their vectors, turned anticlockwise by 90°, and to zero for all others."""
    input_flips: Tensor
    """(k + 1,): one for each feature that a reflection negates, and for the extra input that tells of it."""

    @classmethod
    def zeros(cls, features: int) -> "FrameRule":
        shapes = (features,), (2, features), (features, features), (features + 1,)
        return cls(*map(torch.zeros, shapes))

    @classmethod
    def of(cls, inputs: Sequence[Features]) -> "FrameRule":
        """The rule for these terms. If those that it reads are missing, the rod's side decides and nothing turns."""
        signs: list[int] = []
        starts: dict[Callable[..., Any], int] = {}
        vectors: list[int] = []
        for function, count in inputs:
            declared = tuple(getattr(function, "mirror_signs", [1] * count))
            if count % len(declared):
                raise InputError(f"The term {function.__name__!r} has {count} features. Give `mirrored` a sign each.")
            # A term with a history repeats its features, and the latest come last.
            starts[function] = len(signs) + count - len(declared)
            if declared == VECTOR_SIGNS and function is not contact_normal:
                vectors += range(len(signs), len(signs) + count, 2)
            signs += declared * (count // len(declared))

        rule = cls.zeros(len(signs))
        if {turn_to_goal, push_effect, contact_normal} <= starts.keys():
            rule.side_weights[starts[turn_to_goal] + 2] = 1.0
            rule.side_weights[starts[push_effect] + 2] = SIDEWAYS_WEIGHT
            rule.normal_weights[0, starts[contact_normal]] = 1.0
            rule.normal_weights[1, starts[contact_normal] + 1] = 1.0
            for x in vectors:
                rule.quarter_turn[x, x + 1] = -1.0
                rule.quarter_turn[x + 1, x] = 1.0
        elif rod_position in starts:
            rule.side_weights[starts[rod_position]] = 1.0
        else:
            return rule
        rule.input_flips.copy_(torch.tensor([*signs, -1]) < 0)
        return rule
