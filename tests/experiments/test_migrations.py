"""Resuming the runs and agents that earlier releases stored."""

import json
import shutil

import numpy as np
import pytest
import torch

import torchmdp
from record_release import EXPERIMENTS, make_agent, run_episodes
from stored_runs import EAGER_RUN_OPTIONS, check_recorded_results, check_run_resumes, extract_release
from support import assert_close, make_runner
from torchmdp import InputError
from torchmdp.checkpoint import migrations
from torchmdp.checkpoint.migrations import ImpliedSetting, apply_implied_settings, list_changed_settings
from torchmdp.environments import RandomLinear
from torchmdp.experiments.cli import main
from torchmdp.linear import LSVIUCB
from torchmdp.tabular import UOBREPSC, Corral
from torchmdp.utils.pytrees import get_named_tensors

pytestmark = pytest.mark.usefixtures("skip_reports")


@pytest.fixture
def format_2_directory(tmp_path):
    return extract_release(2, tmp_path)


@pytest.mark.parametrize("experiment_name", EXPERIMENTS)
@pytest.mark.parametrize("version", [2, 3, 4, 5])
def test_stored_run_resumes_to_recorded_results(version, experiment_name, tmp_path):
    check_run_resumes(extract_release(version, tmp_path), experiment_name)


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5])
def test_stored_agents_resume_to_recorded_policies(version, tmp_path):
    for learner_name, recording in torch.load(extract_release(version, tmp_path) / "agents.pt").items():
        migrated_agent, agent = make_agent(learner_name), make_agent(learner_name)
        migrated_agent.load_state_dict(recording["state"])
        agent.load_state_dict(migrated_agent.state_dict())
        assert_close(run_episodes(agent, len(recording["policies"])), recording["policies"])


def test_format_4_run_is_extended_with_implied_settings(tmp_path):
    release_directory = extract_release(4, tmp_path)
    results = torchmdp.run(release_directory / "gym.toml", out=release_directory / "gym", seeds=3, **EAGER_RUN_OPTIONS)
    expected = np.loadtxt(release_directory / "gym.csv", delimiter=",", skiprows=1, usecols=5)
    assert_close(np.concatenate([curves.regret[:, :2].flatten() for curves in results.curves]), expected)
    assert results["lsvi-ucb"].settings["separate_actions"] is False


def test_format_4_regression_of_horizon_1_is_migrated():
    mdp = RandomLinear(horizon=1, dimension=3).build()[0]
    initial_tensors = get_named_tensors(make_runner(mdp, LSVIUCB(), seeds=[0]).state.learner)
    gram = torch.eye(3, dtype=torch.float64)[None, :, :, None]
    saved_tensors = {
        "gram": gram,
        "loss_sums": torch.zeros(1, 3, 1),
        "successor_sums": torch.zeros(1, mdp.states, 3, 1),
    }
    saved_tensors = {f".regression.{name}": tensor for name, tensor in saved_tensors.items()}
    migrated_tensors = migrations.migrate_tensors(saved_tensors, initial_tensors, 4)
    assert migrated_tensors.keys() == {f".regression.{name}" for name in ("inverse_gram", "leverages", "loss_sums")}
    for key, tensor in migrated_tensors.items():
        assert tensor.shape == initial_tensors[key].shape
        assert_close(tensor, initial_tensors[key])


def test_unfinished_legacy_run_resumes_in_its_default_directory(format_2_directory, monkeypatch):
    monkeypatch.chdir(format_2_directory)
    config_digest = json.loads((format_2_directory / "schedule/checkpoint/experiment.json").read_text())["identity"]
    directory = shutil.copytree("schedule", format_2_directory / "runs" / f"schedule-{config_digest[:8]}")
    for _ in range(2):  # the second command reads the upgraded manifest
        assert main(["run", "schedule.toml"]) == 0 and list(directory.parent.iterdir()) == [directory]
    results = torchmdp.load(directory)
    check_recorded_results(results, "schedule.csv")
    assert (results.settings["comparator_transitions"], results.settings["policies"]["size"]) == ("uncorrupted", 2)

    (directory / "summary.json").write_text('{"finished": true}')
    assert main(["run", "schedule.toml"]) == 0
    (new_directory,) = set(directory.parent.iterdir()) - {directory}
    settings = torchmdp.load(new_directory).settings
    assert (settings["comparator_transitions"], settings["policies"]["size"]) == ("actual", 3)


@pytest.mark.parametrize(
    "overrides, expected_message",
    [
        ({"comparator_transitions": "actual"}, "other settings: comparator_transitions"),
        ({"policies": {"file": "other.npz"}}, "other arrays"),
    ],
)
def test_legacy_run_rejects_different_experiment(format_2_directory, overrides, expected_message):
    np.savez(format_2_directory / "other.npz", policies=np.load(format_2_directory / "policies.npz")["policies"][::-1])
    with pytest.raises(InputError, match=expected_message):
        torchmdp.run(
            format_2_directory / "schedule.toml", out=format_2_directory / "schedule", **overrides, **EAGER_RUN_OPTIONS
        )


def test_missing_format_2_key_is_reported(format_2_directory):
    path = format_2_directory / "sweep" / "checkpoint" / "job-0.pt"
    record = torch.load(path)
    del record["content"]["state"]["position"][".learner.losses"]
    torch.save(record, path)
    with pytest.raises(InputError, match=r"job-0.pt cannot be resumed: checkpoint key '.learner.loss_sums' is missing"):
        torchmdp.run(format_2_directory / "sweep.toml", out=format_2_directory / "sweep", **EAGER_RUN_OPTIONS)


def test_invalid_format_2_manifest_is_reported(format_2_directory):
    path = format_2_directory / "sweep" / "checkpoint" / "experiment.json"
    path.write_text(path.read_text().replace('"first_seed"', '"first_seef"'))
    with pytest.raises(InputError, match=r"experiment\.json is damaged"):
        torchmdp.load(format_2_directory / "sweep")


def test_implied_setting_replaces_only_defaults_of_earlier_formats(monkeypatch):
    monkeypatch.setattr(migrations, "IMPLIED_SETTINGS", [ImpliedSetting(2, "UOBREPSC", "width", 0.7)])
    learners = (UOBREPSC(), UOBREPSC(width=0.2), UOBREPSC(constants="paper"))
    assert [apply_implied_settings(learner, 2).width for learner in learners] == [0.7, 0.2, 1]
    assert [apply_implied_settings(Corral(), version).base.width for version in (2, 3)] == [0.7, 0.1]
    for width, version, expected_keys in [(0.7, 2, []), (1, 2, ["width"]), (0.7, 3, ["width"])]:
        assert list_changed_settings({}, {"width": width}, version) == expected_keys
