"""The base class of oblivious adversaries, whose moves are all determined before the first episode."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmdp.adversaries.base import MAX_EPISODE_COUNT, Adversary, AdversaryContext, AdversaryObservation
from torchmdp.mdp.mdp_tensors import MDPTensors
from torchmdp.tensors import at

_SEGMENT_COUNT_MULTIPLE = 512
"""`end_episodes` is padded to a multiple of this length, so that most schedules share one compilation."""


class SegmentSchedule(NamedTuple):
    """M tables of losses and transitions. A segment is a range of episodes, and segment j uses table j mod M."""

    loss: Tensor
    """[M, H, S, A, K, B] the mean loss of each outcome."""
    probability: Tensor | None
    """[M, H, S, A, K, B] the probability of each outcome; None for the uncorrupted transitions."""
    end_episodes: Tensor
    """For each segment, the index of the first episode of the next segment."""
    segment_index: Tensor
    """0-d: the index of the current segment."""

    @staticmethod
    def from_losses(
        losses: Sequence[Tensor], start_episodes: Sequence[int], probability: Tensor | None = None
    ) -> "SegmentSchedule":
        """Return a schedule whose second and later segments start at the increasing `start_episodes`."""
        padding_count = _SEGMENT_COUNT_MULTIPLE - len(start_episodes) % _SEGMENT_COUNT_MULTIPLE
        end_episodes = torch.tensor([*start_episodes, *[MAX_EPISODE_COUNT] * padding_count])
        loss = torch.stack(torch.broadcast_tensors(*losses))
        return SegmentSchedule(loss, probability, end_episodes, torch.tensor(0))


class Oblivious(Adversary[SegmentSchedule]):
    """An adversary that applies the `SegmentSchedule` that its `init` returns. Its move is the index of a table."""

    is_adaptive = False

    def init(self, context: AdversaryContext) -> SegmentSchedule:
        """Return the schedule. The default has one segment, with the uncorrupted losses."""
        return SegmentSchedule.from_losses([context.mdp.tensors.loss], [])

    def move(self, state: SegmentSchedule, clean: MDPTensors, observation: AdversaryObservation) -> Tensor:
        return state.segment_index % len(state.loss)

    def world(self, state: SegmentSchedule, clean: MDPTensors, move: Tensor) -> MDPTensors:
        probability = clean.probability if state.probability is None else at(state.probability, move)
        return clean._replace(loss=at(state.loss, move), probability=probability)

    def get_repeat_count(self, state: SegmentSchedule, move: Tensor, episode: Tensor) -> Tensor:
        return at(state.end_episodes, state.segment_index) - episode

    def update(self, state: SegmentSchedule, move: Tensor, episode: Tensor, repeat_count: Tensor) -> SegmentSchedule:
        is_segment_finished = episode + repeat_count >= at(state.end_episodes, state.segment_index)
        return state._replace(segment_index=state.segment_index + is_segment_finished)

    def diagnostics(self, state: SegmentSchedule) -> dict[str, Tensor]:
        return {"segment": state.segment_index}

    def get_structure(self) -> Any:
        return Oblivious()
