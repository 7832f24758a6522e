"""The training loader, which does on the host whatever a step would have to read values for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from molbatch.data.loader import Loader
from molbatch.data.loader.filler import Capacity
from molbatch.data.loader.prefetch import stage_batch
from molbatch.nn.inputs import Structures, plan_padding
from molbatch.nn.potential import Potential
from molbatch.nn.preparation import Prepared, prepare, prepare_atoms
from molbatch.ragged import Batch
from molbatch.training.loss import Loss

Module = TypeVar("Module", bound=nn.Module)


class StepBatch(NamedTuple):
    """One step's frames.

    Attributes:
        on_host: As they were loaded.
        deliver: Puts them on the device, and returns a batch for the loss and one for the model.
    """

    on_host: Batch
    deliver: Callable[[], tuple[Batch, Batch]]

    def load(self) -> Batch:
        return self.on_host


class StepLoader(Loader[Any]):
    """Yields a `StepBatch` for each step. The first epoch checks the frames, and no later one does.

    Args:
        **options: As for `Loader`.
    """

    def __init__(self, model: Potential, loss: Loss, **options: Any) -> None:
        super().__init__(**options)
        self._model, self._loss = model if self._device is None else _on_host(model), loss
        self._prepares = takes_prepared(model)

    def _stage(
        self, batch: Batch, capacity: Capacity | None, epoch: int
    ) -> Callable[[], StepBatch]:
        structures = self._prepare(batch, epoch == 0) if self._prepares and batch.size else None
        if self._device is None:  # Nothing moves, so nothing need be taken apart.
            weighted = self._loss.with_weights(batch)
            inputs = weighted if structures is None else Prepared.of(weighted, structures)
            return lambda: StepBatch(batch, lambda: (weighted, inputs))
        fields = None if structures is None else structures.fields
        leaves, tree = tree_flatten(structures)
        places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        tensors = [batch.batch_ids(), *(leaves[k] for k in places), *(fields or {}).values()]
        receive = stage_batch(self._loss.with_weights(batch), self._device, tensors)

        def deliver() -> tuple[Batch, Batch]:
            labelled, (labelled._ids["atoms"], *moved) = receive()
            if structures is None:
                return labelled, labelled
            for place, tensor in zip(places, moved, strict=False):
                leaves[place] = tensor
            there: Structures = tree.unflatten(leaves)
            if fields is not None:
                there = there._replace(fields=fields.with_tensors(moved[len(places) :]))
            return labelled, Prepared.of(labelled, there)

        return lambda: StepBatch(batch, deliver)

    def _prepare(self, batch: Batch, checks: bool) -> Structures:
        model = self._model
        if model._holds_module:
            return prepare_atoms(model, batch, checks=checks)
        structures = prepare(model, batch, trust_pairs=True, checks=checks)
        if model.form == "padded" and structures.padding is None:
            padding = plan_padding(structures.architecture_inputs(), model.cutoff or 0.0)
            return structures._replace(padding=padding)
        return structures


def takes_prepared(model: Potential) -> bool:
    """Return False if a user's own `forward`, or a hook on it, may change the batch it is given."""
    return type(model).forward is Potential.forward and not model._forward_pre_hooks


def _on_host(module: Module) -> Module:
    """Return a shallow copy whose buffers are on the CPU. Preparing a batch reads no weights."""
    copied = object.__new__(type(module))
    vars(copied).update(
        vars(module),
        _buffers={name: t if t is None else t.cpu() for name, t in module._buffers.items()},
        _modules={name: m if m is None else _on_host(m) for name, m in module._modules.items()},
    )
    return copied
