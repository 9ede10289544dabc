"""From a model's replies to one prior."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import shapely
import trimesh
from matplotlib.patches import Ellipse

from phys2real.errors import Phys2RealError
from phys2real.estimation.belief import Belief
from phys2real.estimation.vision.question import Fault, Question, Reply, judge
from phys2real.estimation.vision.survey import cache_folder
from phys2real.objects.model import PushObject
from phys2real.objects.picture import overview, to_png


@dataclass(frozen=True)
class Answer:
    photo: str
    verdict: Belief | Fault
    reasoning: str

    def to_json(self) -> dict[str, Any]:
        stated = asdict(self.verdict) if isinstance(self.verdict, Belief) else {"dropped": self.verdict}
        return {"photo": self.photo, **stated, "reasoning": self.reasoning}


class VisionPrior:
    """The mean of the estimates, with the mean of their stated sigmas. Their scatter would be far too confident."""

    def __init__(self, obj: PushObject, replies: Mapping[Question, Reply]) -> None:
        self._obj = obj
        self.answers = [Answer(asked.photo.name, *judge(reply, obj)) for asked, reply in replies.items()]
        self.kept = [answer.verdict for answer in self.answers if isinstance(answer.verdict, Belief)]
        self.dropped = Counter(answer.verdict for answer in self.answers if isinstance(answer.verdict, str))
        needed = max(min(3, len(self.answers)), math.ceil(len(self.answers) / 3))
        if len(self.kept) < needed:
            doubt = (
                "A sigma of zero means that the model sees another object. " if self.dropped["sigma of zero"] else ""
            )
            raise Phys2RealError(
                f"No prior was written: {self.tally}, and {needed} are needed. {doubt}Try clearer photos, a --note or "
                f"another --model; another --seed asks afresh. The replies are in {cache_folder()}."
            )
        means, sigmas = zip(*((belief.mean, belief.sigma) for belief in self.kept), strict=True)
        self.belief = Belief(np.mean(means, axis=0).tolist(), np.mean(sigmas, axis=0).tolist())

    @property
    def tally(self) -> str:
        faults = ", ".join(f"{count} {fault}" for fault, count in self.dropped.most_common())
        return f"{len(self.kept)} of {len(self.answers)} answers count" + (f" (dropped: {faults})" if faults else "")

    def warnings(self) -> Iterator[str]:
        if (np.std([belief.mean for belief in self.kept], axis=0) > 1.5 * np.array(self.belief.sigma)).any():
            yield "The answers disagree by more than they admit, so the sigma is too small. Add a --note, or raise it."
        if (away := shapely.Polygon(self._obj.com_region).distance(shapely.Point(self.belief.mean))) > 0.005:
            yield f"The prior is {100 * away:.1f} cm outside the range that training uses. Check the answers."

    def picture(self, mesh: trimesh.Trimesh | None) -> bytes:
        figure, axes = overview(self._obj, mesh)
        x, y = 100 * np.array([belief.mean for belief in self.kept]).T
        axes.plot(x, y, "o", color="#333", ms=3.5, alpha=0.6, mew=0, label=f"{len(x)} answers")
        centre, (width, height) = 100 * np.array(self.belief.mean), 200 * np.array(self.belief.sigma)
        axes.add_patch(Ellipse(tuple(centre), width, height, fc="none", ec="#d55e00", lw=1.8, zorder=3))
        axes.plot(*centre, "x", color="#d55e00", mew=2, label="prior, ± 1 sigma")
        figure.legend(loc="outside right center", frameon=False)
        return to_png(figure)
