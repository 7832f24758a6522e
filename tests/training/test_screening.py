"""Frames of weight zero and frames with wild labels leave a run as it would be without them."""

import copy

import numpy as np
import pytest
import torch
from training_support import REFERENCES, frame, frames, lone_atom, same_weights, train

import molbatch as mb
from molbatch.training.checkpoints import Checkpoint

pytestmark = pytest.mark.filterwarnings("error::molbatch.MolbatchWarning")


def labelled(count=24):
    """Clusters and crystals, with a further target."""
    molecules = frames(count // 2) + frames(count // 2, seed=1, periodic=True)
    for molecule in molecules:
        molecule["gap"] = 4 + molecule["atoms"]["positions"][0, 0]
    return molecules


def spoil(molecule, name, factor):
    fields = molecule["atoms"] if name == "forces" else molecule
    fields[name] = fields[name] * factor


def assert_same_run(first, second):
    assert same_weights(first, second)
    losses = [
        [line["validation_loss"] for line in m.run_summary["history"]] for m in (first, second)
    ]
    assert losses[0] == losses[1]
    assert first.run_summary["validation"] == second.run_summary["validation"]


def parts_of(molecules, out):
    split = mb.Dataset(mb.stack(molecules)).load_split(out / "split.npz")
    return {name: positions.tolist() for name, positions in split.positions.items()}


@pytest.mark.parametrize(
    ("name", "factor"),
    [("energy", 0), ("energy", 1 / 27.2), ("forces", 1e3), ("stress", 1602), ("gap", 27.2)],
)
def test_a_run_with_wild_labels_is_the_run_without_their_frames(tmp_path, name, factor):
    molecules, settings = labelled(40), {"targets": "gap:mean", "loss": "squared"}
    clean = train(molecules[:22] + molecules[24:], None, **settings)
    for molecule in molecules[22:24]:
        spoil(molecule, name, factor)
    with pytest.warns(mb.MolbatchWarning, match=f"leaves out frames 22, 23 of the data.*{name}"):
        assert_same_run(train(molecules, tmp_path, **settings), clean)
    assert parts_of(molecules, tmp_path)["outliers"] == [22, 23]
    assert [22, 23] in [finding.frames for finding in mb.inspect(mb.stack(molecules)).findings]


def test_outliers_can_be_kept_and_a_label_of_no_weight_costs_no_frame(tmp_path):
    molecules = frames()
    molecules[5]["energy"] *= 0
    train(molecules, tmp_path / "kept", outliers="keep")
    model = train(molecules, tmp_path / "forces", energy_weight=0, validation_size=0)
    assert all("outliers" not in parts_of(molecules, tmp_path / run) for run in ("kept", "forces"))
    assert model.references() == pytest.approx({z: REFERENCES[z] for z in (1, 6, 8)}, abs=1)


def test_fine_tuning_screens_the_new_the_replayed_and_the_validation_frames():
    base = train(frames(), None)
    sets = {"data": frames(seed=1), "replay": frames(seed=2), "validation": frames(12, seed=3)}

    def tune(sets):
        data, replay, validation = (mb.stack(molecules) for molecules in sets.values())
        return train(data, None, copy.deepcopy(base), replay=replay, validation=validation)

    clean = tune({name: molecules[:7] + molecules[8:] for name, molecules in sets.items()})
    for molecules in sets.values():
        molecules[7]["energy"] *= 0
    with pytest.warns(mb.MolbatchWarning) as notices:
        assert_same_run(tune(sets), clean)
    assert [str(notice.message).split(".")[0] for notice in notices] == [
        f"Training leaves out frame 7 of the {name}"
        for name in ("data", "replay data", "validation data")
    ]


def test_a_small_second_source_of_labels_is_judged_by_itself(tmp_path):
    molecules = [{**molecule, "source": "a"} for molecule in frames(40)]
    for molecule in [frame(np.random.default_rng(seed), 8) for seed in range(3)]:
        molecules.append({**molecule, "source": "b", "energy": molecule["energy"] / 10})
    train(molecules, tmp_path, fidelity_key="source", validation_size=0)
    assert parts_of(molecules, tmp_path) == {"training": list(range(43))}
    with pytest.warns(mb.MolbatchWarning, match="frames 40, 41, 42.*fidelity_key"):
        train(molecules, None)


def test_a_squeezed_frame_is_trained_on_but_sets_no_scale(tmp_path):
    molecules, squeezed = frames(), frames(1, seed=5)[0]
    squeezed["atoms"]["positions"][1] = squeezed["atoms"]["positions"][0] + [0.3, 0, 0]
    squeezed["atoms"]["forces"][:2, 0] = -5000, 5000
    squeezed["energy"] += 900
    clean = train(molecules, None, validation_size=0)
    model = train([*molecules, squeezed], tmp_path, validation_size=0)
    assert parts_of([*molecules, squeezed], tmp_path) == {"training": list(range(25))}
    assert model.references() == pytest.approx(clean.references(), abs=1e-9)
    assert model.scaling.scale.item() == pytest.approx(clean.scaling.scale.item())


@pytest.mark.parametrize(
    "weights",
    [{"frame_weight_key": "w"}, {"group_by": "config_type", "group_weights": {"junk": 0}}],
)
def test_frames_of_weight_zero_play_no_part(tmp_path, weights):
    junk = {
        **frame(np.random.default_rng(0), 60, (14,)),
        "charge": 2,
        "w": 0.0,
        "config_type": "junk",
    }
    molecules = frames()
    mixed = [junk, *molecules[:9], {**junk, "energy": np.nan}, *molecules[9:]]
    model = train(mixed, tmp_path, **weights)
    clean = train(molecules, None, group_by=weights.get("group_by"))
    assert_same_run(model, clean)
    assert model.settings == clean.settings
    assert parts_of(mixed, tmp_path)["zero_weight"] == [0, 10]
    with pytest.raises(mb.MolbatchError, match="every frame has a weight of zero"):
        train([junk, junk], None, **weights)


def test_an_isolated_atom_of_weight_zero_gives_no_reference():
    atoms = [lone_atom(z, REFERENCES[z] + 1, w=1.0) for z in (1, 6, 8)]
    model = train([lone_atom(1, -99.0, w=0.0), *atoms, *frames()], None, frame_weight_key="w")
    assert model.references()[1] == REFERENCES[1] + 1


def test_the_labels_of_atoms_of_weight_zero_play_no_part():
    molecules = frames()
    for atoms in (molecule["atoms"] for molecule in molecules):
        atoms["trust"] = np.arange(len(atoms["numbers"])).clip(0, 1).astype(float)
        atoms["q"] = atoms["forces"][:, 0].copy()
    settings = {"atom_weight_key": "trust", "targets": "atoms.q"}
    clean = train(molecules, None, **settings)
    for number, atoms in enumerate(molecule["atoms"] for molecule in molecules):
        atoms["forces"][0] = atoms["q"][0] = np.nan if number % 2 else 1e6
    assert_same_run(train(molecules, None, **settings), clean)


def test_a_run_resumes_on_the_frames_that_it_had(tmp_path):
    molecules = [{**molecule, "w": float(n != 3)} for n, molecule in enumerate(frames())]
    molecules[5]["energy"] *= 0
    with pytest.warns(mb.MolbatchWarning, match="frame 5"):
        train(molecules, tmp_path, frame_weight_key="w")
    before = parts_of(molecules, tmp_path)
    train(molecules, tmp_path, resume=True, steps=3)
    assert parts_of(molecules, tmp_path) == before
    assert (before["zero_weight"], before["outliers"]) == ([3], [5])


def test_a_run_of_the_release_resumes_with_all_of_its_frames(tmp_path, monkeypatch):
    molecules = [{**molecule, "w": float(n != 3)} for n, molecule in enumerate(frames())]
    molecules[5]["energy"] *= 0
    with monkeypatch.context() as patch:
        patch.setattr(
            "molbatch.training.screening.Screen._find_weightless", lambda *_: torch.arange(0)
        )
        train(molecules, tmp_path, frame_weight_key="w", outliers="keep", validation_size=0)
    saved = Checkpoint.read(file := tmp_path / "checkpoint.safetensors")
    del saved.state["screening"], saved.state["settings"]["outliers"]
    saved.write(file)
    for steps in (3, 4):
        train(molecules, tmp_path, resume=True, steps=steps)
        assert parts_of(molecules, tmp_path) == {"training": list(range(24))}
