"""Waiting for something that no event announces, such as another process writing a file."""

import time


def wait_until(is_true, seconds=60):
    """Poll `is_true()`. The limit is generous: it only turns a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not is_true():
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.002)
