"""Training on the stand-in for a GPU: the same numbers, no waiting, and faults that still show."""

import signal
from types import SimpleNamespace

import pytest
import torch
from stand_in import stand_in
from training_support import frames, partly_labelled, same_weights, tiny_model, train

import molbatch as mb
from molbatch.nn.targets import FORCES_TARGET
from molbatch.training import loop, soap
from molbatch.training.checkpoints import Checkpoint
from molbatch.training.default_schedule import add_default_schedule
from molbatch.training.settings import TrainSettings

SETTINGS = {"steps": 4, "batch_size": 6, "dtype": "float64", "validate_every": 100}


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr("molbatch.training.train.save_plots", lambda *_: None)
    with stand_in() as device:
        yield device


class Padded(mb.nn.Potential):
    form = "padded"

    def __init__(self, elements, cutoff, **common):
        super().__init__(elements, cutoff, **common)
        self.pair = torch.nn.Linear(1, 1)

    def per_atom(self, inputs):
        pairs = self.pair(inputs.vectors.norm(dim=-1, keepdim=True)).tanh().squeeze(-1)
        return {"energy": (pairs * inputs.pair_mask).sum(-1)}


class Angular(mb.nn.PaiNN):
    requires = ("triplets",)

    def per_atom(self, inputs, fields):
        bends = (inputs.vectors[fields["triplets", "ij"]] ** 2).sum(1) / 100
        energies = super().per_atom(inputs)["energy"]
        return {"energy": energies.index_add(0, fields["triplets", "i"], bends)}


@pytest.mark.parametrize(
    "build", [tiny_model, lambda: Padded([1, 6, 8], 3.0), lambda: Angular([1, 6, 8], 3.0, 4, 1)]
)
def test_steps_never_wait_and_give_the_weights_of_a_cpu(gpu, build, monkeypatch):
    def trained(device):
        torch.manual_seed(0)
        groups = {"group_by": "config_type", "group_weights": {"bulk": 2}, "clip": 0.1}
        return train(partly_labelled(), None, build(), device=device, **SETTINGS, **groups)

    expected, step, reads = trained("cpu"), loop.Trainer._step, []
    with gpu.count() as counts:
        monkeypatch.setattr(
            loop.Trainer, "_step", lambda *a: (step(*a), reads.append(counts.reads))
        )
        found = trained(str(gpu.device))
    assert len(reads) == 4 and len(set(reads)) == 1, counts.waits
    torch.testing.assert_close(found.cpu().state_dict(), expected.state_dict())
    ours, theirs = (model.run_summary["history"][-1] for model in (found, expected))
    for name in ("gradient_norm", "training_terms", "validation_loss"):
        assert ours[name] == pytest.approx(theirs[name])


def test_a_run_that_stops_between_two_reads_resumes_exactly(gpu, tmp_path, monkeypatch):
    settings, step = {**SETTINGS, "device": str(gpu.device)}, soap.Soap.step
    whole = train(frames(), None, **settings)

    def interrupted(self, rate, loss):
        step(self, rate, loss)
        if self.steps == 2:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(soap.Soap, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(frames(), tmp_path, **settings)
    resumed = train(frames(), tmp_path, resume=True, device=str(gpu.device))
    assert same_weights(resumed, whole)
    losses = [model.run_summary["history"][-1]["training_loss"] for model in (resumed, whole)]
    assert losses[0] == losses[1]


def test_a_loss_that_is_not_finite_is_named_later_and_spoils_nothing(gpu, tmp_path):
    class Fragile(mb.nn.PaiNN):
        def per_atom(self, inputs):
            energies = super().per_atom(inputs)["energy"]
            return {"energy": energies / (inputs.positions[:, 0] < 50)}

    molecules, models, messages = frames(), {}, set()
    molecules[17]["atoms"]["positions"] += 100
    for device in ("cpu", str(gpu.device)):
        torch.manual_seed(0)
        models[device] = Fragile([1, 6, 8], 3.0, 8, 1)
        settings = {**SETTINGS, "steps": 7, "device": device, "weight_decay": 1.0}
        with pytest.raises(mb.MolbatchError, match="loss is not finite for frame 17,") as fault:
            train(molecules, tmp_path, models[device], overwrite=True, **settings)
        messages.add(str(fault.value))
    assert len(messages) == 1
    torch.testing.assert_close(*(model.cpu().state_dict() for model in models.values()))
    saved = Checkpoint.read(tmp_path / "checkpoint.safetensors")
    assert all(tensor.isfinite().all() for tensor in saved.tensors.values())


def test_a_step_that_runs_out_of_memory_says_what_to_do(gpu):
    def take_the_memory(line):
        gpu.limit = gpu.used + 20_000

    settings = {**SETTINGS, "validate_every": 1, "device": str(gpu.device)}
    with pytest.raises(mb.MolbatchError, match=r"Step 2 ran out .* batch of 6.*batch_size"):
        train(frames(), None, callback=take_the_memory, **settings)


@pytest.mark.parametrize(
    ("count", "given", "on_cpu", "on_gpu"),
    [
        (1000, {}, (3, 100), (63, 2100)),
        (1000, {"minutes": 5}, (3, None), (63, None)),
        (1000, {"epochs": 10}, (3, 10), (3, 10)),
        (1000, {"epochs": 1000}, (3, 1000), (10, 1000)),
        (80, {}, (3, 100), (10, 334)),
        (10**6, {}, (24, 100), (63, 100)),
    ],
)
def test_the_default_batch_fills_a_gpu_and_costs_no_steps(gpu, count, given, on_cpu, on_gpu):
    class Aspirins:
        atoms = 21 * count

        def __len__(self):
            return count

    model, loss = tiny_model(), SimpleNamespace(targets=[FORCES_TARGET])
    model.calibrate(average_neighbors=15)
    for device, expected in (("cpu", on_cpu), (gpu.device, on_gpu)):
        chosen = add_default_schedule(
            TrainSettings.of(given), model.to(device), Aspirins(), loss, 0
        )
        assert (chosen.batch_size, chosen.epochs) == expected
