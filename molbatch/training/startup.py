"""A new or a resumed run starts here: settings and data become a model, parts and a loss."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from molbatch.data.opening import Data, open_dataset
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.keys import ENERGY
from molbatch.nn import Potential
from molbatch.nn.committee import eval_mode
from molbatch.nn.elements import References, list_symbols
from molbatch.nn.leverage import leverage_of, set_leverage
from molbatch.nn.prediction import require_as_trained, spare_conformers
from molbatch.nn.preparation import accepts_state
from molbatch.nn.targets import (
    ENERGY_AND_DERIVATIVES,
    ENERGY_TARGET,
    FORCES_TARGET,
    make_targets,
    targets_of,
)
from molbatch.nn.wrapped import Wrapped
from molbatch.ragged import Layout, show_key
from molbatch.training import building, references, resuming
from molbatch.training.checkpoints import Checkpoint
from molbatch.training.coverage import record_domain, widen_domain
from molbatch.training.default_schedule import add_default_schedule, add_default_size
from molbatch.training.frames import predict_targets, take_sample
from molbatch.training.ions import choose_ion_cutoff, fit_formal_charges
from molbatch.training.loss import Loss, LossFunction, OwnLoss, RowWeights
from molbatch.training.settings import TrainSettings
from molbatch.training.split import Parts, Sources, divide
from molbatch.training.survey import Survey

# Along a trajectory, the spread of the energy an atom is less than the forces times this many Å.
_THERMAL_LENGTH, _MOST_ENERGY_WEIGHT = 0.1, 30.0


class Code(NamedTuple):
    """What a user gives in Python and no file can hold: a model, its layout and a loss."""

    model: nn.Module | None
    layout: Layout | None
    loss: LossFunction | None


class Plan(NamedTuple):
    """A plan holds all that a run needs to start. Its settings have every default filled in."""

    model: Potential
    loss: Loss
    parts: Parts
    settings: TrainSettings


def plan_new_run(
    sources: Sources,
    code: Code,
    settings: TrainSettings,
    device: torch.device,
    cores: int,
    say: Callable[[str], None],
    as_new: bool = False,
) -> Plan:
    """Divide the data, and build, grow and calibrate the model, which is from `find_model`."""
    given, wrapped, asked = code.model, None, settings
    if given is None:
        settings = building.choose_architecture(settings, sources.data)
    elif not isinstance(given, Potential):
        given = wrapped = building.wrap_for_training(given, sources.data, settings, code.layout)
    else:
        require_as_trained(given, code.layout, None, None)
    assert given is None or isinstance(given, Potential)
    positions = building.reads_positions(given, settings)
    kinds = building.choose_kinds(settings, given, positions)
    own = {"energy": "sum"} if given is None else given.targets
    targets = make_targets({**own, **kinds}, {})
    cutoff = settings.cutoff if given is None else given.cutoff
    fidelity_key = None if given is None else given.fidelity_key
    parts = divide(sources, settings, cutoff, targets, positions, fidelity_key)
    is_open = given is None and asked.cutoff is None
    if is_open and cutoff and building.wants_electrostatics(settings, parts.training):
        settings = dataclasses.replace(settings, cutoff=choose_ion_cutoff(parts.training, cutoff))
        if settings.cutoff != cutoff:
            say(f"The cutoff is {settings.cutoff:g} Å, since the frames hold ions that far apart.")
            if len(parts.isolated):  # Which atoms are isolated depends on it.
                parts = divide(sources, settings, settings.cutoff, targets, positions)
    if given is None:
        settings = add_default_size(settings, asked, parts.training, cores)
    is_new = given is None or wrapped is not None
    model = building.build_model(parts, kinds, settings, wrapped) if is_new else given
    assert model is not None

    if leverage_of(model) is not None:
        say("Training outdates the model's uncertainty. Call model.fit_uncertainty afterwards.")
        set_leverage(model, None)
    trained = model.is_calibrated
    elements = parts.training.elements - set(model.elements if trained else ())
    old_targets = set(model.targets if trained else ())
    states = [key for key in parts.training.states if trained and not accepts_state(model, *key)]
    model = building.grow_model(model, parts, kinds, settings, say)
    building.require_accepted(model, parts, trained)
    model.to(device, getattr(torch, settings.dtype or "", model.dtype)).eval()

    loss = _build_loss(model, parts, settings, code)
    fit_formal_charges(model, parts.training, elements)
    if trained:  # References are fitted to its errors, in which its old wall must have no part.
        widen_domain(model, parts.training)
    new = references.Untrained(elements, model.targets.keys() - old_targets, states)
    origins = references.calibrate(model, parts, new, settings)
    record_domain(model, parts.training, settings, origins, trained)
    building.record_field_shapes(model, parts.training)
    # Further targets come in any unit, so their errors count against their own spread.
    loss.spreads = {
        target.name: references.measure_spread(
            model, target, parts.training, -1.0 * target.extensive
        )
        for target in loss.targets
        if target not in ENERGY_AND_DERIVATIVES and not target.is_class
    }
    if settings.energy_weight is None:
        weight = _choose_energy_weight(model, parts.training, loss)
        settings = dataclasses.replace(settings, energy_weight=weight)
        loss.weights = RowWeights(settings)
    fine_tunes = trained and not as_new
    settings = add_default_schedule(settings, model, parts.training, loss, fine_tunes, cores)
    if len(origins) == 1 and "given" not in origins:
        settings = dataclasses.replace(settings, references=origins.pop())
    return Plan(model.link() if isinstance(model, Wrapped) else model, loss, parts, settings)


def plan_resumed_run(
    sources: Sources, code: Code, settings: TrainSettings, device: torch.device, saved: Checkpoint
) -> Plan:
    """Divide the data as the run did, and build its model as the checkpoint has it."""
    model = resuming.rebuild_model(saved, code.model, device)
    require_as_trained(model, code.layout, None, None)
    positions, screening = model._needs_positions, resuming.read_screening(saved)
    parts = divide(sources, settings, model.cutoff, targets_of(model), positions, resumed=screening)
    resuming.require_same_data(saved, parts)
    loss = _build_loss(model, parts, settings, code)
    loss.spreads = saved.state["spreads"]
    saved.refill("model", model.state_dict())  # A trainer reads its scales when it is made.
    return Plan(model, loss, parts, settings)


def fit_model(
    model: Potential,
    data: Data,
    origin: str | None,
    energies: References | None,
    reading: Mapping[str, Any],
) -> None:
    """Calibrate a model in place on all of some data, as a new run does on its training part."""
    chosen = {"references": origin, "reference_energies": energies, "validation_size": 0}
    settings, positions = TrainSettings.of(chosen), model._needs_positions
    sources = Sources(open_dataset(data, **spare_conformers(data, reading, positions)))
    parts = divide(
        sources, settings, model.cutoff, targets_of(model), positions, model.fidelity_key
    )
    part, trained = parts.training, model.is_calibrated
    if lacking := part.elements - set(model.elements):
        raise MolbatchError(
            f"The data has {list_symbols(lacking)}, which the model does not take. Build it with "
            "those elements, or call model.with_elements first."
        )
    building.require_accepted(model, parts, trained)
    part.check_labels(model)
    if not any(part.holds(target.key) for target in targets_of(model)):
        raise building.nothing_to_learn_error(part)
    fit_formal_charges(model, part, set() if trained else part.elements)
    if trained:
        widen_domain(model, part)
    with eval_mode(model):
        new = (set[int](), []) if trained else (part.elements, list(model.targets))
        origins = references.calibrate(model, parts, references.Untrained(*new), settings)
    record_domain(model, part, settings, origins, trained)
    building.record_field_shapes(model, part)


def _build_loss(model: Potential, parts: Parts, settings: TrainSettings, code: Code) -> Loss:
    """Return a loss with a term for each target that has a weight and a training label."""
    part, targets, weights = parts.training, targets_of(model), RowWeights(settings)
    further = [name for name in model.targets if name != "energy"]
    if unknown := [name for name in settings.target_weights or {} if name not in further]:
        raise MolbatchError(f"target_weights names {unknown}, but the targets are {further}.")
    surveys = parts.by_name(of_source=True).values()
    for key in [*weights.keys(), *([(settings.group_by,)] if settings.group_by else [])]:
        if not any(survey.holds(key) for survey in surveys):
            part.require(key)
    if settings.group_by is not None:
        groups = sorted({group for survey in surveys for group in survey.groups})
        if unknown := [name for name in settings.group_weights or {} if name not in groups]:
            raise MolbatchError(f"group_weights names {unknown}, but the groups are {groups}.")
    for survey in (part, parts.validation, parts.test):
        survey.check_labels(model)

    totals = {t: part.totals[t.key] for t in targets if part.totals[t.key] > 0}
    if code.loss is not None:
        return _try_own_loss(
            model,
            part,
            OwnLoss(
                weights,
                totals,
                function=code.loss,
                layout=code.layout or model.settings.get("layout", "packed"),
            ),
        )
    loss = Loss(weights, totals)
    if not loss.targets:
        raise building.nothing_to_learn_error(part)
    for target in targets:
        is_number = target.name in further and not (target.is_class or target.shape)
        if is_number and target in totals and target.key in part.binary:
            warnings.warn(
                f"The labels in {show_key(target.key)} are all 0 or 1, but are trained as a "
                f"number. For a class, give the target {'.'.join(target.key)}:class.",
                MolbatchWarning,
                stacklevel=2,
            )
        expected = weights.of_target(target) and (target.name in further or part.holds(target.key))
        if expected and target not in loss.targets:
            warnings.warn(
                f"{target.name!r} is not trained: no training frame has a label for it that "
                "counts.",
                MolbatchWarning,
                stacklevel=2,
            )
    if len(parts.validation) and not any(parts.validation.holds(t.key) for t in loss.targets):
        raise MolbatchError(
            "No validation frame has a label that is trained on. Give other validation data, a "
            "larger validation_size, or validation_size=0."
        )
    if parts.sources.test is not None and not any(parts.test.holds(t.key) for t in loss.targets):
        raise MolbatchError(
            f"No test frame has a label that is trained on: {', '.join(loss.names)}. The test "
            f"data's fields are {parts.test.frames.keys()}."
        )
    return loss


def _choose_energy_weight(model: Potential, part: Survey, loss: Loss) -> float:
    """Return a weight that grows as the energies differ by more than forces can teach."""
    if not {ENERGY_TARGET, FORCES_TARGET} <= set(loss.targets):
        return 1.0
    # What the composition explains is quickly learnt, even if the references leave it over.
    misfit = part.fits[ENERGY].misfit() / len(part.holders(ENERGY)) ** 0.5
    energies = min(references.measure_spread(model, ENERGY_TARGET, part, -1.0), misfit)
    length = energies / references.measure_spread(model, FORCES_TARGET, part)
    return round(min(max(length / _THERMAL_LENGTH, 1.0), _MOST_ENERGY_WEIGHT), 1)


def _try_own_loss(model: Potential, part: Survey, loss: OwnLoss) -> OwnLoss:
    """Call a user's loss once, so that its mistakes show now and its terms have names."""
    if loss.weights.keys() or loss.weights.settings.target_weights:
        raise MolbatchError(
            "The weights of frames, atoms, groups and targets belong to molbatch's own loss. With "
            "loss=, leave those settings out, and read the weights from the batch."
        )
    batch = take_sample(part.frames).to(model.device)
    with torch.no_grad(), eval_mode(model):
        loss.compute(predict_targets(model, batch, loss.targets), batch)
    return loss
