"""All that one `eval` or `train` measured."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from phys2real.evaluation.comparison import Comparison, OverObjects, Pooled, RunPairing, pool_objects
from phys2real.evaluation.grid import Evaluation
from phys2real.evaluation.robustness import Envelope, SweepPoint
from phys2real.evaluation.suite import SuiteRow


@dataclass(frozen=True)
class Findings:
    evaluations: Sequence[Evaluation]
    """One for each object and run, or for each engine that one run was tried on."""
    sweep: Sequence[SweepPoint] = ()
    envelope: Envelope | None = None
    """With `sweep`, variations of the first evaluation."""
    comparison: Comparison | None = None
    pairings: Sequence[RunPairing] = ()
    pooled: Sequence[Pooled] = ()
    suite: Sequence[SuiteRow] = ()
    """If the evaluations are those of the suite: its table."""

    @property
    def over_objects(self) -> list[OverObjects]:
        return pool_objects(self.evaluations)

    def extras_to_json(self) -> dict[str, Any]:
        """Those parts beside the evaluations that were measured."""
        extras = {
            "sweep": [point.to_json() for point in self.sweep],
            "envelope": self.envelope.to_json() if self.envelope else None,
            "comparison": self.comparison.to_json() if self.comparison else None,
            "pairings": [pairing.to_json() for pairing in self.pairings],
            "pooled": [pooled.model_dump() for pooled in self.pooled],
            "over_objects": [each.model_dump() for each in self.over_objects],
        }
        return {name: content for name, content in extras.items() if content}
