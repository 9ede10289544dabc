"""An object that is known only from the depth camera: saving, approving and refining it, and its vision prior."""

import io
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from phys2real.control.scenarios import choose_scenarios
from phys2real.core.belief import Belief
from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.files import new_folder, write_json, write_whole
from phys2real.core.terminal import ask, note
from phys2real.estimation.prior import require_on_object
from phys2real.hardware.arm_client import ArmClient
from phys2real.hardware.deployment_options import NOMINAL_MASS, ConnectionOptions
from phys2real.objects.model import CAMERA_PICTURE, PICTURE_FILE
from phys2real.runs.run import ConfiguredRun

APPROVING_WORD = "yes"
PRIOR_FILE = "prior.json"
_PHOTO_EDGE = 768


class UnknownObject:
    """An object whose shape a depth camera has measured.

    Args:
        arm: The connected arm, whose camera has seen the object.
        tracked_as: The name under which the camera follows it.
        name: The name that its folder's files give it.
        folder: A free path for its object folder, which `save` makes.
        options: They give the object's mass, and say whether a vision model may be asked for a prior.
    """

    def __init__(self, arm: ArmClient, tracked_as: str, name: str, folder: Path, options: ConnectionOptions) -> None:
        self._arm = arm
        self._tracked_as = tracked_as
        self._name = name
        self._options = options
        self.folder = folder
        self._describe()

    def save(self, needs_approval: bool = False) -> None:
        """Make the object's folder. If it `needs_approval`, the operator must first say that the outline is right."""
        with new_folder(self.folder) as scratch:
            self.seen.write_folder(scratch, self.obj)
            width, length = 100 * np.ptp(self.obj.outline, axis=0)
            note(f"The camera sees {self._name}: {width:.1f} x {length:.1f} cm, {100 * self.obj.height:.1f} cm high.")
            if needs_approval:
                self._require_approval(scratch)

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
        return self.shape_prior()

    def shape_prior(self) -> tuple[Belief, str]:
        """The prior at the centroid, and its source in words."""
        (scenario,) = choose_scenarios(self.obj)
        return scenario.prior, scenario.prior_source

    def refine(self) -> None:
        """Update the saved shape with the sides that the camera has seen since it was last saved."""
        self._describe()
        with new_folder(self.folder, replaces=lambda path: True) as scratch:
            shutil.copytree(self.folder, scratch, dirs_exist_ok=True)
            self.seen.write_folder(scratch, self.obj)

    @property
    def _asks_model(self) -> bool:
        return self._options.vision and bool(os.environ.get("ANTHROPIC_API_KEY"))

    def _describe(self) -> None:
        self.seen = self._arm.seen_object(self._tracked_as)
        self.obj = self.seen.description(self._name, self._options.mass or NOMINAL_MASS)
        self._arm.use_object(self.obj, self._tracked_as)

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
