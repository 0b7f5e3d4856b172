"""The output limit is independent of chunk boundaries."""

import pytest

from shim.sandbox.process import OutputBuffer


@pytest.mark.parametrize("size", [1, 3, 100])
@pytest.mark.parametrize(
    ("output", "text"),
    [
        (b"0123456789", "0123456789"),
        (b"01234" + b"x" * 20 + b"56789", "01234\n[20 bytes of output are left out here.]\n56789"),
    ],
)
def test_head_and_tail_are_retained_without_the_end_marker(size, output, text):
    logs, sent = OutputBuffer(10, b"<the mark>"), output + b"<the mark>"
    for start in range(0, len(sent), size):
        assert not logs.is_complete
        logs.append(sent[start : start + size])
    assert (logs.is_complete, logs.to_text()) == (True, text)
