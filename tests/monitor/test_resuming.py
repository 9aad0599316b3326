"""What a plain loop's run folder holds when training goes on in it."""

import shutil

import pytest

import layerscope
from layerscope import sinks
from tests.support.logging_loops import Loop


def folder(path="run"):
    return sinks.RunFolder(path, report=False)


def log_steps(monitor, count, value):
    for _ in range(count):
        monitor.log("a", value)
        monitor.log("b", value, scope="epoch")
        monitor.step()


def test_what_the_disk_holds_at_a_kill_survives_the_resume():
    loop, sink = Loop(), folder()
    with loop.watch(sink) as monitor:
        log_steps(monitor, 20, 1.0)
        monitor.log("between steps", 0.9)
        sink.flush()  # as its timer does
        shutil.copytree("run", "killed")

    assert layerscope.load_run("killed").scalars("between steps") == [(20, 0.9)]
    with loop.watch(folder("killed")) as monitor:
        assert monitor.current_step == 20
    assert len(layerscope.load_run("killed").scalars("a")) == 20


@pytest.mark.parametrize("by_setter", [False, True])
def test_going_back_supersedes_the_later_records(by_setter):
    loop = Loop()
    with loop.watch(folder()) as monitor:
        log_steps(monitor, 6, 0.0)
    with loop.watch(folder(), start_step=None if by_setter else 3) as monitor:
        monitor.current_step = 3
        log_steps(monitor, 2, 1.0)
    assert layerscope.load_run("run").scalars("a") == [(0, 0), (1, 0), (2, 0), (3, 1), (4, 1)]


def test_a_value_after_the_last_step_is_kept_unless_that_step_crashed():
    loop = Loop()
    with loop.watch(folder()) as monitor:
        log_steps(monitor, 2, 0.0)
        monitor.log("final", 1.0)
    monitor.log("after closing", 2.0)

    def crash():
        with loop.watch(folder()) as monitor:
            monitor.log("a", 9.0)
            raise ZeroDivisionError("on purpose")

    with pytest.raises(ZeroDivisionError):
        crash()
    assert "ended early at step 2, with ZeroDivisionError: on purpose" in loop.sink.notes()
    with loop.watch(folder()) as monitor:
        log_steps(monitor, 1, 1.0)

    run = layerscope.load_run("run")
    assert run.scalars("a") == [(0, 0), (1, 0), (2, 1)]
    assert (run.scalars("final"), run.scalars("after closing")) == ([(2, 1)], [(2, 2)])
