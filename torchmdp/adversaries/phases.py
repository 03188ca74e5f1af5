"""An adversary whose losses alternate between two offsets."""

from itertools import accumulate
from typing import Annotated

from pydantic import Field

from torchmdp.adversaries.base import AdversaryContext
from torchmdp.adversaries.oblivious import Oblivious, SegmentSchedule
from torchmdp.settings import Count

_PHASE_COUNT = 256
"""The number of scheduled phases, which spans 10^11 episodes at the minimum `growth`."""
_MAX_PHASE_LENGTH = 1e16
"""The maximum episode count of a phase, which prevents the sum of the phase lengths from overflowing int64."""


class Phases(Oblivious):
    """Halves every loss, and adds 1/2 in alternate phases. Losses are not i.i.d.; the optimal policy is unchanged."""

    name = "phases"

    length: Count = 10
    """The number of episodes in the first phase."""
    growth: Annotated[float, Field(ge=1.1, le=10)] = 1.6
    """The ratio of the length of each phase to that of the previous phase."""

    def init(self, context: AdversaryContext) -> SegmentSchedule:
        phase_lengths = (
            round(min(self.length * self.growth**phase, _MAX_PHASE_LENGTH)) for phase in range(_PHASE_COUNT)
        )
        halved_loss = context.mdp.tensors.loss / 2
        return SegmentSchedule.from_losses([halved_loss, halved_loss + 0.5], list(accumulate(phase_lengths)))
