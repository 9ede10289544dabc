"""Exporting a run's networks as ONNX graphs, and checking beforehand that a user's terms can be exported.

A graph holds the observation terms and the action's conversion as well as the network. It takes raw poses and returns
a target in metres, so the robot side needs neither torch nor a second implementation of the task. The scene's fields
are inputs too. In a run of one object they are optional, and default to the scene that it was trained in.
"""

import hashlib
import io
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from phys2real.core.errors import InputError
from phys2real.core.files import write_whole
from phys2real.core.plugins import describe
from phys2real.core.processes import start_warp_quietly
from phys2real.learning.checkpoint import StateDict, actor_from, ensemble_from, read_checkpoint
from phys2real.objects.model import PushObject, outline_digest
from phys2real.objects.shapes import generate_shape
from phys2real.runs.info import Phase
from phys2real.runs.run import Run
from phys2real.sim.environment import PushTask
from phys2real.task.action import action_to_target
from phys2real.task.observations import HasMirrorSigns
from phys2real.task.presets import POLICY_TERMS
from phys2real.task.scene import FRAME_SIZE, Scene
from phys2real.task.settings import TaskSettings
from phys2real.task.state import RobotState, State
from phys2real.task.terms import Term, name_of, observation_terms, observe, reward_terms
from phys2real.task.transitions import to_object_belief, transitions

FORMAT_VERSION = 2
_FRAME = "object x, y, yaw; pusher x, y; last target x, y, in the robot's base frame [m, rad]"
DESCRIPTIONS = {
    "frame": f"(n, 7): {_FRAME}",
    "frames": f"(n, window + 1, 7), oldest first, padded with copies of the first: {_FRAME}",
    "goal": "(n, 3): x, y, yaw in the robot's base frame [m, rad]",
    "com": "(n, 2): the centre of mass in the object's frame [m]",
    "outline": "(n or 1, corners, 2): what the pusher meets, anticlockwise in the object's frame [m]",
    "support": "(n or 1, corners, 2): what rests on the table, anticlockwise in the object's frame [m]",
    "gyration_radius": "(n or 1,): the object's radius of gyration at uniform density [m]",
    "pusher_radius": "(n or 1,): the pusher's radius [m]",
    "workspace": "(n or 1, 3): the inner and outer radius and the half angle of where the pusher may go [m, rad]",
    "boundary": "(n or 1, corners, 2): a polygon that the pusher keeps inside too, anticlockwise in the base frame [m]",
    "hull": "(n or 1, corners, 2): the outline's convex hull, anticlockwise [m]",
    "mouths": "(n or 1, points, 2): the middle of the opening of each of its largest hollows [m]",
    "principal_frame": "(n or 1, 3): the outline's centroid, and the yaw that puts y along its long axis [m, rad]",
    "equal_yaws": "(n or 1,): at how many yaws the object is at its goal: 1 usually, and 0 for a position alone",
    "obstacles": "(n or 1, k, corners, 2): polygons to keep off, anticlockwise in the base frame [m]",
    "target": "(n, 2): where the pusher goes next, in the robot's base frame [m]",
    "mean": "(n, 2): the estimated centre of mass in the object's frame [m]",
    "sigma": "(n, 2): its standard deviation [m]",
}
_EXAMPLE_ENVS = 5
_INPUTS = ("frame", "goal", "com")


class PolicyGraph(nn.Module):
    """Maps the scene's fields, a frame, a goal and (for the teacher) a CoM to the pusher's next target."""

    def __init__(self, settings: TaskSettings, terms: list[Term], actor: nn.Module, clip: float | None) -> None:
        """Put the task's terms around an actor.

        Args:
            settings: The task.
            terms: The observation terms of the actor's input, in order.
            actor: The trained network.
            clip: The bound on each component of the action, if the library that trained the actor had one.
        """
        super().__init__()
        self._settings = settings
        self._terms = terms
        self._clip = clip
        self.actor = actor

    def forward(self, scene_fields: list[Tensor], frame: Tensor, goal: Tensor, com: Tensor | None = None) -> Tensor:
        """Compute the target (n, 2). `DESCRIPTIONS` gives each input's shape and frame.

        Args:
            scene_fields: The fields of a `Scene`, in order.
            frame: The object's pose, the pusher's position and the last target.
            goal: The goal pose.
            com: The CoM, or None for the baseline.
        """
        scene = Scene(*scene_fields)
        state = RobotState(scene, self._settings, frame, goal, com)
        action = self.actor(observe(self._terms, scene, state))
        if self._clip is not None:
            action = action.clamp(-self._clip, self._clip)
        return action_to_target(action, scene, state)


class EstimatorGraph(nn.Module):
    """Maps the scene's fields and a window of frames to the ensemble's mean and standard deviation of the CoM."""

    def __init__(self, settings: TaskSettings, weights: StateDict) -> None:
        super().__init__()
        self._settings = settings
        self.ensemble = ensemble_from(weights)

    def forward(self, scene_fields: list[Tensor], frames: Tensor) -> tuple[Tensor, Tensor]:
        scene = Scene(*scene_fields)
        mean, variance = self.ensemble.estimate(transitions(scene, self._settings, frames))
        return to_object_belief(scene, self._settings, mean, variance)


def write_graphs(run: Run) -> Run:
    """Write the graph of each of the run's learners, and return the finished run. Graphs from `imitate` are kept."""
    phases = [*map(run.final_phase, run.info.learners), *(phase for phase in run.info.phases if phase.has_obstacles)]
    graphs = {phase.graph: _graph_of(run, phase) for phase in phases}
    for name, graph in graphs.items():
        write_whole(run.graph_path(name), graph)
    changes = {
        "graphs": run.info.graphs | {name: hashlib.sha256(graph).hexdigest() for name, graph in graphs.items()},
        "graphs_take_scene": True,
        "outline": None if run.info.takes_any_object else outline_digest(run.obj),
    }
    finished = replace(run, info=run.info.model_copy(update=changes))
    finished.write_info()
    return finished


def _graph_of(run: Run, phase: Phase) -> bytes:
    learner = phase.learner
    settings = phase.task(run.settings)
    has_defaults = not run.info.takes_any_object
    if has_defaults:
        scene = run.configured().scene
    else:
        scene = Scene.of(generate_shape(0, 0), settings.pusher, settings.workspace)
    if learner == "students":
        weights = read_checkpoint(run.final_checkpoint("students"))["ensemble_state_dict"]
        frames = {"frames": torch.rand(_EXAMPLE_ENVS, settings.window + 1, FRAME_SIZE)}
        return to_onnx(EstimatorGraph(settings, weights), scene, frames, ["mean", "sigma"], has_defaults)
    groups = observation_terms(settings)
    terms = groups["policy"] + groups["com"] if learner == "teacher" else groups["policy"]
    inputs = example_inputs(*_INPUTS) if learner == "teacher" else example_inputs("frame", "goal")
    actor = actor_from(read_checkpoint(run.checkpoint(phase.name))["actor_state_dict"], phase.network)
    graph = PolicyGraph(settings, terms, actor, phase.network.clip_actions)
    return to_onnx(graph, scene, inputs, ["target"], has_defaults)


def example_inputs(*names: str, num_envs: int = _EXAMPLE_ENVS) -> dict[str, Tensor]:
    """Arbitrary values for these inputs of a policy's graph."""
    widths = {"frame": FRAME_SIZE, "goal": 3, "com": 2}
    generator = torch.Generator().manual_seed(num_envs)
    return {name: torch.rand(num_envs, widths[name], generator=generator) - 0.25 for name in names}


def to_onnx(
    module: nn.Module, scene: Scene, inputs: dict[str, Tensor], outputs: list[str], has_defaults: bool = True
) -> bytes:
    """Trace a module, and return it as a serialised ONNX model with a dynamic batch size.

    Args:
        module: It takes a list of the scene's fields, and then the `inputs`.
        scene: An example scene, in NumPy.
        inputs: Example tensors, by their names in `DESCRIPTIONS`.
        outputs: The names of the outputs, from `DESCRIPTIONS`.
        has_defaults: Whether to store the example scene as the default of the scene's inputs.
    """
    axes: dict[str, Any] = {name: {0: "n"} for name in (*inputs, *outputs)}
    axes |= {name: {0: "scenes"} for name in Scene._fields}
    axes |= {name: {0: "scenes", 1: f"{name}_corners"} for name in ("outline", "support", "boundary", "hull", "mouths")}
    axes["obstacles"] = {0: "layouts", 1: "obstacle_count", 2: "obstacle_corners"}
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        # The tracing exporter takes a second where the default takes many, and embeds no source paths.
        torch.onnx.export(
            module.eval(),
            (list(scene.map(torch.as_tensor)), *inputs.values()),
            buffer,  # type: ignore[arg-type]
            input_names=[*Scene._fields, *inputs],
            output_names=outputs,
            dynamic_axes=axes,
            opset_version=18,
            dynamo=False,
        )
    model = onnx.load_from_string(buffer.getvalue())
    for node in model.graph.node:
        node.ClearField("name")
    # The exporter has dropped the inputs that no term reads. The scene's fields go last, as they may be optional.
    model.graph.input.sort(key=lambda value: value.name in Scene._fields)
    for value in model.graph.input:
        if has_defaults and value.name in Scene._fields:
            model.graph.initializer.append(onnx.numpy_helper.from_array(getattr(scene, value.name), value.name))
    for value in (*model.graph.input, *model.graph.output):
        value.doc_string = DESCRIPTIONS[value.name]
    onnx.helper.set_model_props(model, {"format_version": str(FORMAT_VERSION)})
    return model.SerializeToString()


def check_terms(obj: PushObject, settings: TaskSettings, has_baseline: bool = True) -> None:
    """Raise `InputError` for a term that fails or has the wrong shape, or an observation that a robot cannot compute.

    Args:
        obj: An object to try the terms on.
        settings: The task, which lists the terms.
        has_baseline: Whether the run trains `dr`. If so, the policy's terms may not read the CoM either.
    """
    scene, state = _example(obj, settings)
    for term in reward_terms(settings):
        _require_form(term, scene, state, dimensions=(1,))
    check_observations(observation_terms(settings)["policy"], obj, settings, has_com_input=not has_baseline)


def check_observations(terms: Sequence[Term], obj: PushObject, settings: TaskSettings, has_com_input: bool) -> int:
    """Raise `InputError` for a term that a policy's graph cannot hold, and return the number of features.

    Args:
        terms: The observation terms.
        obj: An object to try them on.
        settings: The task.
        has_com_input: Whether the graph will have the CoM as an input.
    """
    scene, state = _example(obj, settings)
    for term in terms:
        _require_form(term, scene, state, dimensions=(1, 2))
        if name_of(term.function) not in POLICY_TERMS:
            _require_exportable(_Observing(term, settings, has_com_input), scene.map(Tensor.numpy))
    return observe(terms, scene, state).shape[1]


def _example(obj: PushObject, settings: TaskSettings) -> tuple[Scene, State]:
    start_warp_quietly()
    task = PushTask(obj, settings.model_copy(update={"variety": None}), 7, "cpu")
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
            f"The term {term.name!r} gave {found} for n = {len(state.rod)} environments. "
            f"Return a float32 tensor {wanted}."
        )
    if not value.isfinite().all():
        raise InputError(f"The term {term.name!r} gave a NaN or an infinity. Fix it.")
    if isinstance(term.function, HasMirrorSigns) and len(term.function.mirror_signs) != value[0].numel():
        raise InputError(f"The term {term.name!r} has {value[0].numel()} features. Give `mirrored` a sign for each.")


class _Observing(nn.Module):
    """One observation term, as a function of a policy graph's inputs."""

    def __init__(self, term: Term, settings: TaskSettings, has_com_input: bool) -> None:
        super().__init__()
        self.term = term
        self._settings = settings
        self._has_com_input = has_com_input

    def forward(self, scene_fields: list[Tensor], frame: Tensor, goal: Tensor, com: Tensor) -> Tensor:
        scene = Scene(*scene_fields)
        state = RobotState(scene, self._settings, frame, goal, com if self._has_com_input else None)
        return observe([self.term], scene, state)


def _require_exportable(module: _Observing, scene: Scene) -> None:
    """Export the term, and run it on other inputs than it was traced with. That exposes values frozen in the trace."""
    name = module.term.name
    inputs = example_inputs(*_INPUTS, num_envs=64)
    expected = module(list(scene.map(torch.as_tensor)), *inputs.values())
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        graph = to_onnx(module, scene, example_inputs(*_INPUTS), ["target"])
        session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        (found,) = session.run(None, {each.name: inputs[each.name].numpy() for each in session.get_inputs()})
    except Exception as error:
        raise InputError(f"The term {name!r} cannot be exported to ONNX ({describe(error)}). Fix it.") from None
    if found.shape != expected.shape or not torch.allclose(torch.as_tensor(found), expected, 1e-3, 1e-3, True):
        raise InputError(
            f"The term {name!r} gives other values once it is exported to ONNX. Write it in torch alone, with no "
            "random numbers, and no `if`, `len` or `.item()` on a tensor."
        )
