"""The child processes of a build: when they start, and how they are stopped."""

import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from ait_diffusion.compile import build
from ait_diffusion.compile.orchestration.worker import Workers
from ait_diffusion.runtime.errors import BuildError
from tests.support import eager
from tests.support.processes import running, start_a_compiler, wait_for


def test_no_worker_starts_before_its_turn(monkeypatch, tmp_path):
    alive, counts = set(), []

    class Counted(eager.InProcess):
        def __init__(self, *_):
            alive.add(self)
            counts.append(len(alive))

        def stop(self):
            alive.discard(self)

    monkeypatch.setattr(eager, "InProcess", Counted)
    monkeypatch.setattr(build.preflight, "available_memory", lambda: 0)
    eager.build_eager("demo", tmp_path / "bundle", width=(32, 32), height=(32, 32), jobs=8)
    assert counts == [1] * 5 and not alive


@pytest.mark.parametrize("ending", ["result", "crash"])
def test_a_process_group_is_signalled_once_and_while_its_id_is_still_ours(monkeypatch, tmp_path, ending):
    signalled, kill, started = [], os.killpg, []
    monkeypatch.setattr(
        os, "killpg", lambda pid, number: signalled.append(psutil.pid_exists(pid)) or kill(pid, number)
    )
    workers = Workers(tmp_path, None)
    try:
        workers.call("UNet", "unet", start_a_compiler, ending, report=started.append)
    except BuildError as error:
        assert "died of SIGSEGV" in error.what
    else:
        assert ending == "result"
    workers.stop()
    assert signalled == [True]
    wait_for(lambda: not running(p for p in psutil.process_iter() if p.pid == int(started[0])))


def test_stopping_ends_a_call_in_progress_and_refuses_the_next(tmp_path):
    workers, started = Workers(tmp_path, None), []
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(workers.call, "UNet", "unet", start_a_compiler, "hang", report=started.append)
        wait_for(lambda: started or call.done())
        workers.stop()
        assert isinstance(call.exception(), BuildError) and started
    with pytest.raises(BuildError, match="stopped"):
        workers.call("VAE", "vae", start_a_compiler, "result", report=print)
