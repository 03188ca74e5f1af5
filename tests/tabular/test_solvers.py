"""Compares each solver with CVXPY, on problems from learner states during a run."""

from itertools import product

import cvxpy as cp
import numpy as np
import pytest
import torch

from support import assert_close, compute_reference_occupancy, make_irregular_mdp, make_runner
from torchmdp.environments import LargeInventory, Lock, RandomTabular
from torchmdp.tabular import (
    UOBREPS,
    UOBREPSC,
    FTRLLogBarrier,
    FTRLShannon,
    FTRLTsallis,
    compute_upper_occupancy,
    project_occupancy,
)
from torchmdp.tabular.solvers.log_barrier import solve_mirror_step

MDPS = {
    "random": RandomTabular().build()[0],
    "lock": Lock(horizon=4).build()[0],
    "irregular": make_irregular_mdp(states=4),
    "inventory": LargeInventory(horizon=4).build()[0],
}
FTRL_LEARNERS = {
    "shannon": FTRLShannon(),
    "shannon-known": FTRLShannon(transitions="known"),
    "tsallis": FTRLTsallis(),
    "tsallis-known": FTRLTsallis(transitions="known"),
    "log-barrier": FTRLLogBarrier(),
}
FTRL_MDP_NAMES = ("lock", "irregular", "inventory")
FTRL_CASES = [
    *product(FTRL_LEARNERS, FTRL_MDP_NAMES, [25]),
    ("shannon", "irregular", 150),
    ("shannon-known", "lock", 150),
    ("tsallis", "lock", 150),
    ("tsallis-known", "inventory", 150),
    ("log-barrier", "inventory", 150),
]
"""tests/reproduce/check_solvers.py runs every pair of learner and MDP for 150 episodes."""
CLARABEL_OPTIONS = {"solver": cp.CLARABEL, "tol_gap_abs": 1e-10, "tol_gap_rel": 1e-10}


def run_learner(mdp_name, learner, episode_count):
    """Return the learner's state after `episode_count` of 300 episodes, with one seed."""
    runner = make_runner(MDPS[mdp_name], learner, episodes=300, seeds=[0])
    runner.run_until_episode(episode_count)
    return runner.state.learner


@pytest.fixture(
    name="state",
    scope="module",
    params=[
        (mdp_name, episode_count) for mdp_name in ("random", "lock", "irregular") for episode_count in (2, 40, 300)
    ],
    ids=str,
)
def make_uob_reps_state(request):
    mdp_name, episode_count = request.param
    return run_learner(mdp_name, UOBREPS(width=0.03), episode_count)


def build_action_sum_matrix(state_count, action_count):
    """Return the matrix [S, S A] that sums each state's pairs."""
    return np.kron(np.eye(state_count), np.ones(action_count))


def build_confidence_polytope(state):
    """Return one flow variable [S A, S] for each step, and the constraints of the state's confidence set."""
    horizon, state_count, action_count = state.allowed.shape
    flows = [cp.Variable((state_count * action_count, state_count), nonneg=True) for _ in range(horizon)]
    constraints, inflow = [], state.initial[:, 0].numpy()
    for step, flow in enumerate(flows):
        low, high = (bound[step].flatten(0, 1)[..., 0].numpy() for bound in state.bounds)
        mass = cp.sum(flow, axis=1)
        broadcast_mass = cp.outer(mass, np.ones(state_count))
        constraints += [
            flow >= cp.multiply(low * (low > 1e-50), broadcast_mass),
            flow <= cp.multiply(high, broadcast_mass),
            build_action_sum_matrix(state_count, action_count) @ mass == inflow,
            cp.multiply(~state.allowed[step].flatten().numpy(), mass) == 0,
        ]
        inflow = cp.sum(flow, axis=0)
    return flows, constraints


def compute_flows(mass, transition):
    """Return q(s, a, s') [H, S A, S] of the first seed."""
    return (mass[:, :, :, None] * transition)[..., 0].flatten(1, 2).numpy()


def test_projection_matches_cvxpy(state):
    losses = torch.from_numpy(np.random.default_rng(0).exponential(size=state.occupancy.log_mass.shape))
    target = state.occupancy._replace(log_mass=state.occupancy.log_mass - losses)
    projection, status = project_occupancy(target, state.bounds, state.initial, state.allowed)
    actual_flows = compute_flows(projection.log_mass.exp(), projection.transition)

    flows, constraints = build_confidence_polytope(state)
    divergences = []
    for flow, target_flow in zip(flows, compute_flows(target.log_mass.exp(), target.transition), strict=True):
        is_positive = target_flow > 0
        divergences.append(cp.sum(-cp.entr(flow[is_positive])) - flow[is_positive] @ np.log(target_flow[is_positive]))
    problem = cp.Problem(cp.Minimize(sum(divergences)), constraints)
    problem.solve(**CLARABEL_OPTIONS, tol_feas=1e-10)

    assert status.residual < 1e-9 and status.iteration_count <= 10
    assert_close(actual_flows, [flow.value for flow in flows], 2e-5)
    for flow, actual_flow in zip(flows, actual_flows, strict=True):
        flow.value = actual_flow
    assert_close(problem.objective.value, problem.solution.opt_val, 1e-7)
    assert max(np.max(constraint.violation()) for constraint in constraints) < 2e-9


def test_upper_occupancy_matches_linear_programme(state):
    policy = UOBREPS().policy(state)
    target_steps, target_states = state.allowed.any(2).nonzero().T
    actual_bounds = compute_upper_occupancy(policy, state.bounds, state.initial, target_steps, target_states[:, None])

    flows, constraints = build_confidence_polytope(state)
    masses = [cp.reshape(cp.sum(flow, axis=1), policy.shape[1:3], order="C") for flow in flows]
    for mass, step_policy in zip(masses, policy[..., 0].numpy(), strict=True):
        constraints.append(mass == cp.multiply(step_policy, cp.outer(cp.sum(mass, axis=1), np.ones(mass.shape[1]))))
    expected_bounds = [
        cp.Problem(cp.Maximize(cp.sum(masses[step][target_state])), constraints).solve(solver=cp.CLARABEL)
        for step, target_state in zip(target_steps.tolist(), target_states.tolist(), strict=True)
    ]
    assert_close(actual_bounds[:, 0], expected_bounds, 1e-6)


def test_projection_converges_with_high_learning_rate():
    learner = UOBREPS(width=0.01, learning_rate=5, baseline=False)
    runner = make_runner(Lock().build()[0], learner, episodes=400, seeds=range(32))
    runner.run_until_episode(400)
    log_mass = runner.state.learner.occupancy.log_mass
    assert log_mass[runner.mdp.tensors.allowed].min() < -50
    assert_close(log_mass.exp().sum((1, 2)), 1, 1e-8)


@pytest.mark.parametrize("episode_count", [2, 150])
@pytest.mark.parametrize("mdp_name", MDPS)
def test_mirror_step_matches_cvxpy(mdp_name, episode_count):
    state = run_learner(mdp_name, UOBREPSC(width=0.03), episode_count)
    mass = state.occupancy.mass
    losses = torch.from_numpy(np.random.default_rng(0).normal(size=mass.shape)) * 0.4 / mass.clamp(min=1e-9)
    occupancy, status = solve_mirror_step(state.occupancy, losses, state.bounds, state.initial, state.allowed)

    flows, constraints = build_confidence_polytope(state)
    previous_flows, objective_terms = compute_flows(*state.occupancy), []
    for flow, previous_flow, step_losses in zip(flows, previous_flows, losses.flatten(1, 2).numpy(), strict=True):
        is_positive = previous_flow > 0
        flow_ratio = cp.multiply(flow[is_positive], 1 / previous_flow[is_positive])
        costs = 1 + (step_losses * previous_flow)[is_positive]
        objective_terms.append(cp.sum(cp.multiply(flow_ratio, costs) - cp.log(flow_ratio)))
    cp.Problem(cp.Minimize(sum(objective_terms)), constraints).solve(**CLARABEL_OPTIONS)

    assert status.residual < 1e-9 and status.iteration_count <= 40
    assert_close(compute_flows(*occupancy), [flow.value for flow in flows], 2e-5)


def build_occupancy_polytope(transitions, initial, is_reachable):
    """Return a variable [H S A] for the occupancy measure, and its constraints under fixed `transitions`."""
    horizon, state_count, action_count = is_reachable.shape
    pair_count = state_count * action_count
    mass = cp.Variable(is_reachable.size, nonneg=True)
    constraints, inflow = [], initial
    for step in range(horizon):
        step_mass = mass[step * pair_count : (step + 1) * pair_count]
        constraints.append(build_action_sum_matrix(state_count, action_count) @ step_mass == inflow)
        inflow = step_mass @ transitions[step].reshape(-1, state_count)
    return mass, [*constraints, cp.multiply(~is_reachable.flatten(), mass) == 0]


def build_regulariser(learner, state, reachable_mass, is_reachable):
    """Return the CVXPY expression of the regulariser of `learner`, with its default settings."""
    regulariser_state = state.iterate.regulariser_state
    if isinstance(learner, FTRLShannon):
        return -cp.sum(cp.entr(reachable_mass)) * (regulariser_state / state.constants.rate_numerator).sqrt().item()
    if isinstance(learner, FTRLTsallis):
        tsallis_term = -cp.sum(cp.sqrt(reachable_mass)) * regulariser_state.sqrt().item() / 2
        return tsallis_term - 0.5 * cp.sum(cp.log(reachable_mass))
    return -regulariser_state.barrier_weight[..., 0].numpy()[is_reachable] @ cp.log(reachable_mass)


@pytest.mark.parametrize("learner_name, mdp_name, episode_count", FTRL_CASES)
def test_regularised_leader_matches_cvxpy(learner_name, mdp_name, episode_count):
    learner = FTRL_LEARNERS[learner_name]
    state = run_learner(mdp_name, learner, episode_count)
    transitions, initial = state.model.polytope.transition[..., 0].numpy(), state.initial[:, 0].numpy()
    is_reachable = compute_reference_occupancy(transitions, initial, state.allowed.numpy()) > 0
    # The cases include substochastic transitions and unreachable pairs.
    if learner_name == "log-barrier":
        assert (transitions.sum(3)[is_reachable] < 1).any()
    if mdp_name == "inventory" and learner.knows_transitions:
        assert (state.allowed.numpy() & ~is_reachable).any()

    mass, constraints = build_occupancy_polytope(transitions, initial, is_reachable)
    reachable_mass = mass[is_reachable.flatten()]
    total_loss = state.iterate.cumulative_losses[..., 0].numpy()[is_reachable] @ reachable_mass
    regulariser = build_regulariser(learner, state, reachable_mass, is_reachable)
    cp.Problem(cp.Minimize(total_loss + regulariser), constraints).solve(**CLARABEL_OPTIONS)

    actual_mass = compute_reference_occupancy(transitions, initial, state.iterate.leader.policy[..., 0].numpy())
    assert_close(actual_mass.flatten(), mass.value, 2e-5)
