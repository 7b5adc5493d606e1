import io
import itertools
import sys
import types

import pytest

from jaxdet import progress


@pytest.mark.parametrize("terminal", [True, False])
def test_a_terminal_gets_a_bar_and_a_pipe_plain_lines(terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(
        progress, "time", types.SimpleNamespace(monotonic=itertools.count(0, 2).__next__)
    )
    with progress.Progress(0, 32, batch_size=8) as bar:
        bar.update(1)
        bar.update(2, loss=0.5)
    assert "loss 0.500  4.0 images/s  0:01:00 left" in screen.getvalue()
    assert ("\x1b[" in screen.getvalue()) == terminal
