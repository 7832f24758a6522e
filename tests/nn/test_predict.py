import ase.io
import numpy as np
import pytest
import torch
from ase.build import molecule
from ase.calculators.singlepoint import SinglePointCalculator
from nn_support import as_dict, load_example, mixed_atoms, packed, seeded, shaken
from torch.testing import assert_close
from typer.testing import CliRunner

import molbatch as mb
from molbatch import ragged
from molbatch.cli import app
from molbatch.nn.committee import Committee
from molbatch.nn.prediction import predict_chunks

FORCES, PREDICTED = ("atoms", "forces"), ("atoms", "predicted_forces")


def run(*arguments):
    return CliRunner().invoke(app, ["predict", *map(str, arguments)], catch_exceptions=False)


def write_labelled(path, frames):
    for number, atoms in enumerate(frames):
        atoms.calc = SinglePointCalculator(atoms, energy=-1.0 - number, forces=atoms.positions / 8)
    ase.io.write(path, frames)
    return path


@pytest.mark.parametrize("layout", ["lazy", "nested", "padded", "packed", "molecule"])
def test_predictions_sit_beside_the_labels(layout):
    model = seeded().double().train()
    labelled = packed().with_fields({("energy",): torch.arange(4.0)})
    x = ragged.as_layout(labelled, layout)
    result = mb.predict(model, x, max_atoms=5)
    assert ragged.layout_of(result) == layout
    out, expected = mb.pack(result), mb.pack(model(x))
    assert "predicted_energy" not in mb.pack(x)
    assert_close(out["energy"], mb.pack(x)["energy"])
    for key, column in expected.fields.items():
        assert_close(out[(*key[:-1], f"predicted_{key[-1]}")], column, equal_nan=True)
    assert torch.equal(out.present("predicted_stress"), expected.present("stress"))
    assert all(module.training for module in model.modules())
    assert not out[PREDICTED].requires_grad


def test_a_dataset_a_file_and_nothing_at_all(tmp_path):
    model, path = seeded(), write_labelled(tmp_path / "in.xyz", mixed_atoms())
    expected = model(packed())["energy"]
    from_dataset = mb.predict(model, mb.Dataset(path)[[2, 0]])
    assert_close(from_dataset["predicted_energy"], expected[[2, 0]], atol=1e-5, rtol=0)
    assert_close(mb.pack(mb.predict(model, path))["predicted_energy"], expected, atol=1e-5, rtol=0)
    assert mb.predict(model, packed()[:0])["predicted_energy"].shape == (0,)


def test_a_committee_gives_mean_and_spread():
    members = [seeded(seed=1), seeded(seed=2, cutoff=3.0), seeded(mb.nn.SchNet)]
    out = mb.predict(members, packed())
    for key, new in [("energy", "predicted_energy"), (FORCES, PREDICTED)]:
        each = np.stack([member(packed())[key] for member in members])
        spread = f"{new}_std" if key == "energy" else ("atoms", "predicted_forces_std")
        assert_close(out[new].numpy(), each.mean(0))
        assert_close(out[spread].numpy(), each.std(0))
    assert out.present("predicted_stress_std").tolist() == [False, True, False, True]
    with pytest.raises(mb.MolbatchError, match="same things"):
        mb.predict([seeded(), seeded(targets={"gap": "mean"})], packed())


def test_no_field_is_ever_replaced():
    once = mb.predict(seeded(), packed())
    with pytest.raises(mb.MolbatchError, match="already has 'predicted_energy'"):
        mb.predict(seeded(seed=1), once)
    twice = mb.predict(seeded(seed=1), once, prefix="new_")
    assert torch.equal(twice["predicted_energy"], once["predicted_energy"])
    assert not torch.equal(twice["new_energy"], once["predicted_energy"])


def test_chunks_stream_and_errors_count_from_the_start_of_the_source():
    chunks = iter([packed(), packed(*map(molecule, ("H2O", "CH4", "NH3"))), packed()])
    stream = predict_chunks(Committee(seeded()), chunks, max_atoms=4)
    assert len(next(stream)) == 4
    with pytest.raises(mb.MolbatchError, match="Structure 6 has the element N"):
        next(stream)
    assert len(list(chunks)) == 1


@pytest.mark.parametrize("flag", ["is_2d", "lacks_hydrogens"])
def test_incomplete_structures_are_refused(flag):
    batch = mb.pack([as_dict(molecule("H2O"), **{flag: torch.tensor(f)}) for f in (False, True)])
    with pytest.raises(mb.MolbatchError, match="repair"):
        mb.predict(seeded(), batch)


def test_the_command_writes_what_ase_reads(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    source, out = write_labelled(tmp_path / "in.xyz", mixed_atoms()), tmp_path / "out.xyz"
    models = [tmp_path / f"{seed}.safetensors" for seed in (0, 1)]
    for seed, path in enumerate(models):
        seeded(seed=seed).save(path)
    assert "Wrote 4 structures" in run(*models, source, out, "--max-atoms", 6).output
    frames = ase.io.read(out, ":")
    assert [atoms.get_potential_energy() for atoms in frames] == [-1, -2, -3, -4]
    assert ["predicted_stress" in atoms.info for atoms in frames] == [False, True, False, True]
    for atoms in frames:
        each = [seeded(seed=seed)(packed(atoms)) for seed in (0, 1)]
        assert atoms.get_forces() == pytest.approx(atoms.positions / 8, abs=1e-7)
        mean = ((each[0][FORCES] + each[1][FORCES]) / 2).numpy()
        assert atoms.arrays["predicted_forces"] == pytest.approx(mean, abs=1e-4)
        gap = abs(each[0]["energy"] - each[1]["energy"]).item()
        assert atoms.info["predicted_energy_std"] == pytest.approx(gap / 2, abs=1e-4)


def test_the_command_loses_nothing(tmp_path):
    model, out = tmp_path / "model.safetensors", tmp_path / "out.xyz"
    seeded().save(model)
    source = write_labelled(tmp_path / "in.xyz", [molecule("H2O"), molecule("NH3")])
    out.write_text("kept")
    with pytest.raises(mb.MolbatchError, match="overwrite"):
        run(model, source, out)
    with pytest.raises(mb.MolbatchError, match="element N"):
        run(model, source, out, "--overwrite")
    with pytest.raises(mb.MolbatchError, match="source itself"):
        run(model, source, source, "--overwrite")
    assert out.read_text() == "kept"
    assert len(list(tmp_path.iterdir())) == 3


def test_the_worked_example_trains_saves_and_loads(tmp_path, capsys):
    example = load_example()
    frames = [shaken(molecule(name), seed) for seed in range(8) for name in ("H2O", "CH3OH")]
    source = write_labelled(tmp_path / "train.xyz", frames)
    example.main([str(source), "--out", str(tmp_path / "run"), "--minutes", "0.05"])
    assert "First structure" in capsys.readouterr().out
    assert mb.load_model(tmp_path / "run", architecture=example.DenseAttention).is_calibrated


@pytest.mark.parametrize("max_atoms", [None, 4])
def test_bad_structures_can_be_marked_while_the_rest_are_predicted(max_atoms):
    fused, good = molecule("H2O"), [molecule("CH4"), mixed_atoms()[1]]
    fused.positions[1] = fused.positions[0]
    drawing = as_dict(molecule("H2O"), is_2d=torch.tensor(True))
    batch = mb.pack([*map(as_dict, [molecule("NH3"), good[0], fused, good[1]]), drawing])
    with pytest.warns(mb.MolbatchWarning, match="3 of 5 structures have no predictions"):
        out = mb.predict(seeded(), batch, on_error="skip", max_atoms=max_atoms)
    held, expected = out.present("predicted_energy"), mb.predict(seeded(), packed(*good))
    assert held.tolist() == out.present(PREDICTED).tolist() == [False, True, False, True, False]
    for key in ("predicted_energy", "predicted_stress", PREDICTED):
        assert_close(out[held][key], expected[key], equal_nan=True)
        assert out[~held][key].isnan().all()
    assert torch.equal(out.present("predicted_error"), ~held)
    words = ["0 has the element N", "2 has atoms 0 and 1", "4 is a 2D drawing"]
    assert all(w in reason for w, reason in zip(words, out[~held]["predicted_error"], strict=True))
    with pytest.warns(mb.MolbatchWarning, match="1 of 1"):
        assert mb.predict(seeded(), batch[:1], on_error="skip")["predicted_energy"].isnan().all()


@pytest.mark.parametrize("name", ["out.xyz", "out.store"])
def test_the_command_can_mark_a_bad_structure(tmp_path, name):
    seeded().save(tmp_path / "model.safetensors")
    source = write_labelled(tmp_path / "in.xyz", [molecule("H2O"), molecule("NH3")])
    with pytest.warns(mb.MolbatchWarning, match="1 of 2"):
        run(tmp_path / "model.safetensors", source, tmp_path / name, "--on-error", "skip")
    out = mb.pack(mb.read(tmp_path / name))
    assert out.present("predicted_energy").tolist() == [True, False]
    assert "element N" in out["predicted_error"][1]
