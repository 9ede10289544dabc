"""The objects that a `Robot` knows: those that it was given, and those whose shapes its depth camera has learned."""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from phys2real.control.controller import run_with_outline
from phys2real.core.belief import Belief
from phys2real.core.terminal import note
from phys2real.estimation.prior import over_equal_yaws
from phys2real.geometry.arrays import Point
from phys2real.geometry.poses import Pose
from phys2real.hardware.arm_client import pushed_outline
from phys2real.hardware.compatibility import require_compatible
from phys2real.hardware.connection_plan import ConnectionPlan, ObjectModel
from phys2real.hardware.messages import Readiness
from phys2real.hardware.session import TrialSession
from phys2real.hardware.unknown_object import UnknownObject
from phys2real.objects.model import copy_object
from phys2real.runs.run import ConfiguredRun


@dataclass(frozen=True)
class TableObject:
    """An object as one look found it. Only its name counts for equality, so it stays the same key between looks."""

    name: str
    pose: Pose = field(compare=False)
    """(x, y, yaw) in the robot's base frame [m, rad]."""
    outline: tuple[Point, ...] = field(compare=False, repr=False)
    """The corners (x, y) of its outline from above, in its own frame [m]."""
    height: float = field(compare=False)
    """Its height above the table [m]."""
    is_pushable: bool = field(default=True, compare=False)
    """False if the pusher would topple or miss it. It is then an obstacle, and a goal for it is refused."""


class KnownObjects:
    """Holds the `ObjectModel` of each object by name, and keeps the objects' folders beside the logs.

    Args:
        plan: Gives the objects that have folders.
        session: Gives the arm with its camera, and the folder of logs.
    """

    def __init__(self, plan: ConnectionPlan, session: TrialSession) -> None:
        self._workcell = plan.workcell
        self._session = session
        self.models = dict(plan.models)
        self.learned: dict[str, UnknownObject] = {}
        """The objects whose shapes the camera has measured."""

    def open_folder(self) -> None:
        """Make the folder of logs, with a copy of each object, unless it has been made."""
        session = self._session
        if session.has_folder:
            return
        if session.deployment.object:
            (model,) = self.models.values()
            session.open_folder(model.run.object_folder)
            return
        session.update_deployment(objects=tuple(self.models))
        session.open_folder()
        for name, model in self.models.items():
            copy_object(model.run.object_folder, session.folder.object_copy(session.deployment, name))

    def learn_new(self, view: Readiness) -> None:
        """Save and adopt each object that the camera has seen for the first time."""
        session = self._session
        for name in (name for name in view.shapes if name not in self.models):
            self.open_folder()
            session.update_deployment(objects=tuple(dict.fromkeys([*session.deployment.objects, name])))
            folder = session.folder.object_copy(session.deployment, name)
            unknown = UnknownObject(session.arm, name, name, folder, self._workcell.options)
            unknown.save()
            self.adopt(name, unknown)

    def adopt(self, name: str, unknown: UnknownObject) -> ObjectModel:
        """Add an object that the camera has measured and that has been saved, and check whether it can be pushed."""
        workcell = self._workcell
        run = unknown.pushed_by(workcell.run).with_settings(variety=None)
        model = workcell.model(run, *unknown.shape_prior(), unknown.seen.surface)
        if not model.refusal:
            self._narrow_for(run)
            prior, source = unknown.prior()
            model = replace(model, prior=prior, prior_source=source)
        self.models[name] = model
        self.learned[name] = unknown
        return model

    def _narrow_for(self, run: ConfiguredRun) -> None:
        """Keep the pusher to where the arm can lift it over this object too."""
        cell = self._session.deployment.cell
        workspace = require_compatible(self._workcell.cell, run.obj, run.settings)
        if workspace.outer < cell.workspace.outer:
            note(f"To pass over {run.obj.name}, the pusher keeps within {workspace.outer:.2f} m of the base.")
            self._session.arm.use_workspace(workspace)
            self._session.update_deployment(cell=cell.model_copy(update={"workspace": workspace}))

    def refine(self, names: Iterable[str]) -> None:
        """Save what the camera has seen of these objects since they were last saved, if it has learned their shapes."""
        session = self._session
        for name in (name for name in names if name in self.learned):
            unknown = self.learned[name]
            unknown.refine()
            self.models[name] = replace(self.models[name], run=unknown.pushed_by(self.models[name].run))
            if session.deployment.object:  # its folder lies elsewhere
                shutil.rmtree(session.folder.object, ignore_errors=True)
                copy_object(unknown.folder, session.folder.object)
                session.update_deployment(outline=unknown.obj.outline)

    def remember(self, name: str, belief: Belief) -> None:
        """If the connection keeps learning, start the object's next trial from this belief about its centre of mass."""
        deployment = self._session.deployment
        if deployment.keep_learning:
            model = self.models[name]
            may_be_turned = deployment.cell.has_depth_camera  # by hand, before the next trial
            prior = over_equal_yaws(belief, model.run.obj) if may_be_turned else belief
            self.models[name] = replace(model, prior=prior)

    def run_of(self, name: str, view: Readiness) -> ConfiguredRun:
        """The object's run, with the shape that the camera knows at this look if the object has no mesh."""
        run, shape = self.models[name].run, view.shapes.get(name)
        return run if shape is None else run_with_outline(run, pushed_outline(shape), shape.footprint)

    def table_objects(self, view: Readiness) -> list[TableObject]:
        """The objects that a look found, in the order in which they became known."""
        found = []
        for name, model in self.models.items():
            if name in view.poses:
                shape = view.shapes.get(name)
                outline = model.run.obj.stored_outline if shape is None else shape.outline
                found.append(TableObject(name, view.poses[name], outline, model.run.obj.height, not model.refusal))
        return found
