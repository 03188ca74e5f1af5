"""Runs on a screened policy set, for the tests of working sets at reduced sizes and for the checks at full size."""

import torch

from torchmdp.adversaries import Adversary, Attacker, Switch, Trap

REDUCED_WORKING_SET_SIZE = 480
FAST_CONVERGENCE_SETTINGS = {"block": 4, "learning_rate": 12, "cutoff": 1}
"""Settings with long blocks, under which the weights concentrate within 3,000 episodes."""
BOBW_SETTINGS = FAST_CONVERGENCE_SETTINGS | {
    "learning_rate": 2,
    "bonus": 0.03,
    "exploration": 0.1,
    "deviation": 2.0**-15,
    "first_length": 25,
}
"""Settings under which `bobw` enters phase 2 within 4,000 episodes, for a minimum gap of 0.2."""


def reduce_size_limits(monkeypatch, size_ratio=2):
    monkeypatch.setattr("torchmdp.policy_sets.occupancy.MAX_SMALL_SET_SIZE", 500)
    monkeypatch.setattr("torchmdp.policy_sets.screening.MIN_WORKING_SET_SIZE", REDUCED_WORKING_SET_SIZE)
    monkeypatch.setattr("torchmdp.policy_sets.screening._SIZE_RATIO", size_ratio)
    monkeypatch.setattr("torchmdp.linear.screener._MAX_OCCUPIED_FRACTION", 0.8)
    monkeypatch.setattr("torchmdp.engine.working_set._SHRINK_GROWTH_FACTOR", 1.6)


class WeightPenaltyAdversary(Adversary):
    """User code whose losses depend on the index of each seed's most probable policy in the whole set."""

    def init(self, context):
        return torch.tensor(0.02, dtype=torch.float64)

    def move(self, state, clean, observation):
        index_parity = observation.weights.argmax(0) % 2
        return (1 - state) * clean.mean_loss + state * observation.policy * index_parity


def list_adversaries(attack_budget):
    return {
        "none": None,
        "switch": Switch(),
        "hidden-switch": Switch(hidden=True),
        "trap": Trap(),
        "attacker": Attacker(loss_budget=attack_budget),
    }


def run_all_episodes(runner, record_count=4):
    """Return the metrics [record, 4, B] at evenly spaced episodes, and the set of working-set sizes at them."""
    metrics, working_set_sizes = [], set()
    for record_index in range(1, record_count + 1):
        runner.run_until_episode(runner.episode_count * record_index // record_count)
        metrics.append(runner.compute_metrics())
        working_set_sizes.add(runner.working_set and runner.working_set.policy_count)
    return torch.stack(metrics).cpu(), working_set_sizes
