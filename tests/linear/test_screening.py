"""Working sets, with the size limits reduced so that a set of 2,000 policies has two nested working sets."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import torchmdp
from screening_cases import (
    BOBW_SETTINGS,
    FAST_CONVERGENCE_SETTINGS,
    REDUCED_WORKING_SET_SIZE,
    WeightPenaltyAdversary,
    list_adversaries,
    reduce_size_limits,
    run_all_episodes,
)
from simulated_device import SIMULATED_DEVICE, SimulatedDeviceMode
from support import assert_close, make_geometry, make_runner
from torchmdp import InputError
from torchmdp.adversaries import Attacker, Switch
from torchmdp.builders import random_policies
from torchmdp.engine.batch_runner import BatchRunner
from torchmdp.engine.mixture_evaluator import MixtureEvaluator
from torchmdp.environments import RandomLinear, RandomTabular
from torchmdp.feedback.model import FeedbackModel
from torchmdp.linear import BoBW, EntropyHedge, GeometricHedge, LinUCB, compute_g_optimal_design
from torchmdp.linear.bobw_detection import compute_gap_test_threshold
from torchmdp.linear.certificate import Certificate
from torchmdp.linear.regression.moments import Moments
from torchmdp.policy_sets import occupancy
from torchmdp.policy_sets.policy_set import PolicySet
from torchmdp.policy_sets.weights import build_policy_sampler, gather_weights

LINEAR_MDP = RandomLinear(horizon=2, states=6, dimension=3).build()[0]
POLICIES = random_policies(LINEAR_MDP, 2000)
ADVERSARIES = list_adversaries(attack_budget=1500) | {"user-code": WeightPenaltyAdversary()}


@pytest.fixture(autouse=True)
def use_reduced_size_limits(monkeypatch):
    reduce_size_limits(monkeypatch)


def make_large_runner(
    learner, adversary=None, episodes=3000, seeds=range(2), mdp=LINEAR_MDP, policies=POLICIES, **runner_options
):
    return make_runner(
        mdp,
        learner,
        adversary,
        episodes=episodes,
        seeds=seeds,
        policies=policies,
        is_set_comparator=True,
        **runner_options,
    )


def assert_screening_preserves_metrics(learner, adversary=None, tolerance=1e-7, **runner_options):
    """Assert that the metrics are equal with and without screening, and return the screened runner."""
    runner = make_large_runner(learner, adversary, **runner_options)
    metrics, working_set_sizes = run_all_episodes(runner)
    unscreened_learner = learner.model_copy(update={"screening": False})
    expected, _ = run_all_episodes(make_large_runner(unscreened_learner, adversary, **runner_options))
    assert min(working_set_sizes) < runner.state.policies.policy_count
    assert_close(metrics, expected, tolerance)
    return runner


@pytest.mark.parametrize("adversary_name", ["none", "hidden-switch", "attacker"])
def test_screening_preserves_entropy_hedge(adversary_name):
    assert_screening_preserves_metrics(EntropyHedge(**FAST_CONVERGENCE_SETTINGS), ADVERSARIES[adversary_name])


def test_screening_preserves_delayed_feedback():
    assert_screening_preserves_metrics(
        EntropyHedge(**FAST_CONVERGENCE_SETTINGS), feedback_model=FeedbackModel(delay={"max": 100})
    )


def test_user_adversary_reads_weights_of_whole_set(monkeypatch):
    monkeypatch.setattr(WeightPenaltyAdversary, "get_repeat_count", lambda _, state, move, episode: episode * 0 + 999)
    assert_screening_preserves_metrics(EntropyHedge(**FAST_CONVERGENCE_SETTINGS), ADVERSARIES["user-code"])


@pytest.mark.parametrize(
    "learner",
    [
        GeometricHedge(**FAST_CONVERGENCE_SETTINGS | {"learning_rate": 6}, bonus=0.01, exploration=0.03),
        LinUCB(block=4, bonus=0.2),
    ],
)
def test_screening_preserves_geometric_hedge_and_linucb(learner):
    assert_screening_preserves_metrics(learner, Switch(at=0.7))


def test_screening_preserves_one_hot_features():
    mdp = RandomTabular(horizon=4, states=4, actions=2).build()[0]
    assert_screening_preserves_metrics(
        EntropyHedge(**FAST_CONVERGENCE_SETTINGS), mdp=mdp, policies=random_policies(mdp, 9000)
    )


def list_separated_policies():
    return PolicySet.from_policies(
        LINEAR_MDP, random_policies(LINEAR_MDP, 6000), min_gap=0.2, max_count=2000
    ).policy_table


def trace_bobw(runner):
    """Return the rows (phase, epoch, entry episode) [record, 3, B] and the working-set size after each 500 episodes."""
    phase_records, working_set_sizes = [], []
    while runner.episode < runner.episode_count:
        runner.run_until_episode(runner.episode + 500)
        diagnostics = runner.compute_diagnostics()
        phase_records.append(torch.stack([diagnostics[f"learner/{name}"] for name in ("phase", "epoch", "entered_at")]))
        working_set_sizes.append(runner.working_set.policy_count if runner.working_set else 2000)
    return torch.stack(phase_records), torch.tensor(working_set_sizes)


@pytest.mark.parametrize("gap_test", ["two-moment", "catoni"])
def test_screening_preserves_both_phases_of_bobw(gap_test):
    runner, unscreened_runner = (
        make_large_runner(
            BoBW(**BOBW_SETTINGS, gap_test=gap_test, screening=screening, exit_margin=1e6),
            Switch(at=0.65, hidden=True),
            episodes=7000,
            policies=list_separated_policies(),
        )
        for screening in (True, False)
    )
    (phases, working_set_sizes), (expected_phases, _) = trace_bobw(runner), trace_bobw(unscreened_runner)
    assert torch.equal(phases, expected_phases)
    assert_close(runner.compute_metrics(), unscreened_runner.compute_metrics(), 1e-7)
    assert working_set_sizes[(phases[:, 0] == 2).all(1)].min() < 2000
    assert (runner.compute_diagnostics()["learner/test_8_fired"] > 0).any()


def test_gap_test_scores_match_sample_means():
    runner = make_large_runner(BoBW(**BOBW_SETTINGS), episodes=5000, policies=list_separated_policies())
    runner.run_until_episode(5000)
    state, phase_state = runner.state.learner, runner.state.learner.phase_state
    assert phase_state.is_phase_2.all()
    moments, statistics = state.geometry.moments, phase_state.exit_statistics
    losses = moments.compute_float64_scores(state.geometry.basis.compute_value_coefficients(statistics.estimate_sum))
    gap_sums = phase_state.entry_episode * phase_state.op_solution.gaps + losses - statistics.best_loss_sum
    lower_bounds, upper_bounds = (factor * 5000 * phase_state.op_solution.gaps for factor in (0.39, 1.81))
    threshold = compute_gap_test_threshold(state)
    for score_index, expected_margins in enumerate([lower_bounds - gap_sums, gap_sums - upper_bounds]):
        margins = (
            moments.compute_float64_scores(threshold.coefficients[:, score_index]) - threshold.min_score[score_index]
        )
        assert (margins >= expected_margins).all()
        assert_close(margins, expected_margins, 0.1)


def test_format_5_screening_of_bobw_is_migrated():
    uninterrupted_runner, runner = (
        make_large_runner(
            BoBW(**BOBW_SETTINGS | {"first_length": 999}), episodes=4000, policies=list_separated_policies()
        )
        for _ in range(2)
    )
    uninterrupted_runner.run_until_episode(4000, pause_episode=3500)
    state_dict = uninterrupted_runner.state_dict()
    screenings = [[rows, weights[:, 0], scores[0], start] for rows, weights, scores, start in state_dict["screenings"]]
    runner.load_state_dict(state_dict | {"format_version": 5, "screenings": screenings})
    assert screenings and torch.equal(run_all_episodes(runner, 1)[0], run_all_episodes(uninterrupted_runner, 1)[0])


@pytest.mark.parametrize(
    "mdp", [LINEAR_MDP, RandomTabular(horizon=4, states=4, actions=2).build()[0]], ids=["dense", "one-hot"]
)
@pytest.mark.parametrize("learner", [EntropyHedge(), LinUCB()], ids=["hedge", "linucb"])
def test_mean_features_give_exact_values_only_for_linear_losses(mdp, learner, monkeypatch):
    runner = make_large_runner(learner, mdp=mdp, policies=random_policies(mdp, 3000))
    runner.run_until_episode(50)
    state, mixture, generator = runner.state, learner.policy(runner.state.learner), np.random.default_rng(0)
    occupancy = state.policies.store_occupancy().compute_mixture_occupancy(state.clean, mixture.weights)

    def build_evaluator():
        return MixtureEvaluator(learner, state, state.policies, mixture)

    def assert_exact_value(losses):
        assert_close(build_evaluator().compute_expected_loss(losses), (occupancy * losses).sum((0, 1, 2)), 1e-11)

    assert_close(build_evaluator().compute_occupancy(), occupancy, 1e-13)
    assert_exact_value(torch.from_numpy(generator.random(occupancy.shape)))
    monkeypatch.delattr(PolicySet, "compute_mixture_occupancy")
    assert_exact_value(mdp.features.sample_linear_functions(generator, mdp.horizon, 2))


def test_final_weights_of_working_set_are_stored_sparsely(tmp_path):
    run_options = {
        "env": LINEAR_MDP,
        "policies": POLICIES,
        "episodes": 3000,
        "seeds": 2,
        "engine": "eager",
        "workers": 1,
    }
    learners = [
        {"name": "entropy-hedge", **FAST_CONVERGENCE_SETTINGS, "screening": screening, "label": str(screening)}
        for screening in (True, False)
    ]
    torchmdp.run(**run_options, learner=learners, out=tmp_path, progress=False)
    actual, expected = (curves.weights for curves in torchmdp.load(tmp_path).curves)
    assert_close(actual, expected, 1e-6)
    assert len(torch.load(tmp_path / "checkpoint" / "job-0.pt")["content"]["final_policy"]["weights"]) <= 1000


def test_excluded_policies_are_below_cutoff():
    runner = make_large_runner(EntropyHedge(**FAST_CONVERGENCE_SETTINGS), Switch(at=0.5), episodes=6000)
    checked_count = 0
    while runner.episode < runner.episode_count:
        runner.run_until_episode(runner.episode_count, pause_episode=runner.episode + 1)
        if (working_set := runner.working_set.screener.working_set) is not None:
            block_parameters = runner.state.learner.block_parameters
            logits = runner.state.learner.geometry.moments.compute_float64_scores(block_parameters.logit_coefficients)
            assert (logits.index_fill(0, working_set, -torch.inf) < block_parameters.min_logit).all()
            checked_count += 1
    assert checked_count > 10


def test_certificate_bounds_excluded_scores_for_any_coefficients():
    geometry = make_geometry(LINEAR_MDP, PolicySet.from_policies(LINEAR_MDP, POLICIES), True)
    basis, moments, generator = geometry.basis, geometry.moments, torch.Generator().manual_seed(0)
    reference_coefficients, noise = torch.randn(2, moments.row_length, 400, generator=generator, dtype=torch.float64)
    reference_scores = moments.compute_float64_scores(reference_coefficients)
    max_excluded_score = reference_scores.topk(50, 0).values[-1]
    certificate = Certificate(
        LINEAR_MDP.tensors, basis.compute_pair_scores(reference_coefficients)[:, :, :, None], max_excluded_score[None]
    )
    assert_close(certificate.compute_score_bounds(basis, reference_coefficients)[0], max_excluded_score)
    for coefficients in (
        reference_coefficients + 0.01 * noise,
        reference_coefficients + noise,
        noise,
        -reference_coefficients,
    ):
        scores = moments.compute_float64_scores(coefficients).where(reference_scores <= max_excluded_score, -torch.inf)
        assert (scores.amax(0) <= certificate.compute_score_bounds(basis, coefficients)[0] + 1e-9).all()


@pytest.mark.parametrize("precision", ["double", "mixed"])
def test_resume_is_identical_across_working_sets(precision):
    def build_runner():
        return make_large_runner(
            EntropyHedge(**FAST_CONVERGENCE_SETTINGS, precision=precision), Attacker(loss_budget=900)
        )

    uninterrupted_runner, runner, working_set_sizes = build_runner(), build_runner(), set()
    uninterrupted_runner.run_until_episode(3000)
    for pause_episode in (100, 1500, 3000):
        runner.run_until_episode(3000, pause_episode)
        state_dict, runner = runner.state_dict(), build_runner()
        runner.load_state_dict(state_dict)
        working_set_sizes.add(runner.working_set.policy_count)
    assert len(working_set_sizes) > 1 and not any("geometry" in key for key in state_dict["loop_state"])
    assert torch.equal(runner.compute_metrics(), uninterrupted_runner.compute_metrics())


def test_seed_metrics_are_independent_of_batch():
    batch_metrics, _ = run_all_episodes(make_large_runner(EntropyHedge(**FAST_CONVERGENCE_SETTINGS), seeds=range(3)))
    single_metrics, _ = run_all_episodes(make_large_runner(EntropyHedge(**FAST_CONVERGENCE_SETTINGS), seeds=[2]))
    assert_close(single_metrics[..., 0], batch_metrics[..., 2], 1e-7)


def test_float32_table_matches_float64_softmax():
    runner = make_large_runner(EntropyHedge(**FAST_CONVERGENCE_SETTINGS, precision="mixed"))
    runner.run_until_episode(200)
    state, policy_set = runner.state.learner, runner.state.policies
    assert state.geometry.moments.rows_float64 is None
    block_parameters, mixture = state.block_parameters, runner.loop.learner.policy(state)
    logits = make_geometry(LINEAR_MDP, policy_set, True, "double").moments.compute_float64_scores(
        block_parameters.logit_coefficients
    )
    exploration_rate = block_parameters.rates.exploration_rate
    softmax = logits.where(logits >= block_parameters.min_logit, -torch.inf).softmax(0)
    expected = (1 - exploration_rate) * softmax + exploration_rate * state.design.weights
    assert (expected == 0).any()
    assert_close(gather_weights(mixture.weights), expected, 1e-5)
    expected_value = (expected * policy_set.clean_values).sum(0)
    assert_close(policy_set.compute_mixture_value(mixture.weights, policy_set.clean_values), expected_value, 1e-5)
    quantiles = torch.linspace(0, 0.999, 500, dtype=torch.float64)[:, None].repeat(1, 2)
    expected_indices = torch.searchsorted(expected.cumsum(0).T.contiguous(), quantiles.T.contiguous(), right=True).T
    assert (build_policy_sampler(mixture.weights).sample_indices(quantiles) == expected_indices).double().mean() > 0.99


def test_triton_kernel_matches_torch_pass(monkeypatch, request):
    if "TRITON_INTERPRET" not in os.environ:  # Triton reads it on import, so the test needs a new process
        command = [sys.executable, "-m", "pytest", "-q", request.node.nodeid]
        subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, cwd=request.config.rootpath, check=True)
        return
    monkeypatch.setattr("torchmdp.kernels.fused_policy_table._MAX_PROGRAM_COUNT", 5)
    runner = make_large_runner(EntropyHedge(**FAST_CONVERGENCE_SETTINGS, precision="mixed"), seeds=range(3))
    runner.run_until_episode(200)
    quantiles, values = torch.rand(50, 3, dtype=torch.float64), runner.state.policies.clean_values

    def summarise_mixture():
        mixture = runner.loop.learner.policy(runner.state.learner)
        weights = mixture.weights
        return (
            *mixture[1:],
            weights.convert_to_dense(),
            weights.compute_local_sum(values),
            build_policy_sampler(weights),
        )

    *expected_tensors, expected_sampler = summarise_mixture()
    monkeypatch.setattr(Moments, "_can_use_fused_kernel", True)
    *actual_tensors, actual_sampler = summarise_mixture()
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert_close(actual, expected, 1e-4 * expected.abs().max().item())
    assert (
        actual_sampler.sample_indices(quantiles) == expected_sampler.sample_indices(quantiles)
    ).double().mean() > 0.98


@pytest.mark.parametrize(
    "learner", [EntropyHedge(**FAST_CONVERGENCE_SETTINGS), BoBW(block=4), LinUCB(block=4, bonus=0.2)]
)
def test_large_set_runs_on_device(learner):
    learner = learner.model_copy(update={"precision": "mixed"})
    runner_options = {"episodes": 600, "seeds": [(0, 0, 0)]}

    def run_on_device(device):
        policy_set = PolicySet.from_policies(LINEAR_MDP, POLICIES, device=device)
        runner = BatchRunner(
            LINEAR_MDP, learner, Switch(), policies=policy_set, comparator=policy_set, device=device, **runner_options
        )
        runner.run_until_episode(500)
        runner.load_state_dict(runner.state_dict())
        runner.export_policy()
        return run_all_episodes(runner, record_count=1)[0]

    with SimulatedDeviceMode():
        metrics = run_on_device(SIMULATED_DEVICE)
    assert_close(metrics, run_on_device("cpu"), 1e-3)


def test_sparse_design_bounds_all_leverages():
    geometry = make_geometry(LINEAR_MDP, PolicySet.from_policies(LINEAR_MDP, POLICIES), True)
    design = compute_g_optimal_design(geometry, is_sparse=True)
    assert_close(design.covariance, geometry.moments.compute_covariance(design.weights))
    assert (design.weights > 0).sum() < REDUCED_WORKING_SET_SIZE
    assert geometry.compute_leverages(design.covariance).max() <= 1.0101 * geometry.rank


def test_paper_constants_have_no_cutoff():
    runner = make_large_runner(GeometricHedge(constants="paper"))
    assert runner.working_set is None
    assert (runner.export_policy()["weights"][runner.state.policies.policy_indices] > 0).all()


def test_lazy_search_matches_stored_occupancy():
    lazy_set = PolicySet.from_policies(LINEAR_MDP, POLICIES)
    stored_set, generator = lazy_set.store_occupancy(), np.random.default_rng(0)
    for noise_scale in (0, 1e-3, 1e-2, 1, 1e-3):
        noise = torch.from_numpy(generator.random((*LINEAR_MDP.tensors.allowed.shape, 3)))
        mdp_tensors = LINEAR_MDP.tensors.replace_loss(LINEAR_MDP.tensors.mean_loss + noise_scale * noise)
        for actual, expected in zip(
            *(policy_set.find_best_policy(mdp_tensors) for policy_set in (lazy_set, stored_set)), strict=True
        ):
            assert_close(actual, expected, 1e-12)


@pytest.mark.parametrize("step_count", [1, 3], ids=["stationary", "non-stationary"])
def test_scattered_occupancies_match_forward_recursion(step_count):
    mdp = RandomLinear(horizon=3).build()[0]
    clean, actions = mdp.tensors._replace(probability=mdp.tensors.probability[-step_count:]), random_policies(mdp, 50)
    assert clean.is_dense
    expected = occupancy.compute_occupancies(clean, actions, can_scatter=False)
    assert_close(occupancy.compute_occupancies(clean, actions), expected, 1e-14)


def test_oversized_set_is_rejected_with_rank_count(monkeypatch):
    monkeypatch.setenv("TORCHMDP_MEMORY_GB", "18")
    with pytest.raises(InputError, match=r"100,000,000 policies needs about [\d.]+ GB .* over \d+ ranks"):
        torchmdp.run("million-policies", policies={"random": 1e8})
