"""A fast subset of `make cuda-check`, and end-to-end runs on the emulated fused backend."""

import signal
import subprocess
import sys
import time

import pytest
import torch

import torchmdp
from fused_cases import build_case
from gpu.cuda_check import build_kernel, check_cuda_limits
from support import assert_close
from torchmdp.errors import WorkerError
from torchmdp.experiments.cli import main
from torchmdp.experiments.execution.cuda_device import use_cuda_device

EXPERIMENT_TOML = """
episodes = 300
env = "random"
adversary = { name = "attacker", loss_budget = 200 }
policies = { random = 4000 }
learner = [
    { name = "ucbvi", label = "attacked" },
    { name = "geometric-hedge", label = "hedge", adversary = "none" },
    { name = "ucbvi", label = "attacked, wide", variance_factor = 2 },
]
"""


@pytest.mark.parametrize(
    "case_name, seed_count, architecture", [("uob-reps", 16384, "sm_80"), ("entropy-hedge", 4, "sm_90")]
)
def test_nvrtc_kernel_is_within_cuda_limits(case_name, seed_count, architecture):
    kernel, output_count = build_kernel(build_case(case_name), seed_count, architecture)
    assert check_cuda_limits(kernel, output_count, seed_count, architecture).register_count > 0


def assert_emulated_run_matches_eager_and_resumes(toml_text, tmp_path, monkeypatch):
    """`toml_text` must define at least 3 jobs, because the process is killed at the first checkpoint of job 1."""
    experiment_path = tmp_path / "experiment.toml"
    experiment_path.write_text("checkpoint_seconds = 0.01\n" + toml_text)
    run_options = {"seeds": 2, "workers": 1, "progress": False}
    eager_results = torchmdp.run(experiment_path, engine="eager", **run_options)

    monkeypatch.setenv("TORCHMDP_BACKEND", "cuda_emulator")
    uninterrupted_results = torchmdp.run(
        experiment_path, engine="compiled", out=tmp_path / "uninterrupted", **run_options
    )
    assert {curves.backend for curves in uninterrupted_results.curves} == {"cuda_emulator"}
    for actual_curves, expected_curves in zip(uninterrupted_results.curves, eager_results.curves, strict=True):
        assert_close(actual_curves.regret, expected_curves.regret, 1e-8)

    cli_arguments = [
        "run",
        experiment_path,
        "--seeds",
        "2",
        "--workers",
        "1",
        "--engine",
        "compiled",
        "--out",
        tmp_path / "killed",
    ]
    with subprocess.Popen([sys.executable, "-m", "torchmdp", *cli_arguments]) as process:
        while process.poll() is None and not (tmp_path / "killed" / "checkpoint" / "job-1.pt").exists():
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not torchmdp.load(tmp_path / "killed").finished
    torchmdp.run(experiment_path, engine="compiled", out=tmp_path / "killed", **run_options)
    assert (tmp_path / "killed" / "regret.csv").read_bytes() == (tmp_path / "uninterrupted" / "regret.csv").read_bytes()


def test_emulated_run_matches_eager_and_resumes_after_sigkill(tmp_path, monkeypatch):
    assert_emulated_run_matches_eager_and_resumes(EXPERIMENT_TOML, tmp_path, monkeypatch)


@pytest.mark.skipif(torch.cuda.is_available(), reason="requires a machine without a GPU")
def test_missing_gpu_is_rejected_before_output_is_created(tmp_path, capsys):
    assert main(["run", "million-policies", "--device", "cuda", "--out", str(tmp_path / "out")]) == 2
    assert "finds no such GPU" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_gpu_out_of_memory_raises_worker_error_and_restores_settings():
    with pytest.raises(WorkerError, match="out of memory, and any checkpoint is kept"), use_cuda_device(-1):
        assert torch.are_deterministic_algorithms_enabled()
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 8 GiB")
    assert not torch.are_deterministic_algorithms_enabled()
