from types import SimpleNamespace

import pytest
import torch
from ase.build import molecule
from viz_support import AWKWARD, Page, named

import molbatch as mb
from molbatch.viz.display import batch_html

HOLDERS = {"lazy": lambda x: x, "packed": mb.pack, "dataset": mb.Dataset, "audit": mb.inspect}
each_holder = pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)


@each_holder
def test_the_table_gives_ranges_of_present_values_and_coverage(hold):
    lazy = named("H2O", "CH4", "CO")
    lazy[0]["rank"], lazy[2]["rank"] = torch.tensor(4), torch.tensor(7)
    page = Page(hold(lazy))
    assert page.row("rank") == ["int64", "", "4 to 7", "2 of 3"]
    assert page.row("numbers") == ["int64", "", "1 to 8", "all"]
    assert ["atoms: 10 rows, 2 to 5 each"] in page.rows
    assert sum(source.startswith("data:image/png") for source in page.images) == 1


@pytest.mark.parametrize("hold", [mb.stack, mb.pack, mb.Dataset])
def test_a_few_structures_are_drawn_from_first_to_last(hold):
    page = Page(hold(named("H2O", *["CH4"] * 20, "CO")))
    assert [len(balls) for balls in page.shapes("circle")] == [3, 5, 5, 5, 5, 2]
    assert "0: H2O" in page.lines and "21: CO" in page.lines


@each_holder
@pytest.mark.parametrize("text", AWKWARD)
def test_names_of_molecules_and_fields_stay_text(hold, text):
    lazy = named("H2O", "H2O", names=[text] * 2)
    lazy[text] = torch.ones(2)
    page = Page(hold(lazy))
    assert f"1: {text}" in page.lines and page.row(text)[0] == "float32"
    assert not page.scripts and all(source.startswith("data:") for source in page.images)
    # MathJax looks for its delimiters within one text node.
    assert all(node in "$\\" or not set(node) & set("$\\") for node in page.nodes)


@each_holder
def test_no_molecules(hold):
    page = Page(hold(named("H2O")[:0]))
    assert page.says("of 0 molecules") and not page.images


def test_a_large_dataset_is_sampled_out_of_step_with_its_order_and_says_so(monkeypatch):
    data = mb.Dataset(named("H2O", "CO"))[torch.arange(1_000_000) % 2]
    gather, asked = mb.Dataset.gather, []

    def counting(self, positions, keys=None):
        asked.append(len(positions))
        return gather(self, positions, keys)

    monkeypatch.setattr(mb.Dataset, "gather", counting)
    page = Page(data)
    assert max(asked) <= 5000
    assert page.says("1,000,000 molecules") and page.says("5,000 picked at random")
    assert ["atoms: 2 to 3 each"] in page.rows and page.row("numbers")[-1] == "all sampled"


def test_values_that_are_not_finite_are_counted_and_gradients_do_no_harm():
    batch = mb.pack(named("H2O", "CH4"))
    positions = batch["atoms", "positions"].clone()
    positions[4] = torch.nan
    batch["atoms", "positions"] = positions.requires_grad_() * 1
    page = Page(batch)
    assert page.row("positions")[2].endswith("; 3 not finite")
    assert [len(balls) for balls in page.shapes("circle")] == [3, 4]
    assert "1 atom without a finite position" in page.lines


def test_what_is_not_chemistry_gets_a_table_alone():
    page = Page(mb.stack([{"xyz": torch.ones(2, 7)}] * 2, per_atom=["xyz"]))
    assert page.row("xyz") == ["float32 [7]", "", "1", "all"] and not page.images


def test_a_stack_that_cannot_pack_shows_its_text():
    page = Page(mb.stack([{"<b>": torch.ones(n)} for n in (2, 3)]))
    assert page.says("LazyStack of 2 molecules with the fields '<b>'")


def test_an_audit_draws_the_frames_at_fault():
    crushed = molecule("NH3")
    crushed.positions[1] = crushed.positions[0] + 0.05
    page = Page(mb.inspect(mb.stack([molecule("H2O"), crushed, molecule("CH4")])))
    assert page.says("overlap in 1 frame: 1") and "1: H3N" in page.lines
    assert "atoms 0 and 1 are 0.09 Å apart" in page.lines
    assert [len(balls) for balls in page.shapes("circle")] == [4]
    assert Page(mb.inspect(named("H2O", "CH4"))).says("nothing found")


def test_molecules_without_positions_are_drawn_as_formulas(tmp_path):
    (tmp_path / "table.csv").write_text("name,smiles\nbenzene,c1ccccc1\nethanol,CCO\n")
    data = mb.Dataset(tmp_path / "table.csv", conformers=0)
    for page in (Page(data), Page(mb.show(data))):
        assert len(page.shapes("path")) == 2 and all(page.shapes("path"))
        assert not any(page.shapes("circle")) and "1: ethanol" in page.lines


@pytest.mark.parametrize(
    ("hold", "title"),
    [
        (mb.densify, "Nested batch of 3 molecules"),
        (lambda x: mb.pad(x, to=8), "Padded batch of 3 molecules, padded to 8 atoms"),
        (lambda x: mb.pad(x)[1], "Molecule, padded to 5 atoms"),
        (lambda x: x[1], "Molecule"),
    ],
)
def test_every_layout_and_a_lone_molecule_show_as_a_lazy_stack_does(hold, title):
    lazy = named("H2O", "CH4", "CO")
    page = Page(SimpleNamespace(_repr_html_=lambda: batch_html(hold(lazy))))
    expected = Page(lazy if "batch" in title else lazy[1:2])
    assert title in page.lines and sorted(page.rows) == sorted(expected.rows)
    assert page.images == expected.images
