from unittest import mock

import pytest

from otdist._runtime.terminal import TerminalListener


@pytest.mark.parametrize(
    ("reports", "is_announced"),
    [([(0, 0.1), (3, 0.2)], True), ([(0, 0.1), (0.1, 1), (3, 0.2), (3.1, 1)], False)],
)
def test_only_a_slow_stage_is_announced(reports, is_announced, capsys):
    with mock.patch("otdist._runtime.terminal.time") as clock:
        clock.monotonic.return_value = 0
        listener = TerminalListener()
        for seconds, fraction in reports:
            clock.monotonic.return_value = seconds
            listener.report("Stage", fraction)
    assert ("Stage: about" in capsys.readouterr().err) == is_announced
