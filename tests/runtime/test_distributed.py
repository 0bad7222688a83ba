"""Two gloo processes on loopback."""

import os
import socket
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, create_stripes, load_splits, read_results, save_image
from hypothesis import given
from hypothesis import strategies as st

import cfimg
from cfimg.data.splits import Split
from cfimg.runtime import distributed
from cfimg.runtime.distributed import DistributedContext, detect_launch_environment
from cfimg.training.batches import create_batch_loader

LOOPBACK_ENV = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
# A leaked gloo thread intermittently aborts the process at exit.
THREAD_LEAK_SCRIPT = """
import sys
from pathlib import Path
from cfimg.cli import main

assert main(["train", *sys.argv[1:]]) == 0
threads = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
assert not any("gloo" in name for name in threads), threads
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def launch_torchrun(script, *arguments):
    flags = [
        "--nproc-per-node",
        "2",
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        find_free_port(),
    ]
    command = [sys.executable, "-m", "torch.distributed.run", *flags, ROOT / script, *arguments]
    run = subprocess.run(
        list(map(str, command)),
        env=os.environ | LOOPBACK_ENV,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert run.returncode == 0, run.stderr
    return run.stdout


def launch_srun(script, *arguments):
    """Run two processes with the environment variables that srun sets for a job step."""
    step = {"JOB_ID": "7", "STEP_ID": "0", "STEP_NUM_TASKS": "2", "STEP_NODELIST": "127.0.0.1"}
    base_env = os.environ | LOOPBACK_ENV | {"MASTER_PORT": find_free_port(), "SLURM_NTASKS": "2"}
    tasks = [
        subprocess.Popen(
            [
                sys.executable,
                ROOT / script,
                *(str(argument).format(task=n) for argument in arguments),
            ],
            env=base_env
            | {f"SLURM_{k}": v for k, v in (step | {"PROCID": n, "LOCALID": n}).items()},
            stderr=subprocess.PIPE,
            text=True,
        )
        for n in "01"
    ]
    try:
        return [(task.communicate(timeout=200)[1], task.returncode) for task in tasks]
    finally:
        for task in tasks:
            task.kill()


def assert_same_gaussian(left, right):
    probes = torch.randn(8, len(left.mean))
    torch.testing.assert_close(left.mean, right.mean)
    products = [gaussian.covariance.multiply(probes) for gaussian in (left, right)]
    assert (products[0] - products[1]).norm() < 1e-4 * products[1].norm()


@pytest.mark.slow
def test_two_rank_training_from_cold_cache_matches_single_process(cli, stripes_directory):
    save_image("stripes/down/odd.png", create_stripes("down", 99))
    train = ["--data", "stripes", "--prior.rank", 6, "--classifier.epochs", 8, "--device", "cpu"]
    train += ["--oracle.epochs", 1, "--vae.epochs", 2, "--classifier.batch-size", 18]
    train += ["--denoiser.steps", 7]
    Path("watched.py").write_text(THREAD_LEAK_SCRIPT)
    stdout = launch_torchrun(
        Path("watched.py").resolve(), *train, "--out", "two", "--check.images", 3
    )
    assert stdout.count("Saved two") == 1
    assert "55 training" in stdout
    assert not list(Path("two").rglob("*unfinished*"))
    assert len({row["input"] for row in read_results(Path("two/check"))}) == 3

    (cached,) = Path("cache").glob("*.uint8")
    cache_bytes = cached.read_bytes()
    cached.unlink()
    cli("train", *train, "--out", "one")
    assert cached.read_bytes() == cache_bytes

    single, parallel = cfimg.load("one"), cfimg.load("two")
    assert parallel.metrics["classifier"]["validation"]["accuracy"] == 1
    assert_same_gaussian(parallel.prior.gaussian, single.prior.gaussian)
    for label in (0, 1):
        assert_same_gaussian(parallel.prior.classes[label], single.prior.classes[label])
    assert parallel.prior.denoiser.leave.weight.abs().sum() > 0
    latents = parallel.prior.vae.encode(parallel.load_data().train.images / 255)[0]
    torch.testing.assert_close(parallel.prior.latent.mean, latents.mean(0))


def test_generation_is_sharded_without_padding(cli, fashion_checkpoint):
    for index, image in enumerate(fashion_checkpoint.samples.images[:7, 0]):
        save_image(f"images/{index}.png", image.numpy())
    arguments = ["--images", "images", "--target", "random", "--rows", 1, "--batch-size", 1]
    arguments += ["--method", "class", "--device", "cpu"]
    assert launch_srun("generate.py", *arguments, "--out", "two") == [("", 0)] * 2
    cli("generate", *arguments, "--out", "one")
    single, parallel = read_results(Path("one")), read_results(Path("two"))
    assert [row["input"] for row in parallel] == [f"images/{index}.png" for index in range(7)]
    for key in ("target", "valid", "counterfactual"):
        assert [row[key] for row in parallel] == [row[key] for row in single]
    files = [{p.relative_to(out) for p in Path(out).rglob("*")} for out in ("one", "two")]
    assert files[0] == files[1]


@pytest.mark.slow
def test_empty_shard_does_not_block_other_rank():
    assert "1/1" in launch_torchrun(
        "generate.py", "--limit", 1, "--method", "wachter", "--out", "o"
    )


@pytest.mark.parametrize(
    "arguments", [pytest.param(("--target", "Hat"), marks=pytest.mark.slow), ("--seed", "{task}")]
)
def test_invalid_or_mismatched_options_exit_all_ranks_with_one_line(arguments):
    for error, status in launch_srun("generate.py", *arguments):
        assert status == 2
        assert len(error.splitlines()) == 1


def test_independent_processes_build_one_cache_concurrently():
    for index in range(300):
        save_image(f"many/{index % 2}/{index}.png", np.full((40, 40), index % 256, "u1"))
    code = "from conftest import load_splits; print(load_splits('many').compute_train_digest())"
    environment = os.environ | LOOPBACK_ENV | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"}
    runs = [
        subprocess.Popen([sys.executable, "-c", code], env=environment, stdout=subprocess.PIPE)
        for _ in range(3)
    ]
    digests = {run.communicate(timeout=100)[0].decode().strip() for run in runs}
    assert sorted(path.suffix for path in Path("cache").iterdir() if path.suffix != ".lock") == [
        ".json",
        ".uint8",
    ]
    next(Path("cache").glob("*.uint8")).unlink()
    assert digests == {load_splits("many").compute_train_digest()}


@given(st.integers(1, 5), st.integers(0, 40), st.integers(1, 12))
def test_sharded_batches_are_nonempty_and_cover_each_image_once(
    world_size, extra_count, batch_size
):
    split = Split.from_tensors(torch.arange(world_size + extra_count))
    shards = [
        [
            indices
            for indices, _ in create_batch_loader(
                split, batch_size, 3, DistributedContext(r, world_size)
            )
        ]
        for r in range(world_size)
    ]
    assert len(set(map(len, shards))) == 1
    assert all(len(indices) for shard in shards for indices in shard)
    all_indices = torch.cat([indices for shard in shards for indices in shard])
    assert sorted(all_indices.tolist()) == list(range(world_size + extra_count))


@pytest.fixture
def environment(monkeypatch):
    """A copy of os.environ, since launch detection sets MASTER_ADDR and MASTER_PORT."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return os.environ


SLURM_JOB = {"SLURM_NTASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1", "SLURM_JOB_ID": "5"}
SLURM_STEP = SLURM_JOB | {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NODELIST": "127.0.0.1"}


@pytest.mark.parametrize(("nodes", "first"), [("gpu[03-05,9],cpu1", "gpu03"), ("a,b", "a")])
def test_slurm_master_address_is_first_node(environment, nodes, first):
    environment.update(SLURM_STEP, SLURM_STEP_NODELIST=nodes)
    assert (detect_launch_environment(), environment["MASTER_ADDR"]) == (
        DistributedContext(3, 4, 1),
        first,
    )


@pytest.mark.parametrize(
    "variables",
    [SLURM_JOB, SLURM_STEP | {"SLURM_JOB_NAME": "bash"}, SLURM_STEP | {"SLURM_PTY_PORT": "4000"}],
    ids=["batch script", "interactive job", "pseudo-terminal"],
)
def test_slurm_command_without_step_is_single_process(environment, variables):
    environment.update(variables)
    assert detect_launch_environment() == DistributedContext()


def test_ranks_without_address_raise(environment, cli_error):
    environment.update(RANK="0", WORLD_SIZE="2")
    assert "MASTER_ADDR is not" in cli_error("generate")


def test_missing_rank_times_out(environment, cli_error, monkeypatch):
    monkeypatch.setattr(distributed, "RENDEZVOUS_TIMEOUT", timedelta(seconds=1))
    environment.update(
        RANK="0", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=find_free_port()
    )
    assert "not all 2 processes reached 127.0.0.1" in cli_error("generate")


def test_training_ignores_another_jobs_hpc_checkpoint(environment, fashion_checkpoint):
    environment.update(SLURM_JOB)
    torch.save({"state_dict": {}}, "hpc_ckpt_1.ckpt")
    assert (
        cfimg.fit_vae(fashion_checkpoint.prior, fashion_checkpoint.samples.images[:8], epochs=1).vae
        is not None
    )
