import re
from types import SimpleNamespace

import pytest

from molbatch import progress
from molbatch.progress import Progress


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    return clock


@pytest.fixture
def screen(clock, monkeypatch, capsys):
    """Make standard error pass for a terminal, and give what is new on it without its codes."""
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)
    return lambda: re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", capsys.readouterr().err)


def test_a_log_gets_a_line_now_and_then_and_at_the_end(clock, capsys):
    with Progress(True, logged=True) as bar:
        bar.start("Steps", 4000)
        for _ in range(4):
            clock.now += 20
            bar.advance(1000)
        bar.start("Structures", None)
        clock.now += 40
        bar.advance(7)
    assert capsys.readouterr() == (
        "",
        "Steps: 2,000 of 4,000 in 40 s\nSteps: 4,000 of 4,000 in 80 s\nStructures: 7 in 40 s\n",
    )


@pytest.mark.parametrize(("shown", "expected"), [(True, "[red]a[/red] :smile:\n"), (False, "")])
def test_a_log_otherwise_gets_only_what_is_said_and_as_it_is(clock, capsys, shown, expected):
    with Progress(shown, logged=not shown) as bar:
        bar.start("Steps", 1)
        bar.advance()
        bar.say("[red]a[/red] :smile:")
    assert not bar.has_bar and capsys.readouterr().err == expected


def test_a_terminal_gets_a_bar_with_the_count_and_the_time(clock, screen):
    with Progress(True, logged=True, counted=True) as bar:
        bar.start("Steps", 4000)
        screen()
        bar.advance(500)
        assert screen() == ""  # It is too soon for another frame.
        clock.now = 30
        bar.advance(500, "loss [b]2")
        assert re.search(r"Steps .* 25% 1,000 of 4,000  0:01:30 left  loss \[b\]2", screen())
        clock.now = 100
        bar.update(4000, "")
    assert "100% 4,000 of 4,000  0:01:40" in (last := screen()) and "left" not in last


def test_the_time_left_counts_time_from_before_the_start(clock):
    bar = Progress(False)
    bar.start("Training", 10)
    assert bar.time_left() == ""
    bar.update(2, seconds=1000)
    assert bar.time_left() == "1:06:40 left"
