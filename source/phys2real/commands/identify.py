"""`phys2real identify`, and `phys2real.identify` in Python."""

from dataclasses import KW_ONLY, asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from phys2real.commands.config import (
    CommandConfig,
    folder_option,
    json_option,
    logged_mass_option,
    logged_name_option,
    logs_argument,
    object_argument,
    pusher_radius_option,
    python_function,
)
from phys2real.commands.output import print_json
from phys2real.core.belief import CONTRADICTION, Belief
from phys2real.core.files import new_folder, output_folder, require_free
from phys2real.core.logs.reading import read_log, require_log_count
from phys2real.core.logs.selection import pushes_in
from phys2real.core.options import option
from phys2real.core.terminal import Progress, note
from phys2real.estimation.prior import read_prior, require_on_object, shape_prior, write_prior
from phys2real.estimation.system_id.measurement import Estimate
from phys2real.estimation.system_id.weight import require_mass, weight_from
from phys2real.objects.contact_outline import as_met_by
from phys2real.objects.model import PushObject, find_object, load_object
from phys2real.objects.pusher import Pusher

PRIOR_FILE = "prior.json"
POSTERIOR_FILE = "posterior.png"


@dataclass(frozen=True)
class Identification:
    """What `identify` found."""

    belief: Belief
    """The CoM, in metres, in the object's frame. It is the prior if nothing was learned."""
    pushes: int
    """How many pushes it was learned from."""
    prior_is_contradicted: bool
    support_radius: Estimate | None
    """The spread of the object's support [m]. None if nothing was learned."""
    rod_friction: Estimate | None
    """The coefficient of friction between the pusher and the object. None if nothing was learned."""
    warnings: list[str]
    folder: Path
    """The new folder that holds `picture` and `prior_file`."""
    mass_times_friction: Estimate | None = None
    """The object's mass times its coefficient of friction on the table [kg]. None if the logs' force does not tell."""
    table_friction: Estimate | None = None
    """That coefficient, if the mass was given too."""

    @property
    def picture(self) -> Path:
        """The posterior, drawn on the object."""
        return self.folder / POSTERIOR_FILE

    @property
    def prior_file(self) -> Path:
        """The belief, as a file that `--prior` takes."""
        return self.folder / PRIOR_FILE

    def to_json(self) -> dict[str, Any]:
        """What `phys2real identify --json` prints."""
        names = ("support_radius", "rod_friction", "mass_times_friction", "table_friction")
        contact = {name: getattr(self, name) for name in names}
        return {
            "com": asdict(self.belief),
            **{name: estimate.model_dump() for name, estimate in contact.items() if estimate is not None},
            "pushes": self.pushes,
            "prior_is_contradicted": self.prior_is_contradicted,
            "warnings": self.warnings,
            "picture": str(self.picture),
            "prior": str(self.prior_file),
        }


@dataclass(frozen=True)
class IdentifyConfig(CommandConfig):
    """Estimate an object's centre of mass from push logs. It needs no trained policy."""

    object: str = object_argument("The logged poses must be those of its own frame.")
    logs: tuple[Path, ...] = logs_argument()
    _: KW_ONLY
    prior: Belief | Path | None = option(
        "A prior file (in Python, also a Belief) that was not learned from these logs. Default: the centroid, with a "
        "wide standard deviation.",
        None,
        metavar="FILE",
    )
    name: str | None = logged_name_option()
    pusher_radius: float | None = pusher_radius_option(f"{Pusher().radius:g}")
    mass: float | None = logged_mass_option()
    out: Path | None = folder_option("the picture, and for the estimate as a prior file", "identified")
    json: bool = json_option()

    def check(self) -> None:
        super().check()
        require_log_count(len(self.logs))
        require_mass(self.mass)

    def identify(self) -> Identification:
        """Estimate an object's centre of mass from push logs, and write a picture and a prior file.

        Raises:
            InputError: An argument or a log cannot be used. Nothing is written then.
        """
        from phys2real.evaluation.logged_trials import OUT_OF_ROUND_WARNING, choose_pusher

        object_folder = find_object(self.object)
        stored = load_object(object_folder)
        pusher_radius, out_of_round, pusher = choose_pusher(self.pusher_radius, self.logs, Pusher())
        obj = as_met_by(stored, object_folder, pusher)
        prior = self._prior(obj)
        if self.out is not None:
            require_free(self.out)
        read_logs = [read_log(path, obj.gyration_radius) for path in self.logs]
        read_logs = pushes_in(read_logs, obj.name, obj.height, self.name)

        # These load Warp and matplotlib, which bad input need not wait for.
        from phys2real.estimation.identification import infer_com
        from phys2real.evaluation.reports.posterior import posterior_picture
        from phys2real.objects.folder import load_mesh

        with (
            output_folder(self.out, "identified", object_folder.resolve().name) as folder,
            new_folder(folder) as scratch,
            Progress(brief=True) as progress,
        ):
            found = infer_com(obj, read_logs, prior, pusher_radius, partial(progress.show, "pushes"), out_of_round)
            write_prior(scratch / PRIOR_FILE, found.belief, obj, f"{found.pushes} pushes, by identify")
            (scratch / POSTERIOR_FILE).write_bytes(posterior_picture(obj, load_mesh(object_folder), prior, found))

        parameters = found.filter.contact_parameters() if found.pushes else {}
        contact = {name: Estimate(mean=mean, sigma=sigma) for name, (mean, sigma) in parameters.items()}
        is_contradicted = found.filter.doubt > CONTRADICTION
        warnings = list(found.warnings)
        episodes = [episode for log in read_logs for episode in log.episodes]
        weight = weight_from(found.filter.weigh(episodes) if found.pushes else None, episodes, self.mass)
        warnings += weight.warnings
        if out_of_round:
            warnings.append(OUT_OF_ROUND_WARNING)
        if is_contradicted:
            warnings.append(f"The pushes contradict the prior ({prior}), and overrule it.")
        return Identification(
            belief=found.belief,
            pushes=found.pushes,
            prior_is_contradicted=is_contradicted,
            support_radius=contact.get("support_radius"),
            rod_friction=contact.get("rod_friction"),
            warnings=warnings,
            folder=folder,
            mass_times_friction=weight.mass_times_friction,
            table_friction=weight.table_friction,
        )

    def main(self, stdout: TextIO) -> None:
        found = self.identify()
        if self.json:
            note(_summary(found))
            print_json(stdout, found.to_json())
        else:
            print(_summary(found), file=stdout)

    def _prior(self, obj: PushObject) -> Belief:
        prior = read_prior(self.prior, obj) if isinstance(self.prior, Path) else self.prior or shape_prior(obj)
        require_on_object(prior, obj)
        return prior


identify = python_function(IdentifyConfig, IdentifyConfig.identify)


def _summary(found: Identification) -> str:
    if found.pushes:
        lines = [f"Centre of mass: {found.belief}, from {found.pushes} push(es)"]
    else:
        lines = [f"Nothing was learned. The prior stands: {found.belief}"]
    if support := found.support_radius:
        lines.append(f"Spread of the support: {100 * support.mean:.1f} ± {100 * support.sigma:.1f} cm")
    if friction := found.rod_friction:
        lines.append(f"The pusher's friction: {friction.mean:.2f} ± {friction.sigma:.2f}")
    if product := found.mass_times_friction:
        lines.append(f"Mass times the table's friction: {product.mean:.3f} ± {product.sigma:.3f} kg")
    if friction := found.table_friction:
        lines.append(f"The table's friction: {friction.mean:.2f} ± {friction.sigma:.2f}")
    lines += [f"Warning: {text}" for text in found.warnings]
    lines += [f"Picture: {found.picture}", f"Prior file: {found.prior_file}"]
    return "\n".join(lines)
