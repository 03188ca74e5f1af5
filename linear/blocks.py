"""Blocks of episodes with a constant mixture, so that K episodes need only about 8 √K passes over the policy set."""

import math
from abc import abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmdp.errors import InputError
from torchmdp.learner import DENSE_WEIGHT_ELEMENT_COUNT, Feedback, PolicySetLearner, Task
from torchmdp.linear.certificate import ScoreThreshold
from torchmdp.linear.pending_sums import list_block_ends
from torchmdp.linear.regression.covariance import DenseBasis
from torchmdp.linear.regression.geometry import count_regression_steps, has_diagonal_covariance
from torchmdp.linear.regression.moments import Precision
from torchmdp.linear.screener import NestedScreener, SelectRows
from torchmdp.policy_sets.feature_means import FeatureMeans
from torchmdp.policy_sets.screening import count_working_set_policies
from torchmdp.policy_sets.visitation import ExactVisitation
from torchmdp.policy_sets.weights import DenseLocalWeights, Weights
from torchmdp.settings import NonNegative, Probability
from torchmdp.utils.pytrees import list_tensors
from torchmdp.utils.registry import get_name
from torchmdp.utils.sharding import Shard


class BlockSchedule(NamedTuple):
    """The current block. It depends only on the episode count, so all seeds of a batch share it."""

    length_factor: Tensor
    """0-d: the block length, as a multiple of √k."""
    start: Tensor
    """0-d: the number of episodes before the block."""

    @staticmethod
    def from_task(task: Task, length_factor: float) -> "BlockSchedule":
        return BlockSchedule(task.constant(length_factor), start=torch.tensor(0))

    @property
    def length(self) -> Tensor:
        """0-d: the number of episodes in the block, which is at least 1."""
        return (self.length_factor * (self.start + 1).double().sqrt()).ceil().long().clamp(min=1)

    def advance_episodes(self, feedback: Feedback) -> tuple["BlockSchedule", Tensor]:
        """Return the schedule after the episodes of `feedback`, and whether they complete the block."""
        assert feedback.played is not None
        episode_count = feedback.episode + feedback.played.sum()
        is_block_complete = episode_count >= self.start + self.length
        return self._replace(start=torch.where(is_block_complete, episode_count, self.start)), is_block_complete


class BlockLearner[State](PolicySetLearner[State]):
    """A policy-set learner whose state has a `block_schedule`, a `geometry` and a `certificate`."""

    block: NonNegative = 0.25
    """The mixture is constant for this multiple of √k episodes, and for at least one."""
    precision: Precision = "auto"
    """The precision of products over the policy set: "double" or "mixed"; "auto" is mixed for large sets."""
    screening: bool = True
    """Compute the rounds of a large set on a working set of its policies. It affects only speed and rounding."""
    delta: Probability = 0.05
    """δ, the failure probability of the regret bound."""

    @property
    @abstractmethod
    def _uses_realised_features(self) -> bool:
        """Whether the regressors are the visited features φ(s_h, a_h), rather than the policy's mean features."""

    def estimate_element_count(self, task: Task) -> int:
        assert task.policies is not None
        step_count, dimension = _get_regression_shape(task)
        episodes_per_update = self.get_episodes_per_update(len(task.policies))
        matrix_size = dimension if has_diagonal_covariance(task, self._has_realised_regressors(task)) else dimension**2
        step_element_count = 12 * matrix_size + 4 * dimension * episodes_per_update
        if task.feedback_model.is_delayed:
            block_count = len(list_block_ends(self.block, task.feedback_model.max_delay))
            step_element_count += 2 * (block_count + episodes_per_update) * matrix_size
        shard = task.policies.shard
        weighted_count = shard.local_policy_count if self.is_built_in else shard.policy_count
        saved_count = (
            DENSE_WEIGHT_ELEMENT_COUNT * shard.policy_count - self._count_weight_elements(task) * weighted_count
        )
        return super().estimate_element_count(task) - saved_count + step_count * step_element_count

    def estimate_shared_element_count(self, task: Task) -> int:
        assert task.policies is not None
        step_count, dimension = _get_regression_shape(task)
        is_diagonal = has_diagonal_covariance(task, self._has_realised_regressors(task))
        step_entry_count = dimension if is_diagonal else dimension * (dimension + 3) // 2
        row_count = task.policies.shard.local_policy_count
        if self._uses_screening(task):
            row_count += count_working_set_policies(len(task.policies))
        # In float64 elements: a float32 table, or a float64 table with its float32 copy.
        elements_per_entry = 0.5 if self._uses_float32_rows(task) else 1.5
        return round(elements_per_entry * row_count * step_count * step_entry_count)

    def build_screener(self, task: Task, state: Any) -> NestedScreener | None:
        if not self._uses_screening(task):
            return None
        assert isinstance(task.policies, ExactVisitation)
        return NestedScreener(self, task.policies, state.geometry)

    def needs_screening(self, state: Any) -> Tensor | None:
        if state.certificate is None:
            return None
        return state.certificate.find_violations(state.geometry.basis, self.get_score_threshold(state))

    def list_sharded_tensors(self, state: Any) -> list[Tensor]:
        basis = state.geometry.basis
        return list_tensors(
            [state.geometry.policy_indices, basis.policy_means if isinstance(basis, DenseBasis) else None]
        )

    def compute_feature_means(self, state: Any, mixture: Any) -> FeatureMeans | Tensor | None:
        if not self.is_built_in:
            return None
        return state.geometry.basis.build_feature_means(self._compute_covariance(state, mixture))

    def reselect_policies(self, state: State) -> State:
        return state

    @abstractmethod
    def list_required_policies(self, state: State) -> Tensor: ...

    @abstractmethod
    def restrict_policy_fields(self, state: State, policy_indices: Tensor, select_rows: SelectRows) -> State: ...

    @abstractmethod
    def expand_policy_fields(self, restricted_state: State, previous_state: State, policy_indices: Tensor) -> State: ...

    @abstractmethod
    def get_score_threshold(self, state: State) -> ScoreThreshold: ...

    @abstractmethod
    def _compute_covariance(self, state: State, mixture: Any) -> Tensor:
        """Return the packed covariance [P, B] under `mixture`, without a pass over the table."""

    def _export_weights(self, local_weights: Tensor, shard: Shard) -> Weights:
        """Return the `weights` of a mixture. A user's subclass receives those of all policies."""
        if shard.rank_count > 1 and self.is_built_in:
            return DenseLocalWeights(local_weights, shard)
        return shard.gather_rows(local_weights)

    def _uses_screening(self, task: Task) -> bool:
        """Return whether to screen. A user's subclass may index the whole set; certificates need realised features."""
        is_large = task.policies is not None and task.policies.is_large
        return self.screening and is_large and self.is_built_in and self._has_realised_regressors(task)

    def _has_realised_regressors(self, task: Task) -> bool:
        """Return whether to regress on realised features. Aggregate feedback supports only mean features."""
        if not (self._uses_realised_features and task.feedback_model.is_aggregate):
            return self._uses_realised_features
        if setting_names := self.model_fields_set & {"estimator", "regressors"}:
            raise InputError(
                f'{get_name(self)} with {min(setting_names)} = "realised" does not support feedback = "aggregate"; '
                "omit that setting to regress on the policies' mean features"
            )
        return False

    def _uses_float32_rows(self, task: Task) -> bool:
        return self._uses_screening(task) and self.precision != "double"

    def _count_weight_elements(self, task: Task) -> int:
        """Return the float64 elements for the weights of one seed and one policy, including temporaries."""
        return DENSE_WEIGHT_ELEMENT_COUNT

    def get_remaining_block_length(self, state: Any, episode: Tensor) -> Tensor:
        return state.block_schedule.start + state.block_schedule.length - episode

    def get_episodes_per_update(self, policy_count: int) -> int:
        # Episodes beyond the end of a block are discarded, and a block longer than E recomputes its mixture.
        return 1 if self.block == 0 else min(512, max(32, 2 ** round(math.log2(policy_count / 16))))


def _get_regression_shape(task: Task) -> tuple[int, int]:
    """Return the number of separate regressions, and the feature count of each."""
    assert task.policies is not None
    step_count = count_regression_steps(task)
    return step_count, task.policies.dimension * task.horizon // step_count


def get_observed_losses(feedback: Feedback, step_count: int) -> Tensor:
    """Return the losses [H, E, B], or their mean over the steps [1, E, B] if there is `step_count` = 1 regression."""
    return feedback.losses if step_count == len(feedback.losses) else feedback.losses.mean(0, keepdim=True)


def scale_targets(centred_losses: Tensor, feedback: Feedback) -> Tensor:
    """Multiply a mean over H steps by √H. It then has the variance of one step, which the rates and bonuses assume."""
    horizon = len(feedback.losses)
    return centred_losses if len(centred_losses) == horizon else math.sqrt(horizon) * centred_losses
