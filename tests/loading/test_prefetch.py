import threading
from itertools import islice

import pytest
import torch
from loading_support import dataset
from stand_in import stand_in

import molbatch as mb

DATA = dataset(periodic_every=4)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def workers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("molbatch-loader")]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("layout", ["packed", "padded", "nested", "lazy"])
def test_batches_that_are_kept_are_never_overwritten(device, layout):
    options = {"max_atoms": 100, "cutoff": 3.0, "shuffle": True, "layout": layout}
    kept = list(mb.Loader(DATA, device=device, **options))
    assert mb.pack(kept[0]).device.type == device
    assert all(mb.equal(*both) for both in zip(kept, mb.Loader(DATA, **options), strict=True))


def test_the_next_batch_is_built_while_the_caller_works():
    built = threading.Semaphore(0)
    batches = iter(mb.Loader(DATA, 4, device="cpu", transforms=lambda b: built.release() or b))
    next(batches)
    assert built.acquire(timeout=60)
    assert built.acquire(timeout=60)
    batches.close()


def test_a_loop_left_early_leaves_no_thread():
    loader = mb.Loader(DATA, 4, device="cpu")
    for _ in loader:
        assert workers()
        break
    assert not workers()
    with pytest.raises(ZeroDivisionError):
        for _ in loader:
            raise ZeroDivisionError
    assert not workers()
    held = iter(loader)
    list(islice(held, 15))
    assert not workers()


def test_an_error_in_the_background_reaches_the_caller_at_its_batch():
    def fail_at_eight(batch):
        if 8 in batch["id"]:
            raise OSError("the disk is gone")
        return batch

    loader, seen = mb.Loader(DATA, 4, prefetch=3, transforms=fail_at_eight), []
    with pytest.raises(OSError, match="the disk is gone"):
        seen.extend(loader)
    assert len(seen) == loader.state_dict()["step"] == 2
    assert not workers()


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_batches_reach_a_device_whole_and_without_a_wait(layout):
    options = {"cutoff": 3.0, "dtype": torch.bfloat16, "layout": layout}
    with stand_in() as gpu, gpu.count() as counts:
        moved = list(mb.Loader(DATA, 30, device=gpu.device, **options))
    assert counts.reads == 0, counts.waits
    assert layout == "padded" or counts.launches == 2 * len(moved)
    assert all(map(mb.equal, [mb.to(x, "cpu") for x in moved], mb.Loader(DATA, 30, **options)))
