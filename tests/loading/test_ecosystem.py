import functools
import os
import sys
from pathlib import Path

import pytest
import torch
from loading_support import dataset, flat, ids, molecules
from torch.utils.data import DataLoader, Subset

import molbatch as mb

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_collate_takes_molecules_batches_and_subsets():
    data = dataset(6)
    expected = data.gather([4, 1])
    (batch,) = DataLoader(Subset(data, [4, 1]), 2, collate_fn=mb.collate)
    for found in (batch, mb.collate([data[4], data[1]]), mb.collate([expected[:1], data[1]])):
        assert type(found) is mb.Batch
        assert mb.equal(found, expected)


@on_linux
@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
def test_workers_give_the_same_batches_and_kept_ones_hold_no_files(start, tmp_path):
    data = dataset(60, periodic_every=4).save(tmp_path / "data.store") + dataset(40, start=60)
    expected = list(mb.Loader(data, 2))
    loader = DataLoader(
        data,
        2,
        collate_fn=mb.collate,
        num_workers=1,
        multiprocessing_context=start,
        persistent_workers=True,
    )
    kept = list(loader)
    files = len(os.listdir("/proc/self/fd"))
    kept += list(loader)
    assert len(os.listdir("/proc/self/fd")) <= files
    assert {type(batch) for batch in kept} == {mb.Batch}
    assert all(mb.equal(*both) for both in zip(kept, expected * 2, strict=True))


def usage(items):
    mb.collate(items)
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    (private,) = (int(line.split()[1]) for line in lines if line.startswith("Private_Dirty"))
    return private * 1024, len(os.listdir("/proc/self/fd"))


@on_linux
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_does_not_copy_the_data():
    batch = mb.pack(molecules(100)).take(torch.arange(100_000) % 100)
    batch["name"] = [f"molecule {n}" for n in range(len(batch))]
    data = mb.Dataset(batch)
    data.gather([0])
    loader = DataLoader(data, 500, collate_fn=usage, num_workers=1, multiprocessing_context="fork")
    memory, files = zip(*list(loader)[10:], strict=True)
    assert memory[-1] - memory[0] < batch["atoms", "positions"].nbytes / 2
    assert files[-1] <= files[0]


@pytest.mark.filterwarnings("ignore")
def test_lightning_trains_and_resumes_mid_epoch(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))
            self.trained, self.validated = [], []

        def training_step(self, batch):
            self.trained += ids([batch])
            return (self.weight * batch.counts() - batch["energy"]).square().mean()

        def validation_step(self, batch):
            self.validated += ids([batch])
            self.log("atoms", mb.counts(batch).float().mean(), batch_size=len(batch))

        def on_validation_end(self):
            self.mean_atoms = float(self.trainer.callback_metrics["atoms"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e-3)

    def fit(checkpoint=None, **options):
        module = Module()
        loader = mb.Loader(
            dataset(), max_atoms=23, shuffle=True, steps_per_epoch="auto", prefetch=2
        )
        trainer(**options).fit(module, loader, mb.Loader(dataset(10), 4), ckpt_path=checkpoint)
        return module, len(loader)

    trainer = functools.partial(
        lightning.Trainer,
        max_epochs=3,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        default_root_dir=tmp_path,
    )
    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        tmp_path, "{step}", every_n_train_steps=40, save_top_k=-1
    )
    unbroken, steps = fit(callbacks=[saving])
    epochs = [unbroken.trained[n * steps : (n + 1) * steps] for n in range(3)]
    assert all(flat(epoch) == list(range(60)) for epoch in epochs)
    assert flat(unbroken.validated) == sorted([*range(10)] * 3)
    assert unbroken.mean_atoms == pytest.approx(float(dataset(10).counts().float().mean()))
    resumed, _ = fit(tmp_path / "step=40.ckpt", enable_checkpointing=False)
    assert resumed.trained == unbroken.trained[40:]
    assert resumed.weight == unbroken.weight != 0
