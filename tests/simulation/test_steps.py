"""Steps that reuse their pairs and checks: on a CPU, on a stand-in for a GPU, and compiled."""

import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.build import bulk, molecule
from fields_support import Polar, make, polar_molecules
from simulation_support import Morse, dimer, mixed, morse, packed, rattled
from stand_in import stand_in

import molbatch as mb
from molbatch.nn.compile import tracing
from molbatch.simulation import local_surface

POSITIONS, FORCES = ("atoms", "positions"), ("atoms", "forces")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def schnet(cutoff=3.0, **settings):
    model = make(
        mb.nn.SchNet, elements=[1, 6, 8, 14], cutoff=cutoff, features=2, layers=1, **settings
    )
    model.calibrate(scale=0.05)
    return model.double()


def crystal():
    return rattled(bulk("Si"), 0, 0.03)


def flying(distance, speed, aside=1.5):
    """Two atoms, of which the second goes towards the first at a speed in Å/fs."""
    atoms = Atoms("CO", [[0, 0, 0], [distance, aside, 0]])
    atoms.set_velocities([[0, 0, 0], [-speed / units.fs, 0, 0]])
    return atoms


def assert_true_frames(model, frames):
    """Compare frames with a plain call of the model, which searches for itself."""
    expected = model(frames)
    for key in ("energy", FORCES, "stress"):
        if key in frames:
            torch.testing.assert_close(
                frames[key], expected[key], atol=1e-12, rtol=0, equal_nan=True
            )


def assert_same_run(found, expected):
    for key in (POSITIONS, ("atoms", "momenta"), "energy", "step", "failed"):
        torch.testing.assert_close(found[key], expected[key], atol=1e-9, rtol=0, equal_nan=True)


def test_a_step_on_a_gpu_is_few_launches_around_the_model_and_seldom_a_read(monkeypatch):
    model, in_model, compute = schnet(), [], local_surface.compute
    with stand_in() as gpu:

        def counted(*arguments):
            with gpu.count() as counts:
                results = compute(*arguments)
            in_model.append(counts.launches)
            return results

        monkeypatch.setattr(local_surface, "compute", counted)
        model.to(gpu.device)
        totals = []
        for steps in (1, 61):
            in_model.clear()
            with gpu.count() as counts:
                mb.dynamics(model, crystal(), steps)
            totals.append(np.array([counts.launches - sum(in_model), counts.reads]))
    launches, reads = (totals[1] - totals[0]) / 60
    assert launches <= 40 and reads <= 1 / 20


def test_a_pair_that_the_skin_missed_or_a_failure_is_never_a_wrong_frame(tmp_path):
    members = [flying(5.5, 0.5), crystal(), flying(1.9, 0.2, aside=0), flying(3, 2.0)]
    x, options = packed(members), {"ensemble": "nve", "timestep": 1, "every": 2}
    with stand_in() as gpu, pytest.warns(mb.MolbatchWarning, match=r"\(at 2, 3\) blew up"):
        last = mb.dynamics(
            schnet().to(gpu.device), x, 10, trajectory=tmp_path / "a.store", **options
        )
        assert_same_run(last, mb.dynamics(schnet(), x, 10, **options))
    assert last["step"].tolist() == [10, 10, 7, 0]
    frames = mb.pack(mb.read(tmp_path / "a.store"))
    assert_true_frames(schnet(), frames[~frames["failed"]])
    assert frames[frames["replica"] == 0]["energy"].unique().numel() > 2


def test_more_pairs_than_the_list_holds_are_noticed():
    # A lattice that is in the skin shrinks into the cutoff, long before the skin wears out.
    atoms = Atoms("C27", 3.15 * np.mgrid[-1:2, -1:2, -1:2].reshape(3, -1).T)
    atoms.set_velocities(-0.02 * atoms.positions / units.fs)
    with stand_in() as gpu:
        last = mb.dynamics(schnet().to(gpu.device), packed([atoms]), 4, ensemble="nve", timestep=1)
    assert mb.neighbors(last, 3.0).rows("pairs") == 108
    assert_true_frames(schnet(), last)


class Counting(Morse):
    """Its energy counts the pairs, so it must get none beyond its cutoff."""

    def per_atom(self, inputs):
        counts = torch.zeros_like(inputs.species).index_add(0, inputs.i, torch.ones_like(inputs.i))
        return {"energy": super().per_atom(inputs)["energy"] + counts}


class Springs(torch.nn.Module):
    cutoff = 3.0

    def forward(self, batch):
        pairs = (mb.pair_vectors(batch).norm(dim=1) - 2.5) ** 2
        return {"energy": mb.reduce(batch, pairs, level="pairs")}


def with_far_term():
    model = schnet(2.0, zbl=True)
    model.terms[0].cutoff = 4.0
    return model


KINDS = {
    "own": lambda: ([Counting().double()], packed(mixed()[:2])),
    "committee": lambda: ([schnet(), schnet(2.0)], packed([crystal(), molecule("H2O")])),
    "term": lambda: ([with_far_term()], packed([crystal(), molecule("H2O")])),
    "padded": lambda: ([schnet(form="padded")], packed([crystal(), molecule("H2O")])),
    "requires": lambda: ([make(Polar, form="padded").double()], polar_molecules(["CO", "O"])),
    "module": lambda: ([Springs()], packed(mixed()[:2])),
}


@pytest.mark.filterwarnings("ignore:The result keeps", "ignore:.*broke a bond")
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_model_gets_its_own_pairs(kind):
    models, x = KINDS[kind]()
    with stand_in() as gpu:
        models = [model.to(gpu.device) for model in models]
        for moved in mb.dynamics(models, x, 2), mb.relax(models, x, max_steps=1, cell=True):
            predicted = mb.predict(models, moved)
            torch.testing.assert_close(moved["energy"], predicted["predicted_energy"])
            torch.testing.assert_close(moved[FORCES], predicted["atoms", "predicted_forces"])


def test_a_restart_changes_no_bit_though_it_searches_at_other_steps():
    model, x = Morse(), packed([rattled(bulk("Cu", cubic=True) * 2, 0)])
    options = {"temperature": 3000, "timestep": 4}
    halves = mb.dynamics(model, mb.dynamics(model, x, 7, **options), 13)
    assert halves[POSITIONS].equal(mb.dynamics(model, x, 20, **options)[POSITIONS])


def test_atoms_that_overlap_fail_a_run_on_the_way_or_at_its_start():
    x = packed([flying(0.14, 0, aside=0), flying(0.95, 0.2, aside=0), flying(2, 0)])
    with pytest.warns(mb.MolbatchWarning, match=r"\(at 0, 1\) blew up or collapsed"):
        last = mb.dynamics(schnet(), x, 6, ensemble="nve", timestep=1)
    assert last["step"].tolist() == [0, 3, 6]
    assert mb.present(last, "energy").tolist() == [False, False, True]


def test_a_broken_bond_shows_in_the_result_and_the_frames(tmp_path):
    x, path = mb.pack(mb.read(["O", "O"], format="smiles")), tmp_path / "run.store"
    x["atoms", "momenta"] = torch.zeros(6, 3).double()
    x["atoms", "momenta"][4] = 3 * (x[POSITIONS][4] - x[POSITIONS][3])
    with pytest.warns(mb.MolbatchWarning, match=r"\(at 1\) broke a bond"):
        last = mb.dynamics(schnet(), x, 8, ensemble="nve", trajectory=path, every=8)
    assert last["intact"].tolist() == [True, False]
    assert mb.Dataset(path)["intact"].tolist() == [True, True, True, False]


RUNS = {
    "dynamics": lambda model, x: mb.dynamics(model, x, 2, max_atoms=999)[POSITIONS],
    "relax": lambda model, x: mb.relax(model, x, max_steps=1, max_atoms=999)[POSITIONS],
    "vibrations": lambda model, x: mb.vibrations(model, x, max_atoms=9)["hessian", "values"],
}


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("good_calls", [0, 1])
def test_running_out_of_memory_halves_the_batch(run, good_calls):
    model, x, calls = morse(), packed([dimer(2 + k / 10) for k in range(5)] + mixed()[1:2]), []
    expected, own = RUNS[run](model, x), model.per_atom

    def limited(inputs):
        calls.append(len(inputs.species))
        if len(calls) > good_calls and len(inputs.species) > most:
            raise torch.OutOfMemoryError
        return own(inputs)

    model.per_atom, most = limited, 5
    torch.testing.assert_close(RUNS[run](model, x), expected)
    assert max(calls[good_calls:]) > most
    most = 3
    with pytest.raises(mb.MolbatchError, match=r"Structure 5 is too large.* 4 atoms"):
        RUNS[run](model, x)


def test_the_calculator_says_that_a_structure_is_too_large():
    with stand_in(10**5) as gpu, pytest.raises(mb.MolbatchError, match=r"too large.* 250 atoms"):
        mb.Calculator(schnet().to(gpu.device)).get_forces(bulk("Si") * 5)


@pytest.fixture
def graphs(monkeypatch):
    """Count the graphs, and run them as traced: generating code would take minutes."""
    made, build = [], tracing.Graph.__init__
    monkeypatch.setattr(tracing.Graph, "__init__", lambda *a: made.append(a) or build(*a))
    with torch.compiler.set_stance("force_eager"):
        yield made


@pytest.mark.filterwarnings("error::molbatch.MolbatchWarning")
def test_one_graph_is_the_whole_step_for_any_sizes_and_weights(graphs):
    model, calls = schnet(), []
    for x in packed([crystal(), flying(4.1, 0.4)]), packed([molecule("CH4"), crystal(), crystal()]):
        assert_same_run(mb.dynamics(model, x, 9, compile=True), mb.dynamics(model, x, 9))
        model.calibrate(scale=0.1)
    assert len(graphs) == 1 and model._compiled is None
    with pytest.MonkeyPatch.context() as patch:
        compute = local_surface.compute
        patch.setattr(local_surface, "compute", lambda *a: calls.append(a) or compute(*a))
        mb.dynamics(model, x, 3, compile=True)
    assert len(calls) == 1  # The prediction at the start.


def test_other_runs_compile_the_model_alone(graphs):
    model, x = morse(), packed(mixed()[:2])
    assert_same_run(mb.dynamics(model, x, 2, compile=True), mb.dynamics(model, x, 2))
    relaxed = mb.relax(model, x, max_steps=2, compile=True)
    torch.testing.assert_close(relaxed[POSITIONS], mb.relax(model, x, max_steps=2)[POSITIONS])
    assert len(graphs) == 1 and model._compiled is None


def test_a_step_that_cannot_be_compiled_runs_as_it_is(monkeypatch):
    monkeypatch.setattr(tracing.Graph, "__init__", lambda *_: 1 / 0)
    x = packed([flying(4.1, 0.4)])
    with pytest.warns(mb.MolbatchWarning, match="runs uncompiled.*ZeroDivision") as caught:
        last = mb.dynamics(schnet(), x, 6, compile=True)
    assert len(caught) == 1
    assert_same_run(last, mb.dynamics(schnet(), x, 6))


@needs_gpu
def test_a_gpu_replays_whole_steps(recwarn):
    x = packed([crystal(), flying(5.5, 0.2), molecule("CH3OH")])
    expected = mb.dynamics(schnet(), x, 70)
    for compile in (False, True):
        assert_same_run(mb.dynamics(schnet().cuda(), x, 70, compile=compile), expected)
    assert not [notice for notice in recwarn if notice.category is mb.MolbatchWarning]
