"""Working sets at full size: the figures of "Large policy sets" in docs/results/linear.md."""

import os
import subprocess
import sys
import time
from importlib.util import find_spec

import pytest

import torchmdp
from screening_cases import list_adversaries
from stored_runs import check_recorded_results, extract_release
from support import assert_close, make_runner
from torchmdp.adversaries import Attacker
from torchmdp.environments import RandomLinear
from torchmdp.experiments.benchmarks.timing import pin_to_one_core, run_peer
from torchmdp.linear import EntropyHedge

SIZE_TAG = "learner/working_set_size"
TORCHRUN_ARGUMENTS = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
# A child's peak memory includes that of its parent at the fork, so the parent of a measured run must be small.
USAGE_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9)
"""
CONFIG_TEMPLATE = """
episodes = {episode_count}
seeds = 8
checkpoint_seconds = {checkpoint_seconds}
env = "linear"
policies = {{ {policies} }}
learner = {{ name = "entropy-hedge", screening = {screening}, precision = "{precision}" }}
"""


def write_config(output_directory, run_name, policies, screening=True, engine="compiled", **overrides):
    """Write an experiment file, and return the Python arguments that run it in `output_directory / run_name`."""
    config_path = output_directory / f"{run_name}.toml"
    settings = {"policies": policies, "episode_count": 10**6, "checkpoint_seconds": 60, "precision": "auto"} | overrides
    config_path.write_text(CONFIG_TEMPLATE.format(**settings, screening=str(screening).lower()))
    run_options = ["--out", output_directory / run_name, "--engine", engine, "--workers", "1"]
    return ["-m", "torchmdp", "run", config_path, *run_options]


def measure_run(output_directory, run_name, policies, needs_warm_up=False, **config_options):
    """Return the CPU seconds, the peak gigabytes and the curves of a run on one thread. A warm-up fills the cache."""
    for output_name in [f"{run_name}-warm-up", run_name] if needs_warm_up else [run_name]:
        command = [sys.executable, *write_config(output_directory, output_name, policies, **config_options)]
        usage_command = [sys.executable, "-c", USAGE_SCRIPT, *command]
        output = subprocess.check_output(usage_command, env=os.environ | {"OMP_NUM_THREADS": "1"})
        cpu_seconds, peak_gigabytes = map(float, output.split())
        print(f"{output_name}: {cpu_seconds:.0f} s, {peak_gigabytes:.2f} GB")
    results = torchmdp.load(output_directory / run_name)
    print(results)
    return cpu_seconds, peak_gigabytes, results.curves[0]


@pytest.mark.parametrize("adversary_name", ["switch", "hidden-switch", "trap", "attacker"])
def test_screening_preserves_regret_in_double_precision(adversary_name):
    learner = {"name": "entropy-hedge", "precision": "double"}
    screened_curves, unscreened_curves = torchmdp.run(
        env="linear",
        adversary=list_adversaries(attack_budget=300_000)[adversary_name],
        policies={"random": 20_000},
        learner=[learner | {"label": "screened"}, learner | {"label": "unscreened", "screening": False}],
        episodes=40_000,
        seeds=4,
        engine="compiled",
        workers=1,
        progress=False,
    ).curves
    for metric_name in ("regret", "clean_regret", "dynamic_regret"):
        actual, expected = getattr(screened_curves, metric_name), getattr(unscreened_curves, metric_name)
        print(f"{adversary_name}: {metric_name} differs by {abs(actual - expected).max():.1e}")
        assert_close(actual, expected, 1e-6)
    assert screened_curves.diagnostics[SIZE_TAG].min() == 4096


def get_stored_episode_count(output_directory):
    if not (output_directory / "checkpoint" / "job-0.pt").exists():
        return 0
    return max(torchmdp.load(output_directory).curves[0].episodes.tolist(), default=0)


def test_resume_after_sigkill_is_identical_across_working_sets(tmp_path):
    config_options = {"policies": "random = 20000", "episode_count": 100_000, "checkpoint_seconds": 0.01}
    subprocess.run([sys.executable, *write_config(tmp_path, "uninterrupted", **config_options)], check=True)
    command, checkpoint_path = (
        [sys.executable, *write_config(tmp_path, "killed", **config_options)],
        tmp_path / "killed",
    )
    sizes_at_kill = []
    for kill_episode in (2000, 6000):
        with subprocess.Popen(command) as process:
            while process.poll() is None and get_stored_episode_count(checkpoint_path) < kill_episode:
                time.sleep(0.05)
            process.kill()
        results = torchmdp.load(checkpoint_path)
        assert not results.finished
        sizes_at_kill.append(results.curves[0].diagnostics[SIZE_TAG][..., -1].max())
    subprocess.run(command, check=True)
    assert sizes_at_kill == [20000, 4096]
    assert (checkpoint_path / "regret.csv").read_bytes() == (tmp_path / "uninterrupted" / "regret.csv").read_bytes()


def run_single_and_sharded(output_directory, policy_count, **config_options):
    """Return the regret of a run in one process and of a run on two ranks, after checking that the set was screened."""
    regrets = []
    for run_name, launcher_arguments, split_setting in (
        ("single", [], "false"),
        ("sharded", TORCHRUN_ARGUMENTS, "true"),
    ):
        policies = f"random = {policy_count}, split = {split_setting}"
        arguments = write_config(output_directory, run_name, policies, **config_options)
        subprocess.run([sys.executable, *launcher_arguments, *arguments], check=True)
        curves = torchmdp.load(output_directory / run_name).curves[0]
        assert curves.diagnostics[SIZE_TAG].min() < policy_count / 2
        regrets.append(curves.regret[0])
    return regrets


def test_sharded_set_matches_single_process_in_double_precision(tmp_path):
    single_regret, sharded_regret = run_single_and_sharded(
        tmp_path, 20_000, episode_count=12_000, precision="double", engine="eager"
    )
    print(f"regret differs by {abs(sharded_regret - single_regret).max():.1e}")
    assert_close(sharded_regret, single_regret, 1e-6)


def test_sharded_set_matches_single_process_in_mixed_precision(tmp_path):
    single_regret, sharded_regret = run_single_and_sharded(tmp_path, 60_000, episode_count=20_000)
    # A seed's curves diverge once float32 rounding changes one of its samples, so only the median seed is compared.
    assert abs(sharded_regret - single_regret)[:, :20].amax(1).median() < 1e-2
    assert abs(sharded_regret[:, -1].mean() / single_regret[:, -1].mean() - 1) < 0.1


@pytest.mark.parametrize("version", [2, 5])
def test_stored_run_resumes_on_split_set(version, tmp_path):
    config_path = extract_release(version, tmp_path) / "schedule.toml"
    config_path.write_text(config_path.read_text().replace('"policies.npz"', '"policies.npz", split = true'))
    run_arguments = ["-m", "torchmdp", "run", config_path, "--out", tmp_path / "schedule", "--engine", "eager"]
    subprocess.run([sys.executable, *TORCHRUN_ARGUMENTS, *run_arguments], check=True)
    check_recorded_results(torchmdp.load(tmp_path / "schedule"), tmp_path / "schedule.csv")


def test_screening_overhead_is_small_for_nearly_equal_policies(tmp_path):
    config_options = {"policies": "softmax = 100000, temperature = 100", "episode_count": 30_000, "needs_warm_up": True}
    screened_seconds, _, curves = measure_run(tmp_path, "screened", **config_options)
    unscreened_seconds, _, _ = measure_run(tmp_path, "unscreened", screening=False, **config_options)
    assert curves.diagnostics[SIZE_TAG].min() == 100_000
    assert screened_seconds <= 1.1 * unscreened_seconds


def measure_round_seconds(runner, start_episode, round_count):
    """Return the mean CPU seconds of `round_count` rounds after `start_episode`, each in a separate chunk."""
    runner.run_until_episode(runner.episode_count, pause_episode=start_episode)
    start_time = time.process_time()
    for _ in range(round_count):
        runner.run_until_episode(runner.episode_count, pause_episode=runner.episode + 1)
    return (time.process_time() - start_time) / round_count


def test_adaptive_adversary_slowdown_on_whole_set_is_bounded():
    mdp, policy_count, round_seconds = RandomLinear().build()[0], 10**5, []
    for adversary in (None, Attacker(loss_budget=1e9)):
        runner = make_runner(
            mdp,
            EntropyHedge(),
            adversary,
            episodes=10**6,
            seeds=range(8),
            policies=policy_count,
            is_set_comparator=True,
        )
        runner.start_engine("compiled", print)
        round_seconds.append(measure_round_seconds(runner, start_episode=10, round_count=100))
    print(f"{policy_count:,} policies: {round_seconds[0]:.3f} s per round, and {round_seconds[1]:.3f} s under attack")
    assert round_seconds[1] < 4 * round_seconds[0]


def test_screening_speeds_up_phase_2_of_bobw():
    learners = [{"name": "bobw", "screening": screening, "label": str(screening)} for screening in (True, False)]
    run_options = {"episodes": 10**6, "seeds": 8, "engine": "compiled", "workers": 1, "progress": False}
    policies = {"random": 100_000, "min_gap": 0.3}
    screened_curves, unscreened_curves = torchmdp.run(
        env="linear", policies=policies, learner=learners, **run_options
    ).curves
    for curves in (screened_curves, unscreened_curves):
        entry_episodes = curves.diagnostics["learner/entered_at"][0, :, -1].tolist()
        print(f"{curves.seconds:.0f} s; regret {curves.regret[..., -1].mean():,.0f}; phase 2 from {entry_episodes}")
    assert (screened_curves.diagnostics["learner/phase"][..., -1] == 2).all()
    assert screened_curves.diagnostics[SIZE_TAG][..., -1].max() < 100_000
    assert screened_curves.seconds < unscreened_curves.seconds


def test_million_and_ten_million_policies(tmp_path):
    screened_seconds, screened_gigabytes, _ = measure_run(tmp_path, "million", "random = 1e6", needs_warm_up=True)
    unscreened_seconds, _, _ = measure_run(tmp_path, "unscreened", "random = 1e6", screening=False)
    large_seconds, large_gigabytes, _ = measure_run(tmp_path, "ten-million", "random = 1e7")
    assert screened_seconds <= unscreened_seconds / 6 and large_seconds <= 1.5 * unscreened_seconds
    assert screened_gigabytes < 1.2 and large_gigabytes <= 6


@pytest.mark.skipif(find_spec("jax") is None, reason="needs torchmdp[bench]")
def test_run_is_ten_times_as_fast_as_jax(tmp_path):
    with pin_to_one_core():
        cpu_seconds, _, _ = measure_run(tmp_path, "million", "random = 1e6", needs_warm_up=True)
        peer_seconds = 8 * 10**6 / run_peer("hedge_jax.py", 10**6, 8, 10)
    print(f"JAX: {peer_seconds:.0f} s")
    assert cpu_seconds <= peer_seconds / 10
