import pytest


@pytest.fixture(autouse=True)
def _without_drawing(request, monkeypatch):
    """Drawing takes most of a tiny run's time, so only tests that ask for `drawing` do it."""
    if "drawing" not in request.fixturenames:
        monkeypatch.setattr("molbatch.training.train.save_plots", lambda *_: None)


@pytest.fixture
def drawing():
    pass
