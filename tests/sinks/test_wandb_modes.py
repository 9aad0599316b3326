"""W&B runs that ignore `step=`, and runs that are not the active one."""

import pytest

from layerscope.records import Position
from layerscope.sinks import WandB
from tests.support.frames import sampled
from tests.support.wandb_runs import offline_run, read_run, shared_run, syncing_run

STEPS = 8
each_mode = pytest.mark.parametrize("start", [shared_run, syncing_run])
HABITS = {
    "step=iteration": lambda s: {"step": s},
    "step=examples": lambda s: {"step": 32 * s},
    "step=epoch": lambda s: {"step": s // 4},
    "bare": lambda s: {},
}


@each_mode
@pytest.mark.parametrize("counter", ["auto", "step"])
def test_no_row_waits_for_the_runs_end(start, counter):
    with start("run") as run:
        sink = WandB(run, counter=counter)
        sink.begin(Position())
        for step in range(0, STEPS, 2):
            sink.write(sampled(step))
        sink.close()
        run.log({"end": 1})
    rows = [(row.get("layerscope/step"), row.get("norm")) for row in read_run("run").rows]
    assert rows == [(0, 0.5), (2, 2.5), (4, 4.5), (6, 6.5), (None, None)]


@each_mode
@pytest.mark.parametrize("habit", HABITS)
def test_both_sides_keep_all_their_values(start, habit):
    with start("run") as run:
        sink = WandB(run)
        sink.begin(Position())
        for step in range(STEPS):
            sink.write(sampled(step))
            run.log({f"user{step}": 1}, **HABITS[habit](step))
        sink.finish(Position(STEPS))
        run.log({"test": 1}, step=1)
    stored = read_run("run")
    assert stored.scalars("norm") == {step: step + 0.5 for step in range(STEPS)}
    theirs = [[key for key in row if key.startswith(("user", "test"))] for row in stored.rows]
    assert [len(keys) for keys in theirs if keys] == [1] * (STEPS + 1)


def test_a_run_that_is_not_the_active_one_has_to_be_passed():
    with offline_run("run", reinit="create_new") as run:
        with pytest.raises(RuntimeError, match=r"sinks\.WandB\(run\).*create_new"):
            WandB().write(sampled(0))
        WandB(run).write(sampled(1))
    assert read_run("run").scalars("norm") == {1: 1.5}
