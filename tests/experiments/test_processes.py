"""Worker processes, distributed ranks, signals, and disk and memory limits."""

import errno
import os
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchmdp
from support import assert_close
from torchmdp import InputError
from torchmdp.builders import random_policies
from torchmdp.environments import RandomLinear
from torchmdp.errors import WorkerError
from torchmdp.experiments.cli import main
from torchmdp.tabular import UCBVI

MIXED_LEARNERS_TOML = """
episodes = 60
seeds = 4
batch = 2
checkpoint_seconds = 0.01
env = { name = "linear", states = 3, actions = 2, dimension = 3 }
adversary = { name = "attacker", loss_budget = 60, transition_budget = 12 }
policies = { random = 30 }
learner = ["ucbvi", "entropy-hedge"]
"""
SHARDED_SET_TOML = """
episodes = 100
seeds = 2
env = { name = "linear", dimension = 3, horizon = 2 }
adversary = { name = "switch", at = 0.8 }
policies = { file = "set.npz", split = true }
learner = ["entropy-hedge", "linucb", "uniform",
    { name = "bobw", deviation = 1e-9, first_length = 0.1, learning_rate = 2 }]
"""
SHARD_SIZE_SCRIPT = """
import sys
import torchmdp
from torchmdp.experiments.config.mdp_series import MDPSeries

build_runner = MDPSeries.build_runner

def log_and_build_runner(series, *arguments):
    print(f"shard size {len(series.policy_sets[0].occupancy)};")
    return build_runner(series, *arguments)

MDPSeries.build_runner = log_and_build_runner
torchmdp.run(sys.argv[1], out=sys.argv[2])
"""
BASE_CONFIG = {"episodes": 30, "seeds": 16, "env": "random", "learner": "ucbvi", "progress": False}


def build_launcher_command(rank_count):
    if rank_count == 1:
        return [sys.executable]
    torchrun_options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={rank_count}"]
    return [sys.executable, "-m", "torch.distributed.run", *torchrun_options]


def build_command(config_path, output_directory, rank_count=1):
    return [*build_launcher_command(rank_count), "-m", "torchmdp", "run", config_path, "--out", output_directory]


def wait_until_path_exists(path, process):
    while not path.exists():
        assert process.poll() is None
        time.sleep(0.01)


def read_regret_csv(output_directory):
    return (output_directory / "regret.csv").read_bytes()


@pytest.fixture(name="expected_csv", scope="module")
def compute_expected_csv(tmp_path_factory):
    """Return regret.csv of an uninterrupted single-process run of `MIXED_LEARNERS_TOML`."""
    output_directory = tmp_path_factory.mktemp("uninterrupted")
    torchmdp.run(tomllib.loads(MIXED_LEARNERS_TOML), out=output_directory, progress=False)
    return read_regret_csv(output_directory)


@pytest.fixture(name="config_path")
def write_config_file(tmp_path):
    path = tmp_path / "experiment.toml"
    path.write_text(MIXED_LEARNERS_TOML)
    return path


@pytest.fixture(name="output_directory")
def get_output_directory(tmp_path):
    return tmp_path / "output"


def test_workers_partition_seeds_and_log_their_mean(tmp_path):
    expected = torchmdp.run(**BASE_CONFIG)["ucbvi"]
    actual = torchmdp.run(**BASE_CONFIG, workers=2, out=tmp_path)["ucbvi"]
    assert len(list(tmp_path.glob("checkpoint/job-*"))) == 2
    assert_close(actual.regret, expected.regret)
    assert_close(actual.policy, expected.policy)
    events = EventAccumulator(str(tmp_path / "tensorboard" / "1-ucbvi")).Reload().Scalars("regret/regret")
    assert_close([event.value for event in events[-30:]], expected.regret.mean((0, 1)), 1e-4)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_killed_run_resumes_to_identical_csv(config_path, output_directory, expected_csv, signal_number):
    with subprocess.Popen([*build_command(config_path, output_directory), "--workers", "2"]) as process:
        wait_until_path_exists(output_directory / "checkpoint" / "job-0.pt", process)
        process.send_signal(signal_number)
    assert process.returncode == -signal_number
    assert not torchmdp.load(output_directory).finished
    torchmdp.run(config_path, out=output_directory, progress=False)
    assert read_regret_csv(output_directory) == expected_csv


def test_distributed_run_resumes_after_killed_rank(config_path, output_directory, expected_csv):
    command = build_command(config_path, output_directory, rank_count=2)
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        wait_until_path_exists(output_directory / "checkpoint" / "job-1.pt", process)
        child_pids = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        os.kill(int(child_pids[-1]), signal.SIGKILL)
        assert process.wait(60) != 0
    assert not torchmdp.load(output_directory).finished
    stdout = subprocess.check_output(build_command(config_path, output_directory, rank_count=3), text=True)
    assert read_regret_csv(output_directory) == expected_csv
    assert stdout.count("Regret is against") == 1


def test_sharded_policy_set_matches_single_process(tmp_path, output_directory):
    config_path, script_path = tmp_path / "sharded.toml", tmp_path / "script.py"
    config_path.write_text(SHARDED_SET_TOML)
    script_path.write_text(SHARD_SIZE_SCRIPT)
    mdp = RandomLinear(dimension=3, horizon=2).build()[0]
    policies = random_policies(mdp, 5000)
    indices_by_value = mdp.values(policies).argsort()
    # The best policy has a large gap to the other 40, so that bobw enters phase 2.
    np.savez(tmp_path / "set.npz", policies=policies[[*indices_by_value[:800:20], indices_by_value[-1]]])
    stdout = subprocess.check_output(
        [*build_launcher_command(2), script_path, config_path, output_directory], text=True
    )
    assert stdout.count("shard size 20;") == stdout.count("shard size 21;") == 4
    unsharded_results = torchmdp.run(config_path, progress=False)
    assert unsharded_results["bobw"].diagnostics["learner/phase"].max() == 2
    assert unsharded_results["bobw"].diagnostics["learner/epoch"].max() > 1
    for actual, expected in zip(torchmdp.load(output_directory).curves, unsharded_results.curves, strict=True):
        assert_close(actual.regret, expected.regret, 1e-6)


class ExitingLearner(UCBVI):
    def update(self, state, feedback):
        os._exit(9)


class RaisingLearner(UCBVI):
    def update(self, state, feedback):
        raise ZeroDivisionError("raised in update")


@pytest.mark.parametrize(
    "learner, expected_error", [(ExitingLearner(), WorkerError), (RaisingLearner(), ZeroDivisionError)]
)
def test_worker_failure_raises_in_parent(learner, expected_error):
    with pytest.raises(expected_error):
        torchmdp.run(**BASE_CONFIG | {"learner": learner}, workers=2, engine="eager")


@pytest.mark.parametrize("worker_count", [1, 2])
def test_full_disk_preserves_last_checkpoint(
    config_path, output_directory, expected_csv, monkeypatch, capsys, worker_count
):
    checkpoint_path, original_fsync = output_directory / "checkpoint" / "job-0.pt", os.fsync

    def raise_error_after_first_checkpoint(file_descriptor):
        if checkpoint_path.exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        original_fsync(file_descriptor)

    arguments = ["run", str(config_path), "--out", str(output_directory), "--workers", str(worker_count)]
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_error_after_first_checkpoint)
        assert main(arguments) == 1
    assert "No space left on device; the last checkpoint is intact" in capsys.readouterr().err
    assert torch.load(checkpoint_path, weights_only=True)["content"]["episode"] > 0
    assert main(arguments) == 0
    assert read_regret_csv(output_directory) == expected_csv


def test_memory_limit_reduces_batch_size(tmp_path, monkeypatch):
    config = BASE_CONFIG | {"env": {"name": "random", "horizon": 3, "states": 12}, "learner": "uob-reps", "episodes": 3}
    expected_regret = torchmdp.run(**config)["uob-reps"].regret
    monkeypatch.setenv("TORCHMDP_MEMORY_GB", "0.0015")
    assert_close(torchmdp.run(**config, out=tmp_path)["uob-reps"].regret, expected_regret)
    assert len(list(tmp_path.glob("checkpoint/job-*"))) == 8


@pytest.mark.parametrize(
    "overrides, expected_hint",
    [
        ({"seeds": 10**12}, "seeds"),
        ({"env": {"name": "random", "states": 10**6}}, "size settings"),
        ({"env": {"name": "riverswim", "horizon": 10**12}}, "horizon"),
        ({"policies": {"random": 10**12}}, "number"),
        ({"env": {"gym": "Taxi-v4"}, "learner": "uob-reps"}, "states"),
    ],
)
def test_oversized_experiment_raises_with_memory_estimate(overrides, expected_hint, output_directory):
    with pytest.raises(InputError, match=rf"needs about .* GB .* reduce .*{expected_hint}"):
        torchmdp.run(**BASE_CONFIG | overrides, out=output_directory)
    assert not output_directory.exists()
