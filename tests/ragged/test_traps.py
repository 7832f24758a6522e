"""Faults that plain tensordict and torch have, which nobody should meet through molbatch."""

import io
import pickle

import pytest
import torch
from ragged_support import LAYOUTS, chain, chains
from tensordict import LazyStackedTensorDict, TensorDict
from torch.utils.data import DataLoader

import molbatch as mb

POSITIONS, FORCES = ("atoms", "positions"), ("atoms", "forces")


@pytest.mark.parametrize("sizes", [[3, 3], [3], [2, 3]])
def test_equal_sizes_change_no_type(sizes):
    assert mb.densify(chains(sizes))[POSITIONS].layout == torch.jagged
    assert isinstance(chains(sizes)[POSITIONS], list)


def assert_fields_combine(nested):
    batch = mb.pack(nested)
    product = nested[POSITIONS] * nested[FORCES] - nested[POSITIONS]
    assert torch.equal(product.values(), batch[POSITIONS] * batch[FORCES] - batch[POSITIONS])


def test_nested_fields_share_their_offsets():
    nested = chains([2, 3, 1], "nested")
    assert_fields_combine(nested)
    assert_fields_combine(mb.to(nested, dtype=torch.float32))
    assert_fields_combine(nested.to("cpu"))
    assert_fields_combine(nested.clone())
    assert_fields_combine(pickle.loads(pickle.dumps(nested)))
    for index in ([2, 0], slice(1, None), torch.tensor([True, False, True])):
        assert_fields_combine(mb.select(nested, index))
        assert_fields_combine(nested[index])
    cast = mb.to(nested, dtype=torch.float32)
    assert (cast[POSITIONS] - nested[POSITIONS]).values().abs().max() < 1e-6


def test_nested_fields_share_their_offsets_after_a_worker():
    molecules = mb.unbind(chains([2, 3, 1, 4]))
    batches = list(DataLoader(molecules, batch_size=2, num_workers=1, collate_fn=mb.densify))
    for nested in batches:
        assert_fields_combine(nested)
    assert mb.equal(mb.cat(batches), molecules)


@pytest.mark.parametrize("atoms_have_a_batch_size", [False, True])
def test_padding_gives_masks_with_or_without_batch_sizes(atoms_have_a_batch_size):
    frames = mb.unbind(chains([2, 3]))
    for frame in [] if atoms_have_a_batch_size else frames:
        frame["atoms"].batch_size = []
    padded = mb.pad(LazyStackedTensorDict(*frames))
    assert padded["atoms", "mask"].tolist() == [[True, True, False], [True] * 3]


@pytest.mark.parametrize("layout_name", ["strided", "jagged"])
def test_tensordicts_own_nested_results_are_accepted(layout_name):
    lazy = chains([2, 3, 4])
    frames = [molecule.clone() for molecule in lazy]
    for frame in frames:
        frame["atoms"].batch_size = frame["bonds"].batch_size = []
    theirs = LazyStackedTensorDict(*frames).densify(layout=getattr(torch, layout_name))
    assert mb.equal(mb.select(theirs, [2, 0]), lazy[[2, 0]])
    assert_fields_combine(mb.densify(theirs))


def test_a_lazy_stack_reads_assigns_and_slices():
    lazy = chains([2, 3])
    assert [len(rows) for rows in lazy.get(POSITIONS)] == [2, 3]
    lazy[0] = chain(5)
    unlabelled = chain(3)
    del unlabelled["atoms"]["forces"]
    lazy[1] = unlabelled
    assert mb.counts(lazy).tolist() == [5, 3]
    assert mb.present(lazy, FORCES).tolist() == [True, False]
    for index in (slice(1), slice(0), [], torch.tensor([False, False])):
        assert type(lazy[index]) is type(lazy)


@pytest.mark.parametrize("layout", ["nested", "padded"])
def test_a_plain_tensordict_that_was_cast_is_refused(layout):
    with pytest.raises(mb.MolbatchError, match=r"mb\.to"):
        mb.pack(TensorDict(chains([2, 3], layout).to_dict(), [2]).to(torch.float32))


def test_a_lazy_stacks_own_cast_spares_numbers_and_energies():
    cast = chains([2, 3]).to(torch.float32)
    assert cast["atoms", "numbers"][0].dtype == torch.int64
    assert cast["energy"][0].item() == -170000.001


def test_a_jagged_leaf_can_be_differentiated_twice():
    nested = chains([2, 3], "nested")
    positions = nested[POSITIONS].requires_grad_()
    weight = torch.tensor(2.0, requires_grad=True)
    energy = weight * mb.pack(nested)[POSITIONS].pow(3).sum()
    (nested["atoms", "gradient"],) = torch.autograd.grad(energy, positions, create_graph=True)
    mb.pack(nested)["atoms", "gradient"].sum().backward()
    torch.testing.assert_close(weight.grad, 3 * positions.values().square().sum().float())


def test_pickles_name_only_the_classes_whose_paths_are_kept():
    named = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    history = mb.History(2, ["energy"])
    batches = [history.push(chains([2, 3], layout)) for layout in LAYOUTS]
    Recorder(
        io.BytesIO(
            pickle.dumps(
                [*batches, chains([2])["atoms"], batches[2]["atoms"], batches[0][0], history]
            )
        )
    ).load()
    kept = ["batch.Batch", "meta.Meta", "lazy.LazyStack", "lazy._FieldGroup", "history.History"]
    kept += ["tensordicts.DenseBatch"]
    ours = {path for path in named if path.startswith("molbatch")}
    assert ours == {f"molbatch.ragged.{path}" for path in kept}


def test_a_pickled_molecule_does_not_drag_its_batch_along():
    lazy = LAYOUTS["lazy"](chains([50] * 100, "packed"))
    assert len(pickle.dumps(lazy[0])) < len(pickle.dumps(lazy)) / 20
