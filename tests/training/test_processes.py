"""Real processes: two ranks over the loopback interface, and a run that is killed."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from training_support import frame, frames, history, same_weights, train

import molbatch as mb
from molbatch.training.checkpoints import Checkpoint

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and loopback")
TINY_FLAGS = ["--features", "8", "--layers", "1", "--cutoff", "3", "--device", "cpu"]

# Runs the command three times in one process group, since starting takes longer than training.
WORKER = """
import os, signal, sys, torch
from safetensors.torch import save_file
from molbatch.cli import app
from molbatch.training import soap, taped_step, train as run
from molbatch.training.distributed import join_ranks
from stand_in import stand_in

torch.distributed.init_process_group("gloo")
rank, step, find = os.environ["RANK"], soap.Soap.step, taped_step.TapedStep.find_gradient
seen = {}

with stand_in() as gpu, join_ranks(gpu.device) as ranks, gpu.count() as counts:
    assert ranks.largest(ranks.rank) == [1] and not counts.reads + counts.launches

def noting_atoms(self, places, steps):
    seen.setdefault("atoms", torch.tensor(self._atoms[1][places].sum()))
    return find(self, places, steps)

def noting_gradient(self, rate, loss):
    seen.setdefault("gradient", self.gradient.clone())
    step(self, rate, loss)
    seen["steps"], seen["weights"] = torch.tensor(self.steps), self.parameters[-1].detach().clone()
    if out == "stopped" and self.steps == 3 and rank == "1":
        signal.raise_signal(signal.SIGTERM)

soap.Soap.step, taped_step.TapedStep.find_gradient = noting_gradient, noting_atoms
run.save_plots = lambda *_: None
for out, flags in {
    "joined": "--steps 3", "stopped": "--steps 1000", "timed": "--minutes 0.01"
}.items():
    seen.clear()
    try:
        app([*sys.argv[1:], "--out", out, *flags.split()])
    except SystemExit as end:
        save_file({**seen, "status": torch.tensor(end.code or 0)}, f"{out}-{rank}.safetensors")
torch.distributed.destroy_process_group()
"""


# Two ranks and no torchrun, which would kill one that waits. The fork spares an import.
FAILING = """
import os, sys, time, torch
from molbatch.cli import main
from molbatch.training import soap, train

def fail(self, rate, loss):
    raise ValueError("a fault of rank 1")

torch.distributed.destroy_process_group = lambda *_: time.sleep(100)  # As NCCL would.
child = os.fork()
os.environ["RANK"] = "0" if child else "1"
if not child:
    soap.Soap.step = fail
try:
    main()
finally:
    if child:
        print("rank 1 ended with", os.waitstatus_to_exitcode(os.wait()[1]))
"""


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def local_environment(**more):
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    own = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(paths)}
    return {**os.environ, **own, **more}


def torchrun(folder, *arguments):
    port = free_port()
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    environment = local_environment()
    done = subprocess.run(
        [*command, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_two_very_unequal_ranks_act_as_one_process(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    large, small = frame(rng, 60), frame(rng, 2)
    del small["energy"]
    mb.write(tmp_path / "data.xyz", mb.stack([large, small]))
    mb.write(tmp_path / "validation.xyz", mb.stack(frames(7) + [frame(rng, 60) for _ in range(7)]))
    (tmp_path / "worker.py").write_text(WORKER)
    flags = [*TINY_FLAGS, "--dtype", "float64", "--clip", "0", "--batch-size", "1"]
    torchrun(tmp_path, "worker.py", "train", "data.xyz", "--validation", "validation.xyz", *flags)
    ranks = {
        name: [load_file(tmp_path / f"{name}-{rank}.safetensors") for rank in (0, 1)]
        for name in ("joined", "stopped", "timed")
    }

    gradients, step = [], mb.training.soap.Soap.step
    monkeypatch.setattr(
        "molbatch.training.soap.Soap.step",
        lambda self, rate, loss: (gradients.append(self.gradient.clone()), step(self, rate, loss)),
    )
    alone = train(
        tmp_path / "data.xyz", tmp_path / "alone", validation=tmp_path / "validation.xyz",
        steps=3, batch_size=2, dtype="float64", clip=0, device="cpu",
    )  # fmt: skip
    assert sorted(int(rank["atoms"]) for rank in ranks["joined"]) == [2, 60]
    for rank in ranks["joined"]:
        torch.testing.assert_close(rank["gradient"], gradients[0], rtol=1e-9, atol=1e-12)
    torch.testing.assert_close(mb.load_model(tmp_path / "joined").state_dict(), alone.state_dict())
    together, single = (history(tmp_path / name)[-1] for name in ("joined", "alone"))
    assert together["training_loss"] == pytest.approx(single["training_loss"])
    for name, errors in single["validation"].items():
        assert together["validation"][name] == pytest.approx(errors)

    assert [(int(r["steps"]), int(r["status"])) for r in ranks["stopped"]] == [(3, 143)] * 2
    assert Checkpoint.read(tmp_path / "stopped/checkpoint.safetensors").state["loop"]["step"] == 3
    first, second = ranks["timed"]
    assert first["steps"] == second["steps"] and first["status"] == second["status"] == 0
    assert torch.equal(first["weights"], second["weights"])


def test_torchrun_runs_the_command(tmp_path):
    # With three frames, one rank's batch is empty at every other step.
    mb.write(tmp_path / "data.xyz", mb.stack(frames(3)))
    flags = [*TINY_FLAGS, "--epochs", "2", "--batch-size", "1", "--validation", "data.xyz"]
    torchrun(tmp_path, "-m", "molbatch", "train", "data.xyz", "--out", "run", *flags)
    assert [line["step"] for line in history(tmp_path / "run")] == [1, 2, 3, 4]
    assert history(tmp_path / "run")[-1]["validation"]["forces"]["frames"] == 3


def test_a_failing_rank_says_why_and_ends_the_job(tmp_path):
    mb.write(tmp_path / "data.xyz", mb.stack(frames()))
    environment = local_environment(
        WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port())
    )
    command = [sys.executable, "-c", FAILING, "train", "data.xyz", "--out", "run", *TINY_FLAGS]
    done = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=90
    )
    assert done.returncode == 1 and "rank 1 ended with 1" in done.stdout, done.stderr
    assert "Process 1 failed with ValueError: a fault of rank 1" in done.stderr
    assert "Error: The processes cannot exchange data" in done.stderr


def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    data, out = tmp_path / "data.xyz", tmp_path / "run"
    mb.write(data, mb.stack(frames()))
    command = [Path(sys.executable), "-m", "molbatch", "train", data, "--out", out, *TINY_FLAGS]
    command += ["--steps", "100", "--checkpoint-minutes", "1e-9"]
    environment = {**os.environ, "OMP_NUM_THREADS": str(torch.get_num_threads())}
    with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as process:
        metrics = out / "metrics.jsonl"
        while process.poll() is None and not (
            metrics.exists() and metrics.read_text().count("\n") > 2
        ):
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert 0 < Checkpoint.read(out / "checkpoint.safetensors").state["loop"]["step"] < 100
    resumed = train(data, out, resume=True, checkpoint_minutes=5, device="cpu")
    assert same_weights(resumed, train(data, tmp_path / "whole", steps=100, device="cpu"))
