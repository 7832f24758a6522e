import warnings

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.constraints import FixAtoms, FixCartesian
from ase.units import Debye
from ase.vibrations import Infrared, Vibrations
from simulation_support import dimer, mixed, morse, organics, packed, painn, with_calculator

import molbatch as mb

FREQUENCIES, HESSIAN = ("modes", "frequencies"), ("hessian", "values")
MATRIX, INTENSITIES = ("matrices", "hessian"), ("modes", "intensities")


@pytest.mark.parametrize(("model", "structures"), [(morse, mixed), (painn, organics)])
def test_the_same_hessians_frequencies_and_modes_as_ase(tmp_path, model, structures):
    model, structures = model(), structures()
    structures[1].set_masses(np.arange(1, len(structures[1]) + 1))
    x = packed(structures)
    x["atoms", "fixed"] = torch.arange(x.rows()) == 1
    for place, (ours, atoms) in enumerate(zip(mb.vibrations(model, x), structures, strict=True)):
        free = [atom for atom in range(len(atoms)) if (place, atom) != (0, 1)]
        atoms = with_calculator(atoms, model)
        largest = np.linalg.norm(atoms.get_forces()[free], axis=1).max()
        assert float(ours["max_force"]) == pytest.approx(largest)
        oracle = Vibrations(atoms, indices=free, delta=1e-5, name=tmp_path / str(place))
        oracle.run()
        data = oracle.get_vibrations()
        np.testing.assert_allclose(ours[HESSIAN], data.get_hessian_2d().ravel(), atol=1e-6)
        blocks = ours[MATRIX][free][:, free]
        np.testing.assert_allclose(blocks, data.get_hessian().transpose(0, 2, 1, 3), atol=1e-6)
        assert ours[MATRIX].isfinite().sum() == blocks.numel()
        expected = data.get_frequencies()
        np.testing.assert_allclose(ours[FREQUENCIES], expected.real - expected.imag, atol=0.05)
        mode = ours["displacements", "vectors"].view(3 * len(free), len(atoms), 3)[-1].numpy()
        expected = data.get_modes(all_atoms=True)[-1]
        np.testing.assert_allclose(mode * np.sign((mode * expected).sum()), expected, atol=1e-5)


@pytest.mark.parametrize("budget", [1, 10, 50])
def test_the_budget_changes_nothing(budget):
    model, x = painn().train(), packed(organics())
    expected = mb.vibrations(model, x)[HESSIAN]
    torch.testing.assert_close(mb.vibrations(model, x, max_atoms=budget)[HESSIAN], expected)
    assert model.training and all(weight.grad is None for weight in model.parameters())


def test_rigid_motions_are_removed_as_each_structure_has_them():
    model = morse()
    relaxed = mb.relax(model, packed([*mixed(), Atoms("Cu")]), 1e-7)
    internal, whole = (mb.vibrations(model, relaxed, remove_rigid=flag) for flag in (True, False))
    assert mb.counts(internal, "modes").tolist() == [6, 9, 1, 15, 12, 0]
    for few, every in zip(internal[:5], whole[:5], strict=True):
        real = every[FREQUENCIES][every[FREQUENCIES].abs() > 1]
        torch.testing.assert_close(few[FREQUENCIES], real)
    assert torch.equal(internal["energy"], relaxed["energy"])
    assert mb.equal(mb.vibrations(model, whole, remove_rigid=True), internal)
    assert "modes" not in mb.relax(model, internal)


def test_an_isotope_has_its_own_mass():
    x = packed([dimer(0.74, "H2")] * 2)
    x["atoms", "isotopes"] = torch.tensor([0, 0, 2, 2])
    light, heavy = mb.vibrations(painn(), x, remove_rigid=True)[FREQUENCIES].tolist()
    assert light / heavy == pytest.approx((2.0141 / 1.008) ** 0.5, rel=1e-4)


def test_a_committee_gives_the_mean_hessian():
    models, x = [painn(0), painn(1)], packed(organics())
    mean = sum(mb.vibrations(model, x)[HESSIAN] for model in models) / 2
    torch.testing.assert_close(mb.vibrations(models, x)[HESSIAN], mean)


def test_a_structure_with_no_free_atom_has_no_modes():
    x = packed([dimer()])
    x["atoms", "fixed"] = torch.ones(2, dtype=torch.bool)
    assert mb.counts(mb.vibrations(morse(), x), "modes").tolist() == [0]


def test_a_bad_structure_is_named_by_its_place_in_the_input():
    with pytest.raises(mb.MolbatchError, match="Structure 1 has atoms 0 and 1 at the same place"):
        mb.vibrations(morse(), packed([mixed()[0], dimer(0.0)]))
    x = packed([dimer()])
    x["atoms", "masses"] = torch.tensor([1.0, 0.0])
    with pytest.raises(mb.MolbatchError, match="one positive number an atom"):
        mb.vibrations(morse(), x)


@pytest.mark.parametrize("layout", [mb.stack, mb.densify, mb.pad, mb.pack, mb.Dataset])
def test_the_hessian_matrix_comes_in_every_layout(layout):
    x = packed([*mixed()[:3], Atoms("Cu")])
    expected = mb.vibrations(morse(), x)
    assert mb.equal(mb.pack(mb.vibrations(morse(), layout(x))), expected)
    assert expected.meta.units[MATRIX] == "eV/Å²"
    assert mb.pad(expected)[MATRIX].shape == (4, 4, 4, 3, 3)


def test_the_blocks_of_fixed_atoms_are_nan_and_can_be_cut_away():
    x = packed(mixed())
    whole = mb.vibrations(morse(), x)
    free = torch.arange(x.rows()) % 3 > 0
    x["atoms", "fixed"] = ~free
    partial = mb.vibrations(morse(), x)
    assert partial[0][MATRIX][0].isnan().all() and partial[0][MATRIX][:, 0].isnan().all()
    cut, expected = (mb.select(result, free, level="atoms") for result in (partial, whole))
    torch.testing.assert_close(cut[MATRIX], expected[MATRIX])


def test_the_inputs_own_matrices_stay_and_stay_absent_where_they_were():
    molecules = [dict(molecule) for molecule in packed([dimer(), dimer(2.3), dimer(2.5)])]
    molecules[1] |= {"bias": torch.eye(2), "contact": torch.ones(2, 2).bool()}
    x = mb.pack(mb.stack(molecules, matrices=["bias", "contact"]))
    result = mb.vibrations(morse(), x)
    assert mb.equal(result.exclude(MATRIX)[1]["matrices"], x[1]["matrices"])
    for name in ("bias", "contact"):
        assert mb.present(result, ("matrices", name)).tolist() == [False, True, False]
    assert result[MATRIX].equal(mb.vibrations(morse(), x.exclude("matrices"))[MATRIX])
    assert mb.equal(mb.pack(mb.pad(result)), result)


def test_a_labelled_hessian_is_not_replaced_in_silence():
    molecule = {**packed([dimer()])[0], "hessian": torch.ones(2, 2, 3, 3)}
    with pytest.warns(mb.MolbatchWarning, match=r"its own \('matrices', 'hessian'\)"):
        once = mb.vibrations(morse(), mb.stack([molecule], matrices=["hessian"]))
    assert once[0][MATRIX].equal(mb.vibrations(morse(), dimer())[MATRIX])
    with warnings.catch_warnings():
        warnings.simplefilter("error", mb.MolbatchWarning)
        assert "matrices" not in mb.relax(morse(), once, max_steps=1)[0]


def test_an_ordinary_field_named_matrices_is_kept():
    x = packed([dimer()])
    x["matrices"] = torch.ones(1, 4, 4)
    with pytest.warns(mb.MolbatchWarning, match="not atom by atom"):
        result = mb.vibrations(morse(), x)
    assert result["matrices"].equal(x["matrices"]) and len(result[HESSIAN]) == 36


def test_fixed_coordinates_are_left_out_of_the_hessian():
    atoms = mixed()[0]
    whole = mb.vibrations(morse(), atoms)[HESSIAN].view(12, 12)
    atoms.set_constraint([FixAtoms([3]), FixCartesian(0, [True, False, True])])
    ours, free = mb.vibrations(morse(), atoms, remove_rigid=True), [1, 3, 4, 5, 6, 7, 8]
    torch.testing.assert_close(ours[HESSIAN].view(7, 7), whole[free][:, free])
    matrix = ours[MATRIX].transpose(1, 2).reshape(12, 12)
    assert matrix.isfinite().sum() == 49 and matrix[free][:, free].flatten().equal(ours[HESSIAN])
    moves = ours["displacements", "vectors"].view(7, 12)
    assert moves.abs().sum(0).nonzero().flatten().tolist() == free
    squares = torch.linalg.eigvalsh(whole[free][:, free]) / atoms.get_masses()[0]
    torch.testing.assert_close(ours[FREQUENCIES], squares.sqrt() * 521.4709)


def with_dipole(seed=0, name="dipole", **settings):
    return painn(seed, targets={name: "dipole"}, **settings)


@pytest.mark.parametrize(
    "model",
    [
        lambda: with_dipole(charge=True, local_charges=True),
        lambda: painn(electrostatics=True, charge=True),
        lambda: [with_dipole(seed, charge=True) for seed in (0, 1)],
    ],
    ids=["target", "electrostatics", "committee"],
)
def test_the_same_infrared_intensities_as_ase(tmp_path, model):
    model, (_, heavy, ion) = model(), organics()
    heavy.set_masses([18, 2, 1])
    ion.info["charge"] = 1
    ion.positions += 5
    ion.set_constraint(FixAtoms([1]))
    result = mb.vibrations(model, [heavy, ion], max_atoms=12)
    for ours, atoms, free in zip(result, [heavy, ion], [[0, 1, 2], [0, 2, 3]], strict=True):
        atoms = with_calculator(atoms, model)
        oracle = Infrared(atoms, indices=free, delta=1e-5, name=tmp_path / str(free))
        oracle.run()
        oracle.read()
        # ASE's are in (D/Å)²/u. The three translations have one frequency, and mix at will.
        expected, distinct = oracle.intensities * 42.2561, ours[FREQUENCIES].abs() > 0.5
        assert expected.max() > 0.01 and distinct.sum() >= 6
        np.testing.assert_allclose(
            ours[INTENSITIES][distinct], expected[distinct], rtol=1e-3, atol=1e-6
        )
        assert ours[INTENSITIES].sum().item() == pytest.approx(expected.sum(), rel=1e-4)


def test_intensities_follow_the_dipoles_unit_and_name():
    x = organics()[1]
    expected = mb.vibrations(with_dipole(), x, remove_rigid=True)[INTENSITIES]
    in_debye = mb.vibrations(with_dipole(name="mu", units={"mu": "debye"}), x, remove_rigid=True)
    assert len(expected) == 3
    torch.testing.assert_close(in_debye[INTENSITIES], expected * Debye**2)
    with pytest.warns(mb.MolbatchWarning, match="no infrared intensities.* 'furlong'"):
        assert INTENSITIES not in mb.vibrations(with_dipole(units={"dipole": "furlong"}), x).keys(
            True
        )


def test_only_a_molecule_with_a_dipole_has_intensities():
    water, boxed = organics()[1], organics()[1]
    boxed.cell, boxed.pbc = [5, 5, 5], True
    alone = mb.vibrations(with_dipole(), packed([water]))
    both = mb.vibrations(with_dipole(), packed([boxed, water]))
    assert mb.present(both, INTENSITIES).tolist() == [False, True]
    assert both[1][INTENSITIES].sum().item() == pytest.approx(alone[INTENSITIES].sum().item())
    assert both[INTENSITIES][:9].isnan().all() and both.meta.units[INTENSITIES] == "km/mol"
    assert INTENSITIES not in mb.vibrations(with_dipole(), packed([boxed]))
    assert INTENSITIES not in mb.vibrations(painn(), alone)
