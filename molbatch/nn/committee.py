"""One model or several, asked for answers and not for gradients."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import nn

from molbatch.data.labelling.teachers import Teacher, names_teacher
from molbatch.devices import check_device
from molbatch.errors import MolbatchError
from molbatch.io.repair import require_complete
from molbatch.nn.calculator_model import CalculatorModel
from molbatch.nn.loading import load_model
from molbatch.nn.lookout import Lookout
from molbatch.nn.potential import Potential
from molbatch.nn.preparation import ignored_marks, input_keys
from molbatch.nn.targets import Class, targets_of
from molbatch.nn.terms import reach_of
from molbatch.nn.wrapped import linked_model, wrap_module
from molbatch.paths import PathLike
from molbatch.ragged import Batch
from molbatch.threads import borrow_threads, calm_threads

Model: TypeAlias = nn.Module | PathLike | Teacher
Models: TypeAlias = Model | Sequence[Model]
SPREAD = "_std"


class Committee:
    """Gives its members' mean of each prediction and, if there are several, their spread.

    Args:
        models: A model or the path of one, or several; or one ASE calculator, "xtb" or "mmff".
        device: Where to load those given as paths. Models stay where they are.
        fidelity: The source of labels to answer as, for models that have several.
        wrap: Makes a model of a module that molbatch has not trained.
    """

    def __init__(
        self,
        models: Models,
        device: torch.device | str | None = None,
        fidelity: str | None = None,
        wrap: Callable[[nn.Module], Potential] = wrap_module,
    ) -> None:
        given: list[Any] = list(models) if isinstance(models, list | tuple) else [models]
        if (teacher := find_teacher(given)) is not None:
            given = [CalculatorModel(teacher)]
        if not given or not all(isinstance(m, nn.Module | str | os.PathLike) for m in given):
            raise MolbatchError(
                "Give a model, the path of a model file, or a list of those; or an ASE calculator "
                "such as EMT(), 'xtb' or 'mmff'."
            )
        self.members = [
            (linked_model(m) or wrap(m))
            if isinstance(m, nn.Module)
            else load_model(m).to(check_device(device or "cpu"))
            for m in given
        ]
        if fidelity is not None:
            self.members = [member.at_fidelity(fidelity) for member in self.members]
        first = self.members[0]
        for place, member in enumerate(self.members):
            if (member.targets, member.units) != (first.targets, first.units):
                raise MolbatchError(
                    f"The models of a committee must predict the same things in the same units, "
                    f"but model 0 has {first.targets} {first.units} and model {place} has "
                    f"{member.targets} {member.units}."
                )
        self.targets, self.lookout = first.targets, Lookout()
        self.cutoff = max(reach_of(member) for member in self.members)
        self._logits = [t.logit_key for t in targets_of(first) if isinstance(t, Class)]
        self.needs_positions = any(member._needs_positions for member in self.members)

    def select_inputs(self, batch: Batch) -> Batch:
        """Return the fields that some member reads, having refused incomplete structures."""
        for member in self.members:
            require_complete(batch.without(ignored_marks(member)))
        if isinstance(first := self.members[0], CalculatorModel):
            return first.remember(batch)
        return batch.only([key for m in self.members for key in input_keys(m, batch.fields)])

    def __call__(
        self, batch: Batch, forces: bool | None = None, stress: bool | None = None
    ) -> Batch:
        """Return predictions on the batch's device. A spread is NumPy's standard deviation.

        Any pairs in the batch are trusted, so leave out those that came from a user.
        """
        results = []
        for member in self.members:
            moved = batch if batch.device == member.device else batch.to(member.device)
            with torch.no_grad(), eval_mode(member), self.lookout.watching():
                result = member(moved, forces=forces, stress=stress, reuse_pairs=True)
            result = result.without(self._logits) if self._logits else result
            results.append(result if moved is batch else result.to(batch.device))
        first = results[0]
        if len(results) == 1:
            return first
        # Charges and their dipole come only from members with electrostatics.
        first = first.only([key for key in first.fields if all(key in r.fields for r in results)])
        fields, presence, units = {}, dict(first.presence), dict(first.meta.units)
        for key in first.fields:
            spread = (*key[:-1], key[-1] + SPREAD)
            values = torch.stack([result.column(key) for result in results])
            values = values if values.is_floating_point() else values.double()
            fields[key] = values.mean(0)
            fields[spread] = (values - fields[key]).square().mean(0).sqrt()
            if key in presence:
                presence[spread] = presence[key]
            if key in units:
                units[spread] = units[key]
        return first.with_fields(fields, presence=presence, meta=replace(first.meta, units=units))


def find_teacher(models: Models) -> Teacher | None:
    """Return the calculator, or name of one, that is given as a model. It must be the only one."""
    given = list(models) if isinstance(models, list | tuple) else [models]
    found = [m for m in given if names_teacher(m)]
    if found and len(given) > 1:
        raise MolbatchError(
            "A calculator cannot be one of several models. Give it alone, and combine calculators "
            "with ase.calculators.mixing."
        )
    return found[0] if found else None


def share_cores(models: Iterable[Potential]) -> AbstractContextManager[None]:
    """Return the use of a CPU's threads that suits some models, for a block of many calls."""
    return borrow_threads() if all(m._has_tape for m in models) else calm_threads()


@contextmanager
def eval_mode(model: Potential) -> Iterator[None]:
    """Put a model in eval mode for a while. Each part then goes back to its own mode."""
    training = [module for module in model.modules() if module.training] if model.training else []
    # Module.__setattr__ would take a tenth of the time of a call on one small molecule.
    for module in training:
        vars(module)["training"] = False
    try:
        yield
    finally:
        for module in training:
            vars(module)["training"] = True
