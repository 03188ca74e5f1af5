"""`torchmdp.run` and the command-line interface, end to end."""

import csv
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch
from filelock import FileLock
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchmdp
from support import assert_close, make_irregular_arrays
from torchmdp import MDP, InputError
from torchmdp.adversaries import Phases
from torchmdp.environments import RandomTabular
from torchmdp.experiments.cli import main
from torchmdp.experiments.config.catalogue import LEARNERS, format_catalogue
from torchmdp.experiments.reporting.csv_export import format_float_rows
from torchmdp.experiments.reporting.statistics import compute_interval_half_width
from torchmdp.tabular import UCBVI

BASE_CONFIG = {"episodes": 20, "seeds": 3, "env": "random", "learner": ["ucbvi"], "progress": False}
GYM_TOML = """episodes = 5
seeds = 2
[env]
gym = "FrozenLake-v1"
horizon = 6
[[learner]]
name = "uob-reps"
constants = "paper"
"""


def read_regret_rows(output_directory):
    with (output_directory / "regret.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_demo_writes_all_outputs(tmp_path, capsys):
    assert main(["run", "demo", "--episodes", "50", "--seeds", "3", "--out", str(tmp_path)]) == 0
    table_text = capsys.readouterr().out
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["format_version"] == 6
    assert summary["comparator"] == "all" and "all policies" in table_text
    assert summary["settings"]["learner"][2]["learning_rate"] == 0.5
    assert_close(summary["optimal_value"], RandomTabular().build()[0].optimal_value())
    csv_rows = read_regret_rows(tmp_path)
    assert ",".join(csv_rows[0]) == "learner,point,instance,seed,episode,regret,clean_regret,dynamic_regret,value"
    assert {12, 25, 50} <= {int(row["episode"]) for row in csv_rows}
    final_rows = [row for row in csv_rows if row["episode"] == "50"]
    for learner_summary in summary["learners"]:
        regrets = [float(row["regret"]) for row in final_rows if row["learner"] == learner_summary["label"]]
        assert_close(
            [learner_summary["regret_mean"], learner_summary["regret_std"]], [np.mean(regrets), np.std(regrets, ddof=1)]
        )
        assert learner_summary["label"] in table_text and learner_summary["seconds"] > 0
    assert (tmp_path / "regret.png").read_bytes().startswith(b"\x89PNG")

    events = EventAccumulator(str(tmp_path / "tensorboard" / "4-UOB-REPS_attacked")).Reload()
    expected_tags = {"learner/epoch", "learner/solver_residual", "learner/entropy", "adversary/loss_budget_left"}
    assert expected_tags | {"speed/episodes_per_second"} <= set(events.Tags()["scalars"])
    assert_close(events.Scalars("regret/regret")[-1].value, summary["learners"][3]["regret_mean"], 1e-4)

    expected_csv = (tmp_path / "regret.csv").read_bytes()
    (tmp_path / "regret.csv").unlink()
    assert main(["report", str(tmp_path)]) == 0
    assert (tmp_path / "regret.csv").read_bytes() == expected_csv
    assert capsys.readouterr().out in table_text


def test_uniform_regret_matches_closed_form_in_user_units():
    bandit_mdp = MDP(np.ones((1, 2, 1)), rewards=[[-10, 30]], horizon=3)
    curves = torchmdp.run(**BASE_CONFIG | {"env": bandit_mdp, "learner": "uniform"})["uniform"]
    assert_close(curves.regret[0, 0], 3 * 20 * curves.episodes)
    assert_close(curves.value[0, 0], 3 * 10 * curves.episodes)


@pytest.mark.parametrize(
    "learners, comparator, expected_comparator",
    [(["geometric-hedge"], None, "set"), (["geometric-hedge", "ucbvi"], None, "all"), (["ucbvi"], "set", "set")],
)
def test_comparator_defaults_to_set_if_all_learners_use_it(learners, comparator, expected_comparator):
    bandit_mdp = MDP(np.ones((1, 3, 1)), losses=[[0.1, 0.5, 0.9]], horizon=1)
    overrides = {"env": bandit_mdp, "learner": [*learners, "uniform"], "policies": [[[1]], [[2]]]}
    results = torchmdp.run(**BASE_CONFIG | overrides, comparator=comparator)
    optimal_loss, uniform_loss = {"set": (0.5, 0.7), "all": (0.1, 0.5)}[expected_comparator]
    assert results.summary()["comparator"] == expected_comparator
    assert_close(results.optimal_value, optimal_loss)
    assert_close(results["uniform"].regret[0, 0, -1], 20 * (uniform_loss - optimal_loss))


@pytest.mark.parametrize("adversary", [{"name": "attacker", "loss_budget": 30, "transition_budget": 9}, "switch"])
def test_batched_instances_match_separate_jobs(adversary):
    mdps = RandomTabular(instances=3).build()
    config = BASE_CONFIG | {"adversary": adversary, "learner": ["uob-reps"]}
    batched_regret = torchmdp.run(**config | {"env": mdps})["uob-reps"].regret
    mixed_shape_mdps = [*mdps, RandomTabular(states=3).build()[0]]  # MDPs of different shapes cannot share a batch
    separate_regret = torchmdp.run(**config | {"env": mixed_shape_mdps})["uob-reps"].regret
    assert batched_regret.shape[:2] == (3, 3)
    assert_close(batched_regret, separate_regret[:3])


def test_file_config_matches_object_config(tmp_path):
    config_directory = tmp_path / "mes données"
    config_directory.mkdir()
    np.savez(config_directory / "mdp.npz", **make_irregular_arrays())
    toml_text = (
        'episodes = 2e1\nseeds = 3\nadversary = "Phases"\n[env]\nfile = "mdp.npz"\n[[learner]]\nname = "UCBVI"\n'
    )
    config_path = config_directory / "experiment.toml"
    config_path.write_text(toml_text, encoding="utf-8-sig", newline="\r\n")
    object_config = BASE_CONFIG | {"env": MDP(**make_irregular_arrays()), "adversary": Phases(), "learner": UCBVI()}
    assert torch.equal(torchmdp.run(config_path)["ucbvi"].regret, torchmdp.run(**object_config)["ucbvi"].regret)


@pytest.mark.parametrize(
    "valid_text, invalid_text, expected_message",
    [
        ('"ucbvi"', '"ucbv"', "learner[0]: unknown learner 'ucbv'; did you mean 'ucbvi'?"),
        ('"ucbvi"', '"ucbvi"\nwidht = 1', "unknown setting 'widht'; did you mean 'width'?"),
        ('"ucbvi"', '"ucbvi"\nwidth = -1', "learner[0].width is -1"),
        ('"ucbvi"', '"geometric-hedge"', "requires a policy set"),
        ('"ucbvi"', '"ucbvi"\n[[learner]]\nname = "ucbvi"', "two learners are labelled 'ucbvi'"),
        ("episodes = 9", "", "episodes is missing"),
        ("episodes = 9", "episodes = true", "expected a number"),
        ("episodes = 9", "episodes = ", "line 1"),
        ('name = "lock"', 'name = "lock"\ngym = "Taxi-v4"', "exactly one of"),
        ('name = "lock"', 'file = "missing.npz"', "missing.npz"),
    ],
)
def test_invalid_config_is_reported_before_writing(tmp_path, capsys, valid_text, invalid_text, expected_message):
    toml_text = 'episodes = 9\n[env]\nname = "lock"\n[[learner]]\nname = "ucbvi"\n'
    (tmp_path / "invalid.toml").write_text(toml_text.replace(valid_text, invalid_text))
    assert main(["run", str(tmp_path / "invalid.toml"), "--out", str(tmp_path / "output")]) == 2
    stderr = capsys.readouterr().err
    assert expected_message in stderr and "invalid.toml" in stderr
    assert not (tmp_path / "output").exists()


def test_locked_or_conflicting_output_directory_is_not_modified(tmp_path):
    output_directory = tmp_path / "output"
    torchmdp.run(**BASE_CONFIG, out=output_directory)
    expected_summary = (output_directory / "summary.json").read_bytes()
    with pytest.raises(InputError, match="add the line `planned_episodes = 20`"):
        torchmdp.run(**BASE_CONFIG | {"episodes": 21}, out=output_directory)
    with FileLock(output_directory / "checkpoint" / "lock"), pytest.raises(InputError, match="another run"):
        torchmdp.run(**BASE_CONFIG, out=output_directory)
    torchmdp.run(**BASE_CONFIG, out=output_directory)
    assert (output_directory / "summary.json").read_bytes() == expected_summary
    (tmp_path / "regret.csv").write_text("user data")
    with pytest.raises(InputError, match=r"already contains regret\.csv"):
        torchmdp.run(**BASE_CONFIG, out=tmp_path)
    assert (tmp_path / "regret.csv").read_text() == "user data"


def test_special_characters_in_labels_are_escaped(tmp_path):
    labels = ["=1+1", "../$x^$", '_é, "q" %d']
    learners = [{"name": "uniform", "label": label} for label in labels]
    results = torchmdp.run(**BASE_CONFIG | {"learner": learners}, out=tmp_path)
    assert {row["learner"] for row in read_regret_rows(tmp_path)} == {"'=1+1", *labels[1:]}
    assert [text.get_text() for text in results.figure().legends[0].get_texts()] == labels
    assert len(list(tmp_path.glob("tensorboard/*/events*"))) == 3


def test_csv_floats_match_repr():
    generator = np.random.default_rng(0)
    random_values = generator.normal(size=20_000) * 10.0 ** generator.integers(-8, 20, 20_000)
    powers = np.concatenate([2.0 ** np.arange(-60, 60), 10.0 ** np.arange(-20, 20)])
    special_values = [0.0, -0.0, np.inf, -np.inf, np.nan, 5e-324, 2.0**49 + 0.25, 0.1 + 0.2]
    values = np.concatenate([random_values, powers, np.nextafter(powers, 0), special_values])
    for value_matrix in (values[:, None], values.reshape(-1, 4)):
        assert format_float_rows(value_matrix) == [",".join(map(repr, row)).encode() for row in value_matrix.tolist()]


def test_interrupted_run_reports_and_resumes_to_identical_csv(tmp_path):
    (tmp_path / "experiment.toml").write_text(
        'episodes = 100\nseeds = 2\ncheckpoint_seconds = 0.01\nenv = "random"\nlearner = ["ucbvi"]\n'
        'adversary = { name = "attacker", loss_budget = 150, transition_budget = 15 }\n'
    )
    interrupted_directory, reference_directory = tmp_path / "interrupted", tmp_path / "reference"
    arguments = ["run", str(tmp_path / "experiment.toml"), "--engine", "eager", "--out"]
    with subprocess.Popen([sys.executable, "-m", "torchmdp", *arguments, interrupted_directory]) as process:
        while not (interrupted_directory / "checkpoint" / "job-0.pt").exists() and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    assert main(["report", str(interrupted_directory)]) == 0
    assert not torchmdp.load(interrupted_directory).finished
    assert main([*arguments, str(interrupted_directory)]) == main([*arguments, str(reference_directory)]) == 0
    assert (interrupted_directory / "regret.csv").read_bytes() == (reference_directory / "regret.csv").read_bytes()


@pytest.mark.parametrize("learner_name", LEARNERS)
def test_minimal_experiment_has_zero_regret(learner_name):
    overrides = {"episodes": 1, "seeds": 1, "env": MDP([[[1]]], losses=[[3]], horizon=1), "learner": learner_name}
    policies = {"random": 1} if issubclass(LEARNERS[learner_name], torchmdp.PolicySetLearner) else None
    curves = torchmdp.run(**BASE_CONFIG | overrides, adversary="switch", policies=policies)[learner_name]
    assert_close([curves.regret.item(), curves.value.item()], [0, 3])


@pytest.mark.parametrize("sample_count", [2, 3, 10, 5000])
def test_interval_half_width_matches_scipy(sample_count):
    values = np.random.default_rng(0).normal(size=sample_count)
    expected = scipy.stats.t.interval(0.95, sample_count - 1, scale=scipy.stats.sem(values))[1]
    assert compute_interval_half_width(torch.from_numpy(values)[None]).item() == pytest.approx(expected, rel=1e-12)


def test_list_command_prints_current_catalogue(capsys):
    assert main(["list"]) == 0
    stdout = capsys.readouterr().out
    assert all(text in stdout for text in ("demo", "riverswim", "trap", "geometric-hedge", 'bonus = "variance"'))
    assert "= None" not in stdout  # TOML has no null value
    assert stdout == format_catalogue(), "run `make reference`"


def test_cli_imports_no_torch_and_core_imports_no_learner_package():
    script = (
        "import sys, torchmdp.experiments.cli; assert 'torch' not in sys.modules;"
        "del sys.modules['torchmdp.experiments'];"
        "import torchmdp.backends.selection, torchmdp.environments;"
        "assert not {'torchmdp.linear', 'torchmdp.tabular', 'torchmdp.experiments'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2]).returncode == 0


@pytest.mark.parametrize(
    "toml_bytes",
    [
        GYM_TOML.replace("\n", "\r\n").encode("utf-8-sig"),
        GYM_TOML.replace("5", "5e0").replace("= 6", "= 6.0").rstrip().encode(),
        GYM_TOML.replace("FrozenLake", "frozenlake").replace("uob-reps", "UOB_REPS").replace("paper", "Paper").encode(),
        ("# données\n\t" + GYM_TOML.replace("[[learner]]", "[learner]").replace('"', "'")).encode(),
    ],
)
def test_toml_syntax_variants_produce_identical_regret(tmp_path, toml_bytes):
    reference_path, variant_path = tmp_path / "reference.toml", tmp_path / "mon étude.toml"
    reference_path.write_text(GYM_TOML)
    variant_path.write_bytes(toml_bytes)
    assert torch.equal(torchmdp.run(reference_path)["uob-reps"].regret, torchmdp.run(variant_path)["uob-reps"].regret)


@pytest.mark.parametrize(
    "toml_bytes, expected_message",
    [
        (GYM_TOML.encode("utf-16"), "not in UTF-8"),
        (("# é\n" + GYM_TOML).encode("cp1252"), "not in UTF-8"),
        (GYM_TOML.replace('"paper"', "“paper”").encode(), "line 8"),
        (GYM_TOML.replace("episodes", "Episodes").encode(), "did you mean 'episodes'"),
        (GYM_TOML.replace("[[learner]]", "[[learners]]").encode(), "did you mean 'learner'"),
        (b"", "episodes is missing"),
    ],
)
def test_malformed_toml_error_reports_cause(tmp_path, capsys, toml_bytes, expected_message):
    (tmp_path / "experiment.toml").write_bytes(toml_bytes)
    assert main(["run", str(tmp_path / "experiment.toml")]) == 2
    assert expected_message in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available(), reason="requires a machine without a GPU")
def test_unavailable_cuda_device_is_rejected(capsys):
    assert main(["run", "demo", "--device", "cuda"]) == 2
    assert "no such GPU" in capsys.readouterr().err
