"""Computes the outputs of a batch from its loop state: regret metrics, diagnostics and the next policy."""

from typing import Any

import torch
from torch import Tensor

from torchmdp.engine.batch_setup import BatchSetup
from torchmdp.engine.comparator import ComparatorEvaluator
from torchmdp.engine.loop_state import LoopState
from torchmdp.learner import get_weights
from torchmdp.mdp.dynamic_programming import normalise_policy
from torchmdp.policy_sets.policy_set import AllPolicies, PolicySet
from torchmdp.policy_sets.weights import Weights, select_local_weights
from torchmdp.regret import metrics
from torchmdp.regret.final_comparator import FinalComparatorLog


class BatchMetrics:
    """Computes the metrics of one batch. The caller adds the corruption log of each chunk to `corruption_history`."""

    def __init__(self, setup: BatchSetup, initial_state: LoopState, first_move: Any) -> None:
        self._setup, clean_tensors = setup, initial_state.clean
        adversary, comparator_transitions = setup.loop.adversary, setup.comparator_transitions
        self._comparator = ComparatorEvaluator.from_state(initial_state, adversary, first_move, comparator_transitions)
        self.corruption_history = self._comparator.corruption_history
        assert initial_state.comparator is not None
        self._clean_optimal_loss = initial_state.comparator.compute_optimal_value(clean_tensors, "none")
        is_thesis_regret = setup.comparator_transitions == "uncorrupted" and isinstance(setup.comparator, AllPolicies)
        self.final_comparator = FinalComparatorLog({} if is_thesis_regret else None)

    def update_search(self, state: LoopState, episode: int) -> LoopState:
        """Return `state` with the `search_result` that `compute_metrics` reads after `episode` episodes."""
        adversary = self._setup.loop.adversary
        is_adaptive = adversary is not None and adversary.is_adaptive
        return self._comparator.update_search(state, episode, self._setup.episode_count, is_adaptive)

    def compute_metrics(self, state: LoopState, episode: int) -> Tensor:
        """Return the metrics [4, B] of `METRIC_NAMES` after `episode` episodes, in the user's units."""
        mdp = self._setup.mdp
        comparator_loss = self._comparator.compute_loss(state, episode)
        loss_metrics = metrics.compute_metrics(state.regret_sums, episode, self._clean_optimal_loss, comparator_loss)
        return metrics.convert_to_user_units(loss_metrics, mdp.units, episode * mdp.horizon)

    def compute_diagnostics(self, state: LoopState, episode: int) -> dict[str, Tensor]:
        """Return the diagnostics, float64 [B], by metric tag."""
        setup = self._setup
        learner, adversary = setup.loop.learner, setup.loop.adversary
        diagnostics = _prefix_tags("learner", learner.diagnostics(state.learner))
        if adversary is not None:
            diagnostics |= _prefix_tags("adversary", adversary.diagnostics(state.adversary))
        if state.policies is not None and state.regret_sums.group_losses is not None:
            standard_error = metrics.compute_standard_error(state.regret_sums, episode, state.clean, state.policies)
            diagnostics["regret/standard_error"] = standard_error * setup.mdp.units.scale
        if state.search_result is not None:
            diagnostics[metrics.LOWER_BOUND_METRIC] = torch.full_like(
                state.episode, bool(self.corruption_history.total_episode_count)
            )
        seed_count = len(setup.seeds)
        return {
            metric_tag: metric_value.to(setup.device, torch.float64).expand(seed_count)
            for metric_tag, metric_value in diagnostics.items()
        }

    def export_policy(self, state: LoopState) -> dict[str, Tensor]:
        """Return the next episode's `policy` [H, S, A, B] and a policy-set learner's `weights`, on the CPU.

        `weights` is indexed like the user's list of policies. On a working set, it has only the rows `weight_indices`
        [W, B] of the `input_count` [B] rows. A simulator has no tabular `policy`. Only rank 0 receives `weights`.
        """
        policy, policy_set = self._setup.loop.learner.policy(state.learner), state.policies
        if policy_set is None:
            return {"policy": policy.cpu().contiguous()}
        exported_tensors = self._export_weights(policy_set, get_weights(policy))
        if policy_set.samples is not None:
            return exported_tensors
        markov_policy = normalise_policy(policy_set.compute_mixture_occupancy(state.clean, get_weights(policy)))
        return {"policy": markov_policy.cpu()} | exported_tensors

    def _export_weights(self, policy_set: PolicySet, weights: Weights) -> dict[str, Tensor]:
        whole_set, shard, seed_count = self._setup.policies, policy_set.shard, len(self._setup.seeds)
        assert whole_set is not None
        input_count = whole_set.shard.compute_max(whole_set.policy_indices) + 1
        input_indices = shard.gather_rows_on_rank_zero(policy_set.policy_indices.cpu())
        rows = shard.gather_rows_on_rank_zero(select_local_weights(weights, shard).convert_to_dense().float().cpu())
        if policy_set.policy_count < whole_set.policy_count:
            weight_indices = input_indices[:, None].expand_as(rows)
            return {"weights": rows, "weight_indices": weight_indices, "input_count": input_count.repeat(seed_count)}
        return {
            "weights": torch.zeros(int(input_count) * (shard.rank == 0), seed_count).index_put_((input_indices,), rows)
        }


def _prefix_tags(tag_prefix: str, metrics_by_name: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{tag_prefix}/{metric_name}": metric_value for metric_name, metric_value in metrics_by_name.items()}
