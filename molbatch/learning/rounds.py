"""A round: sample, pick, label, train and judge. Each stage leaves a file to go on from."""

from __future__ import annotations

import math
import shutil
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy import stats

from molbatch.data.dataset import Dataset
from molbatch.data.opening import open_molecules
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.keys import FORCES, Key
from molbatch.learning import picking
from molbatch.learning.report import LearningFolder, Report, Round
from molbatch.learning.sampling import Candidates, distort, explore
from molbatch.learning.starts import cover_kinds, list_kinds
from molbatch.learning.teaching import Teaching, teacher_error
from molbatch.nn import Potential, predict
from molbatch.nn.leverage import set_leverage
from molbatch.nn.targets import ENERGY_AND_DERIVATIVES
from molbatch.progress import Progress
from molbatch.ragged import Batch, join
from molbatch.store import is_store, write_store
from molbatch.threads import count_threads
from molbatch.training.building import choose_architecture
from molbatch.training.default_schedule import add_default_size
from molbatch.training.evaluate import evaluate
from molbatch.training.run_folder import RunFolder
from molbatch.training.settings import TrainSettings
from molbatch.training.survey import Survey
from molbatch.training.train import train_since

ROUND: Key = ("round",)
HELD_OUT: Key = ("held_out",)

# Each round's weight in the time, and in a budget of labels. Early rounds are short, since they
# only have to steer the next.
_PLAN = ((1.0, 2.0), (1.5, 2.0), (2.0, 3.0), (2.5, 4.0), (3.0, 5.0), (12.0, 5.0))
FEWEST_LABELS = 8  # In a round.
_FIRST_ATOMS = 2000
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.125, 100
# The most of a round's time that goes into each. Training gets the rest.
_SAMPLING_SHARE, _LABELLING_SHARE = 0.17, 0.5
# There are so many candidates for each label. A quick teacher gets the fewest, since more labels
# gain more than better picks.
_FEWEST_CANDIDATES, _MOST_CANDIDATES = 1.5, 16
_MOST_POOLED_ATOMS = 400_000
_WALKERS, _WALKERS_KEPT = "walkers.store", 64
# Without a time limit, a round trains for so many steps a unit of its weight.
_STEPS_A_WEIGHT = 500
_LAST_TRAINING_SHARE = 0.35
_SHORTEST_ROUND = 2.0  # In seconds.


def plan_rounds(labels: int | None, minutes: float | None) -> list[list[float]]:
    """Return the weights of each round. A small budget or a short time is not cut so finely."""
    rounds = min((labels or math.inf) / (2 * FEWEST_LABELS), 2 + (minutes or math.inf), 6)
    return [list(weights) for weights in (*_PLAN[: max(int(rounds), 2) - 1], _PLAN[-1])]


def count_first_labels(starts: Batch) -> int:
    """Return the fewest labels with which the training frames have every element and state."""
    return FEWEST_LABELS + 2 * (len(cover_kinds(starts)) - 1)


@dataclass
class Learner:
    """A learner takes a run through its rounds.

    Attributes:
        model: The model so far, or what the user named to start from.
        origin: The `time.monotonic()` at which the run would have begun, had it never stopped.
        proven: The settings with which a round has trained.
    """

    folder: LearningFolder
    report: Report
    starts: Batch
    teaching: Teaching
    model: Potential | str | None
    origin: float
    progress: Progress
    proven: dict[str, object]
    _seconds_a_frame: float = 0.0

    def run_round(self) -> Round:
        """Take the next round, or what a run that was stopped has left of it."""
        report, number = self.report, len(self.report.rounds) + 1
        run = RunFolder(self.folder.of_round(number))
        picked, journal = run.path / "picked.store", run.path / "labels.jsonl"
        seconds = self._seconds_left() * report.pending[0][0] / sum(w for w, _ in report.pending)
        end = time.monotonic() + seconds
        if not run.checkpoint.exists():
            if not is_store(picked) and (frames := self._choose_frames(number, seconds)).size:
                self._save()
                write_store(picked, [frames])
            if is_store(picked):
                deadline = time.monotonic() + _LABELLING_SHARE * seconds
                self._label_frames(_gather(Dataset(picked)), journal, number, deadline)
                self._save()
        # A slow teacher may have used up the round, but the next must sample with a trained model.
        end = max(end, time.monotonic() + min(seconds / 3, self._seconds_left()))
        line = self._train_and_judge(run, number, end)
        report.rounds.append(line)
        # A round of a few steps at a high learning rate would only spoil the model.
        has_time = self._seconds_left() > _SHORTEST_ROUND
        report.pending, report.sampled = report.pending[1:] if has_time else [], {}
        self._save()
        shutil.rmtree(picked, ignore_errors=True)
        journal.unlink(missing_ok=True)
        return line

    def _save(self) -> None:
        self.report.seconds = time.monotonic() - self.origin
        self.folder.write_report(self.report)

    def _seconds_left(self) -> float:
        return max(self.origin + 60 * (self.report.minutes or math.inf) - time.monotonic(), 1e-3)

    def _count_labels(self) -> int:
        return len(Dataset(self.folder.labelled)) if is_store(self.folder.labelled) else 0

    def _select(self, held_out: bool) -> Dataset:
        """Return the held-out frames or the training frames, of those that have their labels."""
        data = Dataset(self.folder.labelled)
        return data[(data[HELD_OUT] == held_out) & data.present(FORCES)]

    def _find_held_out(self, before: int) -> Dataset:
        """Return the held-out frames of the last round that has any, of those before one."""
        frames = self._select(held_out=True)
        frames = frames[frames[ROUND] < before]
        return frames[frames[ROUND] == frames[ROUND].max()] if len(frames) else frames

    def _choose_frames(self, number: int, seconds: float) -> Batch:
        """Return a round's frames to label. The held-out ones are spread evenly among them."""
        report, starts = self.report, self.starts
        rng, wanted = np.random.default_rng([report.seed, number]), math.inf
        left = math.inf if report.labels is None else report.labels - self._count_labels()
        if report.labels is not None:
            wanted = left * report.pending[0][1] / sum(weight for _, weight in report.pending)
        if report.seconds_a_label:
            wanted = min(wanted, _LABELLING_SHARE * seconds / report.seconds_a_label)
        if number == 1:
            wanted = min(wanted, _FIRST_ATOMS * starts.size / starts.rows())
            wanted = int(min(max(wanted, count_first_labels(self.starts)), left))
            pool, held = (distort(starts, wanted, report.temperature, rng) for _ in range(2))
            order = torch.arange(wanted)
            found = Candidates(pool, order >= 0, held)
        elif wanted < 2:
            return starts[:0]
        else:
            assert isinstance(self.model, Potential)
            self.progress.start(f"Round {number}: sampling", None)
            parents = self._read_walkers(number)
            most = min(_MOST_CANDIDATES * wanted, _MOST_POOLED_ATOMS * starts.size / starts.rows())
            deadline = time.monotonic() + _SAMPLING_SHARE * seconds
            found = explore(self.model, starts, parents, report.temperature, most, deadline, rng)
            self._write_walkers(number, found)
            if report.minutes:
                wanted = min(wanted, max(found.pool.size / _FEWEST_CANDIDATES, FEWEST_LABELS))
            wanted = round(wanted)
            if found.pool.size < wanted:  # The model loses its walkers at once.
                more = distort(starts, wanted, report.temperature, rng)
                pool = join([found.pool, more])
                found = found._replace(pool=pool, is_ordinary=pool.counts() > 0)
            order = picking.pick_frames(self.model, found.pool, found.is_ordinary, wanted)
        report.sampled = {
            "candidates": found.pool.size,
            "picoseconds": found.picoseconds,
            "lost_walkers": found.lost,
        }
        tests = min(math.ceil(_HELD_OUT_SHARE * wanted), _MOST_HELD_OUT, found.held_out.size)
        chosen = found.pool.take(order[: wanted - tests])
        fresh = found.held_out.take(torch.from_numpy(rng.permutation(found.held_out.size)[:tests]))
        turns = torch.cat([(torch.arange(n) + 0.5) / n for n in (chosen.size, fresh.size)])
        frames = _mark_held_out(chosen, fresh).take(turns.argsort(stable=True))
        return frames.with_fields({ROUND: torch.full((frames.size,), number)})

    def _write_walkers(self, number: int, found: Candidates) -> None:
        """Keep the last frames of a round's dynamics. The picked ones would lead far astray."""
        sound = found.pool[found.is_ordinary], found.held_out
        ends = [frames[-_WALKERS_KEPT:] for frames in sound]
        if (frames := _mark_held_out(*ends)).size:
            write_store(self.folder.of_round(number) / _WALKERS, [frames], overwrite=True)

    def _read_walkers(self, before: int) -> tuple[Batch, Batch]:
        """Return where the walkers of the pool and the held-out ones were last."""
        paths = (self.folder.of_round(number) / _WALKERS for number in reversed(range(before)))
        if (path := next(filter(is_store, paths), None)) is None:
            return self.starts[:0], self.starts[:0]
        frames = _gather(Dataset(path))
        is_held, frames = frames.column(HELD_OUT), frames.without([HELD_OUT])
        return frames[~is_held], frames[is_held]

    def _label_frames(self, picked: Batch, journal: Path, number: int, deadline: float) -> None:
        """Add a round's labels to the store, or as many as there is time for."""
        store = self.folder.labelled
        if is_store(store) and (Dataset(store)[ROUND] == number).any():
            return
        self.progress.start(f"Round {number}: labelling", picked.size)
        needed = count_first_labels(self.starts) if number == 1 else 1
        frames = self.teaching.label(picked, journal, needed, deadline)
        self.report.seconds_a_label = self.teaching.seconds_a_label or self.report.seconds_a_label
        if number == 1 and not self._can_begin_with(frames[frames.present(FORCES)]):
            raise teacher_error(frames)
        write_store(store, [frames], append=is_store(store))

    def _can_begin_with(self, frames: Batch) -> bool:
        """Return whether some are held out, and the others have every element and state."""
        is_held = frames.column(HELD_OUT)
        seen, wanted = (set().union(*list_kinds(x)) for x in (frames[~is_held], self.starts))
        return bool(is_held.any()) and wanted <= seen

    def _train_and_judge(self, run: RunFolder, number: int, end: float) -> Round:
        everything, training = Dataset(self.folder.labelled), self._select(held_out=False)
        fresh = self._find_held_out(number + 1)
        self.progress.start(f"Round {number}: training", None)
        with warnings.catch_warnings():
            # All labels are one teacher's, however far apart their energies lie.
            warnings.filterwarnings("ignore", "Frames of the same formulas fall into two groups")
            try:
                self.model = model = self._train(run, training, end)
            except MolbatchError as error:
                if self.report.training == self.proven:
                    raise
                # A resumed run keeps its settings, and so could never be rid of a wrong one.
                self.report.training = self.proven
                self._save()
                raise MolbatchError(
                    f"{error} The run has kept its labels, and dropped the settings that were last "
                    "given. Resume it with the right ones."
                ) from error
        self.proven = self.report.training
        trained_at = time.monotonic()
        # The fresh frames must not set the scale on which they judge the uncertainty.
        earlier = self._find_held_out(int(fresh[ROUND][0]))
        model.fit_uncertainty(training, earlier if len(earlier) else fresh)
        model.save(run.model)
        model.save(self.folder.model)

        with warnings.catch_warnings():  # The errors say how unfamiliar these frames are.
            warnings.simplefilter("ignore", MolbatchWarning)
            warnings.simplefilter("ignore", stats.ConstantInputWarning)  # A diatomic has one.
            errors = evaluate(model, fresh, device=model.device).errors
            rank, ratio = judge_uncertainty(model, _gather(fresh))
        self._seconds_a_frame = (time.monotonic() - trained_at) / len(training)
        sampled = self.report.sampled
        return Round(
            round=number,
            seconds=time.monotonic() - self.origin,
            candidates=int(sampled.get("candidates", 0)),
            picoseconds=sampled.get("picoseconds", 0.0),
            lost_walkers=int(sampled.get("lost_walkers", 0)),
            labels=len(everything),
            failed=int((~everything.present(FORCES)).sum()),
            training_frames=len(training),
            fresh_frames=len(fresh),
            errors=errors,
            rank_correlation=rank,
            error_by_uncertainty=ratio if len(earlier) else None,
        )

    def _train(self, run: RunFolder, frames: Dataset, end: float) -> Potential:
        """Go on training the model, with a learning rate that rises and falls to zero again."""
        report, started = self.report, time.monotonic()
        sources = {"data": frames}
        if (own := self.model if isinstance(self.model, Potential) else None) is not None:
            set_leverage(own, None)
        if run.checkpoint.exists():
            model = train_since(started, sources, run.path, None, True, False, {"model": own})
            assert model.run_summary is not None
            self.origin -= model.run_summary["seconds"] - (time.monotonic() - started)
            return model
        # A label that is far from the others was picked for just that.
        given = {
            "outliers": "keep",
            "seed": report.seed + len(report.rounds),
            "validation_size": 0,
            "progress": False,
        }
        settings: dict[str, object] = {**given, **report.training, "model": self.model}
        if report.minutes:
            closing = self._seconds_a_frame * len(frames)  # For the uncertainty and the errors.
            settings["minutes"] = max(end - started - closing, 0.1) / 60
        elif not {"steps", "epochs"} & settings.keys():
            growth = math.sqrt(max(len(frames) / 200, 1))
            settings["steps"] = round(_STEPS_A_WEIGHT * report.pending[0][0] * growth)
        if report.minutes and not report.rounds and not report.fine_tunes:
            settings |= self._choose_size(settings, frames, report.minutes)
        # At the low rate of fine-tuning, a model would stay near what its first frames taught it.
        as_new = not report.fine_tunes
        return train_since(started, sources, run.path, None, False, True, settings, as_new=as_new)

    def _choose_size(
        self, given: dict[str, object], frames: Dataset, minutes: float
    ) -> dict[str, object]:
        """Return the sizes that suit a new model in its last and longest round."""
        if isinstance(self.model, Potential):
            return {}
        asked = TrainSettings.of({**given, "minutes": _LAST_TRAINING_SHARE * minutes})
        survey = Survey(frames, ENERGY_AND_DERIVATIVES)
        sizes = add_default_size(choose_architecture(asked, frames), asked, survey, count_threads())
        return {"features": sizes.features, "layers": sizes.layers}


def _mark_held_out(others: Batch, held_out: Batch) -> Batch:
    frames = join([others, held_out])
    return frames.with_fields({HELD_OUT: torch.arange(frames.size) >= others.size})


def _gather(data: Dataset) -> Batch:
    return open_molecules(data)[0]


def judge_uncertainty(model: Potential, frames: Batch) -> tuple[float | None, float]:
    """Return the rank correlation of atoms' errors and uncertainties, and their means' ratio."""
    predicted = predict(model, frames, stress=False)
    errors = (predicted.column(("atoms", "predicted_forces")) - frames.column(FORCES)).norm(dim=1)
    expected = predicted.column(("atoms", "predicted_uncertainties"))
    rank = float(stats.spearmanr(expected, errors).statistic)
    return None if math.isnan(rank) else rank, float(errors.mean() / expected.mean())
