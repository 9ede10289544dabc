"""An object that is known only from the depth camera: measuring, approving and refining it, and its vision prior."""

import io
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from phys2real.control.scenarios import choose_scenarios
from phys2real.core.belief import Belief
from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.files import new_folder, output_folder, write_json, write_whole
from phys2real.core.terminal import ask, note
from phys2real.core.text import printable
from phys2real.estimation.prior import require_on_object
from phys2real.hardware.arm_client import ArmClient
from phys2real.hardware.deployment_options import NOMINAL_MASS, DeploymentOptions
from phys2real.hardware.session import require_ready
from phys2real.objects.model import CAMERA_PICTURE, PICTURE_FILE
from phys2real.objects.outline import is_round
from phys2real.runs.run import ConfiguredRun
from phys2real.task.scene import GoalYaw

if TYPE_CHECKING:  # other trackers do without the libraries of these
    from phys2real.perception.depth.shape_learning import SeenObject
    from phys2real.perception.depth.surface import SurfaceModel

STAND_IN = ((-0.05, -0.06), (0.05, -0.06), (0.0, 0.06))
"""The outline of an object that has not been seen yet."""
APPROVING_WORD = "yes"
PRIOR_FILE = "prior.json"
_PHOTO_EDGE = 768


def known_surface(run: ConfiguredRun) -> "SurfaceModel":
    """The surface of the run's object, for the camera to find."""
    from phys2real.perception.depth.surface import SurfaceModel, require_mesh

    return SurfaceModel.of_mesh(require_mesh(run.object_folder), run.obj.outline)


def with_goal_yaw(run: ConfiguredRun, given: GoalYaw | None, surface: "SurfaceModel | None") -> ConfiguredRun:
    """The run with the rule that says which yaws satisfy a goal.

    Args:
        run: The run, with the object to push.
        given: The user's rule. Without one, yaws that a depth camera cannot tell apart all satisfy the goal.
        surface: The object's surface if a depth camera tracks it, and otherwise None.
    """
    if given is not None or surface is None:
        return run.with_goal_yaw(given)
    if surface.is_round and not is_round(run.obj.outline):
        return run.with_goal_yaw("free")
    return run.with_goal_yaw("symmetric") if run.settings.goal_yaw == "unless_round" else run


class UnknownObject:
    """An object whose shape a depth camera has measured. `from_camera` makes one.

    Args:
        arm: The connected arm, whose camera has seen the object.
        options: They give the object's mass, and say whether a vision model may be asked for a prior.
        folder: The object folder in which it is saved, and refined after each trial.
    """

    def __init__(self, arm: ArmClient, options: DeploymentOptions, folder: Path) -> None:
        self._arm = arm
        self._options = options
        self.folder = folder
        self._describe(arm.seen_object())

    @classmethod
    def from_camera(cls, arm: ArmClient, options: DeploymentOptions, asks_operator: bool) -> "UnknownObject":
        """Look at the table with the arm at rest, and save what lies there if the operator approves of it.

        Args:
            arm: The connected arm, with its depth camera.
            options: They give the object's mass, and the folder to save it in.
            asks_operator: Whether the operator must approve the outline. A rehearsal does not ask.
        """
        require_ready(arm.preflight(period=1.0))
        with output_folder(options.save_object, "objects", "seen") as folder, new_folder(folder) as scratch:
            unknown = cls(arm, options, folder)
            unknown.seen.write_folder(scratch, unknown.obj)
            width, length = 100 * np.ptp(unknown.obj.outline, axis=0)
            note(f"The camera sees an object of {width:.1f} x {length:.1f} cm, {100 * unknown.obj.height:.1f} cm high.")
            if asks_operator:
                unknown._require_approval(scratch)
        if not asks_operator:
            note(f"On an arm, you would now approve {folder / CAMERA_PICTURE}.")
        return unknown

    def pushed_by(self, run: ConfiguredRun) -> ConfiguredRun:
        """The run, with this object as it is now known."""
        return replace(run, pushed=self.obj, pushed_folder=self.folder)

    def prior(self) -> tuple[Belief, str]:
        """A prior for the centre of mass, and its source in words: a vision model, or else the centroid."""
        if self._asks_model:
            try:
                return self._vision_prior()
            except Phys2RealError as error:
                if isinstance(error.__context__, KeyboardInterrupt):
                    raise KeyboardInterrupt from None
                note(f"Warning: going on without a vision prior. {error}")
        (scenario,) = choose_scenarios(self.obj)
        return scenario.prior, scenario.prior_source

    def refine(self) -> None:
        """Update the saved shape with the sides that the camera has seen since it was last saved."""
        self._describe(self._arm.seen_object())
        with new_folder(self.folder, replaces=lambda path: True) as scratch:
            shutil.copytree(self.folder, scratch, dirs_exist_ok=True)
            self.seen.write_folder(scratch, self.obj)

    @property
    def _asks_model(self) -> bool:
        return self._options.vision and bool(os.environ.get("ANTHROPIC_API_KEY"))

    def _describe(self, seen: "SeenObject") -> None:
        self.seen = seen
        self.obj = seen.description(printable(self.folder.resolve().name), self._options.mass or NOMINAL_MASS)
        self._arm.use_object(self.obj)

    def _require_approval(self, pictures: Path) -> None:
        sent = " Its picture then goes to Anthropic's API, for a prior." * self._asks_model
        question = (
            f"Open {pictures / CAMERA_PICTURE}, and {PICTURE_FILE} beside it. "
            f"If they show the object's outline, type {APPROVING_WORD}.{sent}"
        )
        if (ask(question) or "").lower() not in (APPROVING_WORD, APPROVING_WORD[0]):
            raise InputError("The outline was not approved, so nothing moved. Turn the object, and start again.")

    def _vision_prior(self) -> tuple[Belief, str]:
        from phys2real.core.photos import Photo, plain_rgb
        from phys2real.estimation import vision
        from phys2real.estimation.vision import claude, pooling, queries
        from phys2real.objects.folder import load_mesh
        from phys2real.perception.depth.drawing import close_up

        picture = Image.fromarray(close_up(self.seen.frame, self.seen.surface, self.seen.camera_from_object))
        jpeg = io.BytesIO()
        plain_rgb(picture, _PHOTO_EDGE / max(picture.size)).save(jpeg, "JPEG", quality=90)
        photo = Photo("photo.jpg", jpeg.getvalue())
        write_whole(self.folder / photo.name, photo.jpeg)
        provider = claude.Claude(vision.DEFAULT_MODELS["anthropic"], vision.CONCURRENCY, vision.TIMEOUT)
        questions = queries.write_questions(self.obj, load_mesh(self.folder), [photo], "", vision.QUERIES, 0)
        prior = pooling.VisionPrior(self.obj, queries.ask(provider, questions).replies)
        require_on_object(prior.belief, self.obj)
        origin = {"provider": "anthropic", "model": provider.model, "note": ""}
        write_json(self.folder / PRIOR_FILE, prior.to_json(origin, seed=0))
        for warning in prior.warnings():
            note(f"Warning: {warning}")
        return prior.belief, f"{provider.model}, from the camera's picture"
