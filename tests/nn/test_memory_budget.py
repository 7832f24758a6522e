import pytest
import torch
from ase.build import bulk, molecule
from nn_support import packed, seeded
from stand_in import stand_in
from training_support import frames, tiny_model

import molbatch as mb
from molbatch.nn.memory_budget import MemoryBudget, estimate_pairs

FORCES = ("atoms", "predicted_forces")
DIAMOND = bulk("C", cubic=True)


def test_the_estimate_of_pairs_is_near_the_count():
    batch = packed(DIAMOND, bulk("C"), bulk("Cu") * 3, molecule("C6H6"), molecule("C60"))
    ratio = estimate_pairs(batch, 5.0) / mb.neighbors(batch, 5.0).counts("pairs")
    assert ratio.min() > 0.9 and ratio.max() < 2


def test_a_gpu_takes_fewer_atoms_where_pairs_are_many_or_memory_is_short():
    def most_atoms(atoms, free):
        with stand_in(free) as gpu:
            budget = MemoryBudget([tiny_model().to(gpu.device)])
        return next(budget.split(packed(atoms).take(torch.zeros(3000, dtype=torch.long)))).rows()

    assert most_atoms(molecule("H2O"), 2**30) > 1.5 * most_atoms(DIAMOND, 2**30)
    assert most_atoms(DIAMOND, 2**32) == pytest.approx(4 * most_atoms(DIAMOND, 2**30), rel=0.02)


@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: mb.predict(model, x, max_atoms=1000)[FORCES],
        lambda model, x: mb.embed(model, x, max_atoms=1000)["atoms", "embedding"],
        lambda model, x: mb.evaluate(model, x, max_atoms=1000)["forces"]["rmse"],
    ],
)
def test_running_out_of_memory_halves_the_batch_and_changes_no_result(call):
    batch, model = mb.pack(frames(8, periodic=True)), tiny_model().double()
    expected = call(model, batch)
    with stand_in() as gpu:
        model.to(gpu.device)
        with gpu.count() as whole:
            call(model, batch)
        gpu.limit = gpu.used + int(0.7 * whole.peak_bytes)
        torch.testing.assert_close(call(model, batch), expected)


def test_a_structure_that_fits_in_no_batch_is_named():
    batch, model = packed(molecule("H2O"), DIAMOND * 3, molecule("CH4")), tiny_model()
    with stand_in(10**6) as gpu:
        model.to(gpu.device)
        with pytest.raises(mb.MolbatchError, match=r"Structure 1 is too large.* 216 atoms"):
            mb.predict(model, batch)
        with pytest.warns(mb.MolbatchWarning, match="1 of 3"):
            marked = mb.predict(model, batch, on_error="skip")
    assert marked.present("predicted_energy").tolist() == [True, False, True]


def test_a_cpu_that_refuses_an_allocation_gets_smaller_batches():
    model = seeded()
    expected, own = mb.predict(model, packed()), model.per_atom
    model.per_atom = lambda inputs: torch.empty(2**60) if len(inputs.charge) > 1 else own(inputs)
    torch.testing.assert_close(mb.predict(model, packed())[FORCES], expected[FORCES])
