"""What a CPU runs on a tape, against plain torch operations and autograd."""

import copy
import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fusion_support import force_step
from nn_support import REVISED, packed, seeded
from torch.testing import assert_close

import molbatch as mb
from molbatch.nn.force_tape import ForceTape
from molbatch.nn.fusion import plans, recording


@pytest.fixture
def model():
    return seeded(REVISED, layers=3).double()


@pytest.fixture
def shared_out(monkeypatch):
    """Three threads share even the smallest piece of work."""
    monkeypatch.setattr(plans, "WORK_PER_SHARD", 1)
    monkeypatch.setattr(plans, "count_threads", lambda: 3)


def plain(function, *arguments):
    with mb.nn.backend("torch"):
        return function(*arguments)


@pytest.mark.parametrize("kept_pairs", [0, 10**6])
def test_forces_and_gradients_are_those_of_autograd(model, shared_out, monkeypatch, kept_pairs):
    monkeypatch.setattr(recording, "MOST_KEPT_PAIRS", kept_pairs)
    assert ForceTape.of(model) is not None
    assert_close(model(packed()).fields, plain(model, packed()).fields, equal_nan=True)
    model.train()
    assert_close(force_step(model, packed()), plain(force_step, model, packed()), equal_nan=True)


def test_scratch_memory_is_used_again_whatever_it_holds(model, shared_out):
    expected = model(packed()).fields
    (memory,) = spare = ForceTape.of(model)._spare
    memory.fill(255)  # NaN, as floats.
    assert_close(model(packed()).fields, expected, rtol=0, atol=0, equal_nan=True)
    assert len(spare) == 1 and spare[0] is memory
    memory = spare[0] = memory.repeat(5)
    model(packed())
    assert len(spare[0]) < len(memory) / 4


def test_pairs_measured_in_slices_give_the_same_numbers(model, monkeypatch):
    expected = model(packed()).fields
    monkeypatch.setattr("molbatch.nn.preparation._PAIRS_AT_ONCE", 7)
    assert_close(model(packed()).fields, expected, rtol=0, atol=0, equal_nan=True)


def test_a_backward_pass_under_vmap_gives_the_hessian(model):
    def find_hessian(vectorize):
        batch = packed()[2:3]
        positions = batch["atoms", "positions"].requires_grad_()
        forces = model(batch)["atoms", "forces"].flatten()
        rows = torch.eye(len(forces), dtype=forces.dtype)
        if vectorize:
            return torch.autograd.grad(forces, positions, rows, is_grads_batched=True)[0]
        return torch.stack(
            [torch.autograd.grad(forces, positions, row, retain_graph=True)[0] for row in rows]
        )

    assert_close(find_hessian(True), plain(find_hessian, False))


def test_a_tape_follows_changes_to_the_model(model):
    def double_scalars(_module, _inputs, outputs):
        return 2 * outputs[0], outputs[1]

    changes = [
        lambda: model.blocks[1].mix.detach().mul_(1.5),
        lambda: setattr(model.blocks[0], "bias", torch.nn.Parameter(model.blocks[0].bias + 1)),
        lambda: model.calibrate(scale=2.0, average_neighbors=5.0),
        lambda: model.blocks.__setitem__(1, copy.deepcopy(model.blocks[1]).requires_grad_(False)),
        lambda: model.blocks.__delitem__(1),
        lambda: model.readout.heads[0].__setitem__(1, torch.nn.Tanh()),
        lambda: model.blocks[0].register_forward_hook(double_scalars),
    ]
    for change in changes:
        model(packed())
        change()
        assert_close(model(packed()).fields, plain(model, packed()).fields, equal_nan=True)


def test_a_result_does_not_depend_on_which_thread_did_the_work(model, shared_out):
    def find_forces(_=None):
        return model(packed())["atoms", "forces"]

    expected = find_forces()
    assert any(thread.name.startswith("molbatch-helper") for thread in threading.enumerate())
    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(found, expected) for found in pool.map(find_forces, range(12)))


@pytest.mark.timeout(60)
def test_a_forked_process_runs_a_tape_without_its_parents_threads(model, shared_out):
    expected = model(packed())["energy"]
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        status = 2
        try:
            status = int(not torch.equal(model(packed())["energy"], expected))
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
