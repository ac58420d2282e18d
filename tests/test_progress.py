import pytest

from shiftbench import progress


@pytest.fixture(autouse=True)
def _redirect_output(monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")


def test_redirected_progress_is_printed_while_running_and_throttled(monkeypatch, capsys):
    seconds = 0
    monkeypatch.setattr(progress, "monotonic", lambda: seconds)
    lines = []
    for index in progress.track(range(3600), "Runs [a]"):
        seconds = index + 1
        lines += capsys.readouterr().err.splitlines()
    assert lines[:3] == [f"Runs [a] {count}/3600 0:00:0{count}" for count in (0, 2, 4)]
    assert 60 < len(lines) < 120
    assert capsys.readouterr().err == "Runs [a] 3600/3600 1:00:00\n"


def test_progress_without_total_ends_with_count(capsys):
    assert list(progress.track((letter for letter in "abc"), "Letters")) == list("abc")
    counts = [line.split()[1] for line in capsys.readouterr().err.splitlines()]
    assert counts == ["0/?", "3/?"]


def test_terminal_shows_bar(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    list(progress.track(range(3), "Runs"))
    output = capsys.readouterr().err
    assert "━" in output
    assert "3/3" in output
