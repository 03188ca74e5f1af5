"""Nested working sets of a large policy set. Each is screened from the next larger one, so few passes read all rows."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from torchmdp.linear.certificate import Certificate, ScoreThreshold, compute_pair_scores
from torchmdp.linear.regression.geometry import Geometry, select_geometry
from torchmdp.policy_sets.occupancy import LazyOccupancy
from torchmdp.policy_sets.screening import get_next_working_set_size
from torchmdp.policy_sets.visitation import ExactVisitation
from torchmdp.utils.pytrees import map_tensors

_MAX_OCCUPIED_FRACTION = 0.5
"""A working set is created only if its required policies are at most this fraction of its size."""
_MIN_LIFETIME_BLOCK_COUNT = 3
"""The cost of a screening, in rounds. A screening that was valid for fewer blocks is repeated at the next shrink."""
_MARGIN_CHUNK_SIZE = 2**16
_RELATIVE_SCORE_TOLERANCE = 1e-11
_CERTIFICATE_LEVEL_COUNT = 8
"""Certificates are padded to this L, so that all set sizes share one compiled program."""

type SelectRows = Callable[[Tensor], Tensor]
"""Maps a tensor with the rows of this rank's policies to the rows of the working set."""


class ScreenedLearner[State](Protocol):
    """A learner whose state has the fields `geometry`, `block_schedule` and `certificate`."""

    def get_score_threshold(self, state: State) -> ScoreThreshold:
        """Return the threshold of the current block, without branching on tensor values."""

    def list_sharded_tensors(self, state: State) -> list[Tensor]: ...

    def list_required_policies(self, state: State) -> Tensor:
        """Return the indices of the policies that every working set must contain, regardless of their scores."""

    def restrict_policy_fields(self, state: State, policy_indices: Tensor, select_rows: SelectRows) -> State:
        """Return `state` with its other per-policy fields and indices on the ascending `policy_indices`."""

    def expand_policy_fields(self, restricted_state: State, previous_state: State, policy_indices: Tensor) -> State:
        """Invert `restrict_policy_fields`, taking per-policy constants from the unrestricted `previous_state`."""

    def reselect_policies(self, state: State) -> State:
        """Return `state` after repeating any choice of policy that an invalid working set may have affected."""


class Screening(NamedTuple):
    policy_indices: Tensor
    """[W] the retained policies, as ascending indices into the whole set."""
    coefficients: Tensor
    """[P, ..., B] the coefficients at the time of the screening."""
    max_excluded_score: Tensor
    """[..., B] the maximum score of the excluded policies."""
    block_start: Tensor
    """0-d: the first episode of the block in which the screening ran."""


class NestedScreener:
    """The `Screener` of the linear learners."""

    def __init__(self, learner: ScreenedLearner[Any], visitation: ExactVisitation, geometry: Geometry) -> None:
        self._learner, self._visitation = learner, visitation
        self._screenings: list[Screening] = []
        self._geometries = [geometry]
        """The geometry of the whole set, followed by that of each of `_screenings`."""
        self._policy_tensors: list[Tensor] = []
        """The result of `list_sharded_tensors` at the last update."""
        self._selected_rows: dict[Tensor, Tensor] = {}

    @property
    def working_set(self) -> Tensor | None:
        return self._screenings[-1].policy_indices if self._screenings else None

    def update_working_set(self, state: Any, should_shrink: bool) -> Any:
        threshold = self._learner.get_score_threshold(state)
        valid_count = min(self._count_valid_screenings(threshold), self._count_complete_screenings(state))
        is_invalid = valid_count < len(self._screenings)
        if is_invalid:
            valid_episode_count = state.block_schedule.start - self._screenings[valid_count].block_start
            should_shrink |= bool(valid_episode_count >= _MIN_LIFETIME_BLOCK_COUNT * state.block_schedule.length - 1)
            self._truncate_screenings(valid_count)
        while should_shrink and (screening := self._screen_policies(state, threshold)):
            self._append_screening(screening)
        if is_invalid:
            return self.expand_state(self._learner.reselect_policies(self.restrict_state(state)), state)
        return state

    def restrict_state(self, state: Any) -> Any:
        if not self._screenings:
            return state
        padding_screenings = self._screenings[-1:] * (_CERTIFICATE_LEVEL_COUNT - len(self._screenings))
        clean, pair_scores, max_excluded_scores = self._build_certificate(self._screenings + padding_screenings)
        seed_count = self._learner.get_score_threshold(state).min_score.shape[-1]  # the fused backend traces one seed
        certificate = Certificate(
            clean, pair_scores[..., :seed_count].contiguous(), max_excluded_scores[..., :seed_count].contiguous()
        )
        state = self._learner.restrict_policy_fields(state, self._screenings[-1].policy_indices, self._select_rows)
        return state._replace(geometry=self._geometries[-1], certificate=certificate)

    def expand_state(self, restricted_state: Any, previous_state: Any) -> Any:
        if not self._screenings:
            return restricted_state
        policy_indices = self._screenings[-1].policy_indices
        state = self._learner.expand_policy_fields(restricted_state, previous_state, policy_indices)
        return state._replace(geometry=previous_state.geometry, certificate=None)

    def state_dict(self) -> list[list[Tensor]]:
        return [[tensor.cpu() for tensor in screening] for screening in self._screenings]

    def load_state_dict(self, state_dict: list[list[Any]]) -> None:
        self._truncate_screenings(0)
        device = self._geometries[0].rank.device
        for tensors in state_dict:
            self._append_screening(Screening(*map_tensors(lambda tensor: tensor.to(device), tensors)))

    def _build_certificate(self, screenings: list[Screening]) -> Certificate:
        assert isinstance(self._visitation.occupancy, LazyOccupancy)
        coefficients = torch.stack([screening.coefficients for screening in screenings], 1)
        return Certificate(
            self._visitation.occupancy.clean,
            compute_pair_scores(self._geometries[0].basis, coefficients),
            torch.stack([screening.max_excluded_score for screening in screenings]),
        )

    def _find_violations(self, screenings: list[Screening], threshold: ScoreThreshold) -> Tensor:
        """Return the mask [L] of invalid screenings, with a tolerance for the compiled loop's different rounding."""
        min_score = threshold.min_score - _RELATIVE_SCORE_TOLERANCE * (1 + threshold.coefficients.abs().sum(0))
        certificate, basis = self._build_certificate(screenings), self._geometries[0].basis
        return certificate.find_violations(basis, threshold._replace(min_score=min_score)).flatten(1).any(1)

    def _count_valid_screenings(self, threshold: ScoreThreshold) -> int:
        """Return the number of leading screenings whose excluded scores are provably below `threshold`."""
        return int((~self._find_violations(self._screenings, threshold)).cumprod(0).sum()) if self._screenings else 0

    def _count_complete_screenings(self, state: Any) -> int:
        """Return the number of screenings that contain all required policies.

        A policy outside the working set can become required only if the learner replaces a per-policy tensor.
        """
        previous_tensors, self._policy_tensors = self._policy_tensors, self._learner.list_sharded_tensors(state)
        if list(map(id, previous_tensors)) == list(map(id, self._policy_tensors)):
            return len(self._screenings)
        self._selected_rows.clear()
        required_indices = self._learner.list_required_policies(state)
        return sum(bool(torch.isin(required_indices, screening.policy_indices).all()) for screening in self._screenings)

    def _select_rows(self, local_table: Tensor) -> Tensor:
        """Return the working set's rows of a per-policy tensor of the whole set. The cache avoids communication."""
        if local_table not in self._selected_rows:
            policy_indices = self._screenings[-1].policy_indices
            self._selected_rows[local_table] = self._visitation.shard.select_rows(local_table, policy_indices)
        return self._selected_rows[local_table]

    def _screen_policies(self, state: Any, threshold: ScoreThreshold) -> Screening | None:
        """Return the policies of the current working set with the largest score margins over `threshold`.

        Return None if the next smaller size cannot contain the required policies.
        """
        moments = self._geometries[-1].moments
        working_set_size, shard = get_next_working_set_size(moments.policy_count), moments.shard
        if not working_set_size:
            return None
        scores = moments.compute_scores_by_seed(threshold.coefficients.flatten(1))
        min_score = threshold.min_score.to(scores.dtype).reshape(-1, 1)
        score_margins = torch.cat([(chunk - min_score).amax(0) for chunk in scores.split(_MARGIN_CHUNK_SIZE, 1)])
        required_indices = self._convert_to_working_indices(self._learner.list_required_policies(state))
        score_margins[shard.list_local_rows(required_indices)] = torch.inf
        if shard.compute_sum(score_margins >= 0) > _MAX_OCCUPIED_FRACTION * working_set_size:
            return None
        retained_indices = shard.find_top_indices(score_margins, working_set_size, is_sorted=False).sort().values
        is_retained = torch.zeros_like(score_margins, dtype=torch.bool)
        is_retained[shard.list_local_rows(retained_indices)] = True
        max_excluded_score = shard.compute_max(scores.masked_fill_(is_retained, -torch.inf).T).double()
        if self._screenings:
            retained_indices = self._screenings[-1].policy_indices[retained_indices]
        max_excluded_score = max_excluded_score.view(threshold.min_score.shape)
        screening = Screening(retained_indices, threshold.coefficients, max_excluded_score, state.block_schedule.start)
        return None if self._find_violations([screening], threshold).any() else screening

    def _append_screening(self, screening: Screening) -> None:
        policy_indices = screening.policy_indices
        self._geometries.append(
            select_geometry(
                self._geometries[-1],
                self._convert_to_working_indices(policy_indices),
                self._visitation.select_policies(policy_indices),
                needs_float64=not get_next_working_set_size(len(policy_indices)),
            )
        )
        self._screenings.append(screening)
        self._selected_rows.clear()

    def _truncate_screenings(self, screening_count: int) -> None:
        del self._screenings[screening_count:], self._geometries[screening_count + 1 :]
        self._selected_rows.clear()

    def _convert_to_working_indices(self, policy_indices: Tensor) -> Tensor:
        """Return the indices in the current working set of `policy_indices`, which it must contain."""
        if not self._screenings:
            return policy_indices
        return torch.searchsorted(self._screenings[-1].policy_indices, policy_indices)
