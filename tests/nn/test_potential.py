import contextlib
import copy

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, molecule
from nn_support import as_dict, mixed_atoms, packed, seeded, shaken
from torch.testing import assert_close

import molbatch as mb
from molbatch import ragged

FORCES, POSITIONS = ("atoms", "forces"), ("atoms", "positions")
PADDED = {"architecture": mb.nn.SchNet, "form": "padded"}
both_forms = pytest.mark.parametrize("settings", [{}, PADDED], ids=["packed", "padded"])


@pytest.mark.parametrize("layout", ["lazy", "nested", "padded", "packed", "molecule"])
def test_output_has_the_inputs_layout_and_predictions_alone(layout):
    model, x = seeded().train(), ragged.as_layout(packed(), layout)
    before = mb.pack(x).clone()
    out = model(x)
    assert ragged.layout_of(out) == layout
    assert mb.equal(mb.pack(x), before)
    assert not mb.pack(x)[POSITIONS].requires_grad
    result = mb.pack(out)
    assert set(result.keys()) - {"stress"} == {"energy", ("atoms", "energies"), FORCES}
    assert result["energy"].dtype == result[FORCES].dtype == torch.float64
    assert_close(result["energy"], model(packed())["energy"][: len(result)], atol=1e-5, rtol=0)
    result[FORCES].square().sum().backward()
    assert all(weight.grad.abs().sum() > 0 for weight in model.parameters())


def test_nested_output_combines_with_its_input():
    nested = mb.densify(packed())
    model = seeded()
    moved = nested[POSITIONS] + model(nested)[FORCES]
    assert_close(moved.values(), packed()[POSITIONS] + model(packed())[FORCES])


def test_lazy_molecules_may_hold_fields_that_cannot_be_packed():
    lazy = mb.stack([as_dict(a, modes=torch.zeros(len(a))) for a in mixed_atoms()])
    assert_close(mb.pack(seeded()(lazy))["energy"], seeded()(packed())["energy"])


def test_stress_is_absent_where_there_is_no_periodic_volume():
    flat = Atoms("C2", [[0, 0, 0], [1.2, 0.7, 0]], cell=[2.5, 2.5, 0], pbc=[1, 1, 0])
    boxed = molecule("H2O", vacuum=4.0)
    model = seeded().train()
    out = model(packed(bulk("C"), flat, boxed))
    assert out.present("stress").tolist() == [True, False, False]
    assert out["stress"][1:].isnan().all()
    out["stress"][0].sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    assert "stress" not in model(packed(boxed))
    assert not model(packed(boxed), stress=True).present("stress").any()


def test_without_forces_nothing_is_differentiated(monkeypatch):
    monkeypatch.delattr(torch.autograd, "grad")
    out = seeded().train()(packed(), forces=False)
    assert out.keys() == ["energy", ("atoms", "energies")]
    assert out["energy"].requires_grad


def test_references_stay_float64_and_keep_close_conformers_apart():
    model, water = seeded(), molecule("H2O")
    batch = packed(water, shaken(water.copy()))
    model.calibrate(scale=1e-3)
    learnt = model(batch)["energy"]
    model.calibrate(references={"O": -170_000.123456789, 1: -13.6}, shift=0.25)
    model = model.double().float().to(torch.float32).to("cpu", torch.float32)
    assert model.references() == {1: -13.6, 6: 0.0, 8: -170_000.123456789}
    out = model(batch.to(dtype=torch.float32))
    assert_close(out["energy"], learnt - 170_000.123456789 - 27.2 + 0.75, rtol=0, atol=1e-8)
    assert_close(mb.reduce(out, ("atoms", "energies"), "sum"), out["energy"], rtol=0, atol=1e-9)
    assert out[FORCES].dtype == torch.float32


def test_float64_positions_far_from_the_origin_lose_nothing():
    far = packed()
    far[POSITIONS] = far[POSITIONS] + 1e6
    assert_close(seeded()(far)[FORCES], seeded()(packed())[FORCES], atol=1e-5, rtol=0)


@both_forms
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
def test_forces_in_any_grad_mode_hold_no_graph(mode, settings):
    expected = seeded(**settings)(packed())
    with mode():
        model = seeded(**settings).double().float()
        for x in (mb.neighbors(packed(), 4.0), mb.densify(packed()), mb.pad(packed())):
            out = mb.pack(model(x, reuse_pairs=True))
            assert_close(out[FORCES], expected[FORCES])
            assert not any(column.requires_grad for column in out.fields.values())


@both_forms
def test_positions_that_require_a_gradient_give_a_hessian(settings):
    model, batch = seeded(**settings).double(), packed(shaken(molecule("H2O")))

    def forces(positions):
        return model(batch.with_fields({POSITIONS: positions}))[FORCES]

    positions = batch[POSITIONS].clone().requires_grad_()
    assert torch.autograd.gradcheck(forces, positions)
    out = model(batch.with_fields({POSITIONS: positions}))
    assert_close(torch.autograd.grad(out["energy"].sum(), positions)[0], -out[FORCES])
    jacobian = torch.autograd.functional.jacobian
    assert_close(jacobian(forces, positions, vectorize=True), jacobian(forces, positions))


@pytest.mark.parametrize("cutoff", [1.2, 4.0, 6.0])
def test_pairs_of_any_cutoff_give_the_same_answer(cutoff):
    model = seeded().double()
    assert_close(
        model(mb.neighbors(packed(), cutoff), reuse_pairs=True)[FORCES], model(packed())[FORCES]
    )


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_pairs_of_replaced_positions_are_not_used(layout):
    ethanol = packed(molecule("CH3CH2OH"))
    spread = ethanol.with_fields({POSITIONS: ethanol[POSITIONS] * 4})
    x = ragged.as_layout(mb.neighbors(spread, 4.0), layout)
    x[POSITIONS] = x[POSITIONS] / 4
    assert_close(seeded()(x)["energy"], seeded()(ethanol)["energy"])


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("key", [POSITIONS, "cell"])
def test_pairs_of_a_geometry_that_was_changed_in_place_are_not_used(key, copied):
    model, wide = seeded().double(), packed(shaken(bulk("C", a=12.0)))
    x = mb.neighbors(wide, model.cutoff)
    x[key].numpy()[...] *= 0.3  # Through NumPy, not even torch's version counter notices.
    x = x.clone() if copied else x
    expected = model(x.without(["pairs"]))["energy"]
    assert_close(model(x)["energy"], expected)
    assert_close(mb.predict(model, x)["predicted_energy"], expected)
    assert not torch.allclose(model(x, reuse_pairs=True)["energy"], expected)


def test_a_batchs_own_pairs_are_used_on_request(monkeypatch):
    batch, expected = mb.neighbors(packed(), 4.0), seeded()(packed())["energy"]
    monkeypatch.delattr("molbatch.nn.preparation.neighbors")
    assert_close(seeded()(batch, reuse_pairs=True)["energy"], expected)


@both_forms
def test_an_empty_batch_gives_zero_gradients(settings):
    model = seeded(**settings).train()
    for empty in (packed()[:0], mb.neighbors(packed(), 4.0)[:0], mb.pack([])):
        model.zero_grad()
        out = model(empty, stress=True)
        assert (out["energy"].shape, out[FORCES].shape) == ((0,), (0, 3))
        (out["energy"].sum() + out[FORCES].sum() + out["stress"].sum()).backward()
        assert not any(weight.grad.any() for weight in model.parameters())


@both_forms
@pytest.mark.parametrize("layout", ["packed", "padded"])
@pytest.mark.parametrize("reuse_pairs", [False, True])
def test_filler_changes_no_answer_and_no_gradient(settings, layout, reuse_pairs):
    model, data = seeded(**settings, zbl=True).double().train(), mb.Dataset(packed())
    options = {"max_atoms": 40, "max_pairs": 1500, "cutoff": 4.0, "dtype": torch.float64}
    [filled] = mb.Loader(data, fixed_shapes=True, shuffle=False, with_index=True, **options)
    real = ~filled["filler"]
    assert not real.all()
    results = []
    for x in (ragged.as_layout(filled, layout), packed()[filled["dataset_index"][real]]):
        out = mb.pack(model(x, reuse_pairs=reuse_pairs))
        if len(out) > 4:
            assert torch.equal(out.present(FORCES), real)
            assert out["energy"][~real].isnan().all()
            out = out[real]
        loss = out["energy"].sum() + out[FORCES].square().sum()
        results.append((out[FORCES], out["energy"], torch.autograd.grad(loss, model.parameters())))
    assert_close(*results)


def test_an_unknown_element_is_named_with_its_structure():
    batch = mb.pack([as_dict(molecule(name), name=name) for name in ("H2O", "NH3")])
    with pytest.raises(
        mb.MolbatchError, match=r"Structure 1 \(NH3\) has the element N, .* H, C, O"
    ):
        seeded()(batch)
    for number in (0, -1, 500):
        batch["atoms", "numbers"][0] = number
        with pytest.raises(mb.MolbatchError, match=f"element number {number}"):
            seeded()(batch)


@pytest.mark.parametrize(("name", "default"), [("charge", 0), ("multiplicity", 1)])
def test_charge_and_multiplicity_are_used_or_refused(name, default):
    water = molecule("H2O")
    states = [{}, {name: torch.tensor(default)}, {name: torch.tensor(2)}]
    batch = mb.pack([as_dict(water, **state) for state in states])
    with pytest.raises(mb.MolbatchError, match=f"Structure 2 has {name} 2, .*{name}=True"):
        seeded()(batch)
    assert seeded()(batch[:2])["energy"].isfinite().all()
    absent, plain, other = seeded(**{name: True}).double()(batch)["energy"]
    assert_close(absent, plain)
    assert abs(other - plain) > 1e-3


def test_bad_geometry_is_refused():
    with pytest.raises(mb.MolbatchError, match="Structure 1 has atoms 0 and 1 at the same place"):
        seeded()(packed(molecule("H2O"), Atoms("HH")))
    paired = mb.neighbors(packed(), 4.0)
    paired[POSITIONS][0, 0] = torch.nan
    with pytest.raises(mb.MolbatchError, match="not a number"):
        seeded()(paired, reuse_pairs=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"elements": ["Xx"]}, "not an element"),
        ({"elements": []}, "at least one"),
        ({"cutoff": -1}, "positive"),
        ({"layers": 0}, "layers"),
        ({"targets": {"gap": "average"}}, "'mean'"),
        ({"targets": {"forces": "atom"}}, "cannot be named"),
        ({"energy": False}, "needs targets"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(mb.MolbatchError, match=message):
        seeded(**settings)


def test_further_targets_sum_average_and_keep_the_charge():
    targets = {"u": "sum", "gap": "mean", "q": "atom", "dipole": "dipole"}
    model = seeded(targets=targets, energy=False, charge=True).double()
    for name in targets:
        model.calibrate(name, scale=0.0, references={"H": 1.0, "O": 4.0}, shift=0.5)
    water = molecule("H2O")
    water.translate([1, 2, 3])
    out = model(mb.pack([as_dict(water, charge=torch.tensor(3)), as_dict(bulk("C"))]))
    assert out["u"].tolist() == [7.5, 1.0]
    assert out["gap"].tolist() == [2.5, 0.5]
    assert out["atoms", "q"].tolist() == [4.5, 1.5, 1.5, 0.5, 0.5]
    assert_close(out["dipole"][0].numpy(), water.positions.sum(0))
    assert out.present("dipole").tolist() == [True, False]
    assert "energy" not in out
    with pytest.raises(mb.MolbatchError, match="no energy"):
        model(packed(), forces=True)


def test_zbl_is_the_published_repulsion_and_leaves_long_distances_alone():
    def added(distance):
        dimer = packed(Atoms("CO", [[0, 0, 0], [0, 0, distance]]))
        with_zbl, without = (seeded(zbl=zbl).double()(dimer)["energy"] for zbl in (True, False))
        return float(with_zbl - without)

    x = 0.2 / (0.8854 * 0.529177 / (6**0.23 + 8**0.23))
    screening = np.dot(
        [0.1818, 0.5099, 0.2802, 0.02817], np.exp(-x * np.array([3.2, 0.9423, 0.4029, 0.2016]))
    )
    assert added(0.2) == pytest.approx(14.3996 * 6 * 8 / 0.2 * screening, rel=1e-3)
    assert added(1.5) == 0


def test_new_elements_keep_the_old_answers():
    model = seeded(zbl=True, targets={"gap": "mean"}).double()
    model.calibrate(references={8: -2000.0}, scale=2.0, average_neighbors=7)
    state = torch.get_rng_state()
    grown = model.with_elements(["N", 1])
    assert torch.equal(state, torch.get_rng_state())
    assert (grown.elements, model.elements) == ((1, 6, 8, 7), (1, 6, 8))
    assert grown.is_calibrated
    assert mb.equal(grown(packed()), model(packed()))
    ammonia = packed(molecule("NH3"))
    before = grown(ammonia)["energy"]
    grown.calibrate(references={"N": -1500.0})
    assert_close(grown(ammonia)["energy"], before - 1500)
    assert mb.equal(copy.deepcopy(grown)(ammonia), grown(ammonia))


def test_an_architecture_that_breaks_the_contract_is_told_how():
    class Column(mb.nn.Potential):
        def per_atom(self, inputs):
            return {"energy": inputs.positions[:, :1]}

    class OpenOnly(Column):
        supports_periodic = False

    with pytest.raises(mb.MolbatchError, match=r"shape \[3, 1\].* \[3\]"):
        Column([1, 8])(packed(molecule("H2O")))
    with pytest.raises(mb.MolbatchError, match="Structure 1 is periodic"):
        OpenOnly([1, 6, 8])(packed())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@both_forms
def test_cuda_agrees_with_the_cpu(settings):
    model = seeded(**settings, zbl=True).double()
    expected = model(packed())
    out = model.cuda()(packed().to("cuda")).to("cpu")
    assert_close(out.fields, expected.fields, equal_nan=True)
