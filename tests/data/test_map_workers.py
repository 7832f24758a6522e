"""`Dataset.map` in several processes. One test starts workers, since that is slow."""

import os
import threading

import pytest
import torch

import molbatch as mb


def test_workers_take_a_closure_and_give_the_same_result_and_warnings(tmp_path):
    data = mb.Dataset(
        [{"n": n, "name": str(n)} | ({"a": n % 2} if n % 3 else {}) for n in range(50)]
    )
    parent = os.getpid()

    def add_columns(batch):
        return {
            "sum": batch["n"].sum().expand(batch.size),
            "cast": batch["a"].float(),
            "from_blanks": batch["a"] + 1,
            "elsewhere": torch.full((batch.size,), os.getpid() != parent),
        }

    results = []
    for options in ({}, {"out": tmp_path / "many.store", "workers": 2}):
        with pytest.warns(mb.MolbatchWarning, match="read 'a'") as caught:
            results.append(data.map(add_columns, batch_size=4, **options).gather(range(50)))
        assert sum(notice.category is mb.MolbatchWarning for notice in caught) == 1
    one, many = results
    assert many["elsewhere"].all() and not one["elsewhere"].any()
    assert mb.equal(many.without([("elsewhere",)]), one.without([("elsewhere",)]))
    assert many["sum"][:5].tolist() == [6, 6, 6, 6, 22]
    assert many.present("cast").tolist() == [n % 3 > 0 for n in range(50)]


def test_a_function_that_cannot_be_sent_is_named():
    lock = threading.Lock()
    with pytest.raises(mb.MolbatchError, match=r"cannot be sent.*lock"):
        mb.Dataset([{"n": 1}]).map(lambda batch: lock and batch, workers=2)
