import json
import sys
from pathlib import Path

import pytest
import torch
from ase.build import molecule
from nn_support import load_example, packed, seeded
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import molbatch as mb

KEPT = Path(__file__).parent / "files"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def edit(path, **changes):
    with safe_open(path, "pt") as file:
        description = json.loads(file.metadata()["molbatch_model"])
    weights = {key: value.clone() for key, value in load_file(path).items()}
    save_file(weights, path, {"molbatch_model": json.dumps(description | changes)})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("architecture", [mb.nn.PaiNN, mb.nn.SchNet])
def test_a_saved_model_gives_the_same_bits(path, architecture, dtype):
    settings = {"targets": {"gap": "mean"}, "units": {"gap": "eV"}, "zbl": True, "charge": True}
    model = seeded(architecture, elements=torch.tensor([8, 1]), **settings)
    model = model.to(dtype).with_elements(["C"])
    model.calibrate(references={6: -1029.123456789}, scale=1.7, shift=0.1, average_neighbors=9.0)
    model.save(path)
    state = torch.get_rng_state()
    with torch.inference_mode():
        loaded = mb.load_model(path.parent)
    assert torch.equal(state, torch.get_rng_state())
    assert (type(loaded), loaded.dtype, loaded.training) == (architecture, dtype, False)
    assert mb.equal(loaded(packed()), model(packed()))
    assert loaded(packed()).meta.units["gap",] == "eV"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("name", ["painn", "schnet", "moments"])
def test_files_of_version_1_give_the_answers_that_they_always_did(name):
    expected = json.loads((KEPT / "answers-v1.json").read_text())[name]
    out = mb.load_model(KEPT / f"{name}-v1.safetensors")(packed(molecule("CH3OH")))
    assert out["energy"].item() == pytest.approx(expected["energy"], abs=1e-4)
    assert out["dipole"][0].tolist() == pytest.approx(expected["dipole"], abs=1e-4)
    assert out["atoms", "forces"][0].tolist() == pytest.approx(expected["force"], abs=1e-4)


def test_a_file_of_moments_second_revision_gives_the_answers_that_it_always_did():
    expected = json.loads((KEPT / "answers-moments-v2.json").read_text())
    out = mb.load_model(KEPT / "moments-v2.safetensors")(packed(molecule("CH3OH")))
    assert out["energy"].item() == pytest.approx(expected["energy"], abs=1e-4)
    assert out["atoms", "forces"][0].tolist() == pytest.approx(expected["force"], abs=1e-4)


def test_a_users_class_must_be_passed_in(path):
    architecture = load_example().DenseAttention
    model = seeded(architecture, heads=2)
    model.save(path)
    with pytest.raises(mb.MolbatchError, match=r"'DenseAttention'.*architecture="):
        mb.load_model(path)
    with pytest.raises(mb.MolbatchError, match="cannot be rebuilt"):
        mb.load_model(path, architecture=mb.nn.PaiNN)
    assert mb.equal(mb.load_model(path, architecture=architecture)(packed()), model(packed()))


def test_a_subclass_is_not_loaded_as_its_parent(path):
    class PaiNN(mb.nn.PaiNN):
        def per_atom(self, inputs):
            return {"energy": 2 * super().per_atom(inputs)["energy"]}

    seeded(PaiNN).save(path)
    with pytest.raises(mb.MolbatchError, match="architecture="):
        mb.load_model(path)


def test_arguments_that_a_subclass_passes_on_are_kept(path):
    class Wide(mb.nn.PaiNN):
        def __init__(self, *arguments, **named):
            super().__init__(*arguments, features=6, **named)

    model = Wide([1, 6, 8], 3.0, layers=1).eval()
    model.save(path)
    assert mb.equal(mb.load_model(path, architecture=Wide)(packed()), model(packed()))


def test_a_term_that_the_constructor_does_not_add_is_not_lost(path):
    model = seeded()
    model.terms.append(seeded(zbl=True).terms[0])
    model.save(path)
    with pytest.raises(mb.MolbatchError, match=r"terms \['ZBL'\]"):
        mb.load_model(path)


def test_a_file_cannot_name_code(path, monkeypatch):
    (path.parent / "named_by_file.py").write_text("class Model: pass")
    monkeypatch.syspath_prepend(path.parent)
    seeded().save(path)
    edit(path, architecture="named_by_file.Model")
    with pytest.raises(mb.MolbatchError, match="not among molbatch's own"):
        mb.load_model(path)
    assert "named_by_file" not in sys.modules


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: edit(path, version=3), "format 3.*Upgrade"),
        (lambda path: edit(path, settings={"elements": [1]}), "cannot be rebuilt"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "damaged"),
        (lambda path: torch.save({}, path), "not a model file"),
        (lambda path: save_file({"a": torch.zeros(1)}, path), "not a molbatch model"),
        (lambda path: path.unlink(), "no model file"),
    ],
)
def test_a_bad_file_is_named(path, spoil, message):
    seeded().save(path)
    spoil(path)
    with pytest.raises(mb.MolbatchError, match=message) as caught:
        mb.load_model(path)
    assert str(path) in str(caught.value)


def test_an_argument_that_a_file_cannot_keep_is_named(path):
    class Activated(mb.nn.Potential):
        def __init__(self, elements, activation=torch.tanh):
            super().__init__(elements)

    with pytest.raises(mb.MolbatchError, match="argument activation"):
        Activated([1]).save(path)
    assert not path.exists()


def test_any_change_to_a_file_is_noticed(path):
    model = seeded()
    model.save(path)
    whole = path.read_bytes()
    for _ in range(8):
        model.save(path)
        assert path.read_bytes() == whole
    start = 8 + int.from_bytes(whole[:8], "little")
    places = range(start, len(whole) - 64, (len(whole) - start) // 10)
    damaged = [whole[:at] + bytes(64) + whole[at + 64 :] for at in places]
    damaged += [whole.replace(b'\\"eV\\"', b'\\"Ha\\"'), whole.replace(b'"F32"', b'"I32"', 1)]
    damaged = set(damaged) - {whole}
    assert len(damaged) > 8
    for content in damaged:
        path.write_bytes(content)
        with pytest.raises(mb.MolbatchError, match="damaged: its checksum"):
            mb.load_model(path)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_weights_that_are_not_finite_are_neither_saved_nor_loaded(path, value):
    for name in (next(iter(dict(seeded().named_parameters()))), "scaling.references"):
        model = seeded()
        model.save(path)
        model.state_dict()[name].view(-1)[0] = value
        with pytest.raises(mb.MolbatchError, match=f"{name}' are not finite"):
            model.save(path)
        assert mb.equal(mb.load_model(path)(packed()), seeded()(packed()))
        with safe_open(path, "pt") as file:
            header = {"molbatch_model": file.metadata()["molbatch_model"]}
        save_file(model.state_dict(), path, header)
        with pytest.raises(mb.MolbatchError, match=f"{name}' are not finite"):
            mb.load_model(path)


class Stacked(mb.nn.Potential):
    def __init__(self, elements, width=2, depth=1):
        super().__init__(elements)
        self.register_buffer("mask", torch.full((2,), -torch.inf))
        self.stack = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(depth))


def test_a_users_class_may_keep_a_mask_but_cannot_be_made_huge(path):
    Stacked([1]).save(path)
    assert mb.load_model(path, Stacked).mask.tolist() == [-torch.inf] * 2
    edit(path, settings={"elements": [1], "width": 10**6})
    with pytest.raises(mb.MolbatchError, match="far larger model"):
        mb.load_model(path, Stacked)


@pytest.mark.parametrize("architecture", [mb.nn.Moments, mb.nn.PaiNN, mb.nn.SchNet])
def test_sizes_that_a_file_cannot_fill_are_refused_before_they_take_memory(path, architecture):
    architecture([1], features=4, layers=1).save(path)
    for sizes, message in [
        ({"layers": 100_000}, "layers can be at most 128"),
        ({"layers": 128, "features": 4096}, "far larger model"),
    ]:
        edit(path, settings={"elements": [1], **sizes})
        with pytest.raises(mb.MolbatchError, match=message):
            mb.load_model(path)
    with pytest.raises(mb.MolbatchError, match="features can be at most 4,096"):
        architecture([1], 5.0, 100_000)


def test_a_deeply_nested_header_is_refused(path):
    save_file({}, path, {"molbatch_model": "[" * 100_000 + "]" * 100_000})
    with pytest.raises(mb.MolbatchError, match="damaged"):
        mb.load_model(path)
