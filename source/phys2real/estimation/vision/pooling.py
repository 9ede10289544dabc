"""Combining a vision-language model's replies into one prior."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import shapely
import trimesh
from matplotlib.patches import Ellipse

from phys2real.core.belief import Belief
from phys2real.core.errors import Phys2RealError
from phys2real.core.reports import to_png
from phys2real.core.top_view import centimetres
from phys2real.estimation.vision.queries import Fault, Question, Reply, cache_folder, judge
from phys2real.objects.folder import overview
from phys2real.objects.model import PushObject


@dataclass(frozen=True)
class Answer:
    """A reply about one photo, with the belief that it states or the reason why it was dropped."""

    photo: str
    verdict: Belief | Fault
    explanation: str
    category: str | None
    """The provider's category for a refusal, if it gives one."""

    def to_json(self) -> dict[str, Any]:
        stated = asdict(self.verdict) if isinstance(self.verdict, Belief) else {"dropped": self.verdict}
        category = {"category": self.category} if self.category else {}
        return {"photo": self.photo, **stated, **category, "reasoning": self.explanation}


class VisionPrior:
    """The mean of the model's estimates, with the mean of its stated sigmas.

    The scatter between the estimates would be far too small as a sigma (Wang et al. 2026). At least a third of the
    replies must be usable, and at least three if so many were asked for. Otherwise it raises an error.
    """

    def __init__(self, obj: PushObject, replies: Mapping[Question, Reply]) -> None:
        self._obj = obj
        self.answers = [
            Answer(asked.photo.name, *judge(reply, obj), reply.category) for asked, reply in replies.items()
        ]
        self.kept = [answer.verdict for answer in self.answers if isinstance(answer.verdict, Belief)]
        self.dropped = Counter(answer.verdict for answer in self.answers if isinstance(answer.verdict, str))
        needed = max(min(3, len(self.answers)), math.ceil(len(self.answers) / 3))
        if len(self.kept) < needed:
            doubt = ""
            if self.dropped["sigma of zero"]:
                doubt = "A sigma of zero means that the model sees another object. "
            if self.dropped["cut off"]:
                doubt += "Raise --max-tokens. "
            raise Phys2RealError(
                f"No prior was written: {self.tally}, and {needed} are needed. {doubt}Try clearer photos, a --note or "
                f"another --model; another --seed asks afresh. The replies are in {cache_folder()}."
            )
        mean = np.mean([belief.mean for belief in self.kept], axis=0)
        sigma = np.mean([belief.sigma for belief in self.kept], axis=0)
        self.belief = Belief(mean.tolist(), sigma.tolist())

    @property
    def tally(self) -> str:
        """Words that say how many answers count, and why the others were dropped."""
        counted = f"{len(self.kept)} of {len(self.answers)} answers count"
        faults = ", ".join(f"{count} {fault}" for fault, count in self.dropped.most_common())
        if categories := sorted({answer.category for answer in self.answers if answer.category}):
            faults += f"; refused as {', '.join(categories)}"
        return f"{counted} (dropped: {faults})" if faults else counted

    def to_json(self, origin: dict[str, Any], seed: int) -> dict[str, Any]:
        """The content of a prior file. `origin` names the provider and the model, and holds the user's note."""
        return {
            **asdict(self.belief),
            "object": self._obj.name,
            **origin,
            "kept": len(self.kept),
            "dropped": dict(self.dropped),
            "seed": seed,
            "answers": [answer.to_json() for answer in self.answers],
        }

    def warnings(self) -> Iterator[str]:
        """Reasons to doubt the prior, each with a remedy."""
        scatter = np.std([belief.mean for belief in self.kept], axis=0)
        if (scatter > 1.5 * np.array(self.belief.sigma)).any():
            yield "The answers disagree by more than they admit, so the sigma is too small. Add a --note, or raise it."
        away = shapely.Polygon(self._obj.com_region).distance(shapely.Point(self.belief.mean))
        if away > 0.005:
            yield f"The prior is {100 * away:.1f} cm outside the range that training uses. Check the answers."

    def picture(self, mesh: trimesh.Trimesh | None) -> bytes:
        """A PNG of the answers and the prior on the object's outline."""
        figure, axes = overview(self._obj, mesh)
        x, y = centimetres([belief.mean for belief in self.kept]).T
        axes.plot(x, y, "o", color="#333", ms=3.5, alpha=0.6, mew=0, label=f"{len(x)} answers")
        centre = centimetres(self.belief.mean)
        width, height = 2 * centimetres(self.belief.sigma)
        axes.add_patch(Ellipse(tuple(centre), width, height, fc="none", ec="#d55e00", lw=1.8, zorder=3))
        axes.plot(*centre, "x", color="#d55e00", mew=2, label="prior, ± 1 sigma")
        figure.legend(loc="outside right center", frameon=False)
        return to_png(figure)
