import logging

import numpy as np

import gdsbatch


def test_the_log_gives_the_route_the_plan_and_each_window(tmp_path, caplog, monkeypatch):
    np.save(tmp_path / "a.npy", np.zeros((3, 1 << 18), "f4"))
    monkeypatch.setattr("gdsbatch.read.window._FIRST_WINDOW", 1 << 20)
    caplog.set_level(logging.DEBUG, "gdsbatch")
    with gdsbatch.open(tmp_path / "a.npy", device="cpu", memory_limit="64MiB") as array:
        list(array)
    route, plan, room, *windows = caplog.messages
    assert route.startswith("posix engine for")
    assert route.endswith("because no direct GDS was found")
    assert plan.startswith("4 staging buffers on cpu")
    assert f"{60 << 20} bytes for results" in room
    assert len(windows) > 1
    assert sum(int(line.split()[-2]) for line in windows) == 3 << 20
