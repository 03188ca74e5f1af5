"""Compares the FTRL solvers with CVXPY after 150 episodes on every MDP. The unit tests use one MDP per learner."""

import runpy
from pathlib import Path

import pytest

# `import tabular.test_solvers` would resolve to the library's `tabular` directory.
SOLVER_TESTS = runpy.run_path(str(Path(__file__).parents[1] / "tabular" / "test_solvers.py"))


@pytest.mark.parametrize("mdp_name", SOLVER_TESTS["FTRL_MDP_NAMES"])
@pytest.mark.parametrize("learner_name", SOLVER_TESTS["FTRL_LEARNERS"])
def test_regularised_leader_matches_cvxpy_after_150_episodes(learner_name, mdp_name):
    SOLVER_TESTS["test_regularised_leader_matches_cvxpy"](learner_name, mdp_name, 150)
