"""Trying users' terms before anything is trained with them."""

from collections.abc import Sequence

import onnxruntime
import torch
from torch import Tensor, nn

from phys2real.core.errors import InputError
from phys2real.core.plugins import describe
from phys2real.core.processes import start_warp_quietly
from phys2real.learning.graphs import example_inputs, to_onnx
from phys2real.objects.model import PushObject
from phys2real.task.presets import POLICY_TERMS
from phys2real.task.scene import Scene
from phys2real.task.settings import TaskSettings
from phys2real.task.state import RobotState, State
from phys2real.task.task import PushTask
from phys2real.task.terms import Term, name_of, observation_terms, observe, reward_terms

_TABLES = 7
_INPUTS = ("frame", "goal", "com")


def check_terms(obj: PushObject, settings: TaskSettings, has_baseline: bool = True) -> None:
    """Refuse a user's term that fails or has the wrong form, and an observation that could not run on a robot.

    If the run `has_baseline`, the policy's terms may not read the centre of mass either.
    """
    scene, state = _example(obj, settings)
    for term in reward_terms(settings):
        _require_form(term, scene, state, dimensions=(1,))
    check_observations(observation_terms(settings)["policy"], obj, settings, is_told_com=not has_baseline)


def check_observations(terms: Sequence[Term], obj: PushObject, settings: TaskSettings, is_told_com: bool) -> int:
    """Refuse any of these terms that a policy's graph could not hold, and return how many features they have."""
    scene, state = _example(obj, settings)
    for term in terms:
        _require_form(term, scene, state, dimensions=(1, 2))
        if name_of(term.function) not in POLICY_TERMS:
            _require_exportable(_Observing(term, settings, is_told_com), scene.map(Tensor.numpy))
    return observe(terms, scene, state).shape[1]


def _example(obj: PushObject, settings: TaskSettings) -> tuple[Scene, State]:
    start_warp_quietly()
    task = PushTask(obj, settings.model_copy(update={"variety": None}), _TABLES, "cpu")
    return task.scene, task.state(task.conditions.start, task.conditions.rod_start)


def _require_form(term: Term, scene: Scene, state: State, dimensions: tuple[int, ...]) -> None:
    value = Term(term.name, term.function, params=term.params)(scene, state)
    wanted = "(n,) or (n, k)" if 2 in dimensions else "(n,)"
    has_form = (
        isinstance(value, Tensor)
        and value.dtype == torch.float32
        and value.ndim in dimensions
        and len(value) in (1, len(state.rod))
    )
    if not has_form:
        found = f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise InputError(
            f"The term {term.name!r} gave {found} for n = {len(state.rod)} tables. Return a float32 tensor {wanted}."
        )
    if not value.isfinite().all():
        raise InputError(f"The term {term.name!r} gave a NaN or an infinity. Mend it.")
    signs = getattr(term.function, "mirror_signs", None)
    if signs is not None and len(signs) != value[0].numel():
        raise InputError(f"The term {term.name!r} has {value[0].numel()} features. Give `mirrored` a sign for each.")


class _Observing(nn.Module):
    """One term, on what a policy's graph is given."""

    def __init__(self, term: Term, settings: TaskSettings, is_told_com: bool) -> None:
        super().__init__()
        self.term = term
        self._settings = settings
        self._is_told_com = is_told_com

    def forward(self, scene_fields: list[Tensor], frame: Tensor, goal: Tensor, com: Tensor) -> Tensor:
        scene = Scene(*scene_fields)
        state = RobotState(scene, self._settings, frame, goal, com if self._is_told_com else None)
        return observe([self.term], scene, state)


def _require_exportable(module: _Observing, scene: Scene) -> None:
    """The graph is run on other inputs than it was traced with, which shows a value that was frozen into it."""
    name = module.term.name
    inputs = example_inputs(*_INPUTS, tables=64)
    expected = module(list(scene.map(torch.as_tensor)), *inputs.values())
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        graph = to_onnx(module, scene, example_inputs(*_INPUTS), ["target"])
        session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        (found,) = session.run(None, {each.name: inputs[each.name].numpy() for each in session.get_inputs()})
    except Exception as error:
        raise InputError(f"The term {name!r} cannot be exported to ONNX ({describe(error)}). Mend it.") from None
    if found.shape != expected.shape or not torch.allclose(torch.as_tensor(found), expected, 1e-3, 1e-3, True):
        raise InputError(
            f"The term {name!r} gives other values once it is exported to ONNX. Write it in torch alone, with no "
            "random numbers, and no `if`, `len` or `.item()` on a tensor."
        )
