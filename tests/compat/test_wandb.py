"""Real offline runs whose private names have changed, as they may in a later W&B."""

from collections import namedtuple

import pytest
import wandb
from wandb.sdk import wandb_run

from layerscope.compat import wandb as compat
from layerscope.records import Position
from layerscope.sinks import WandB
from tests.support.frames import sampled
from tests.support.wandb_runs import offline_run, read_run

STEPS = 6


class Without:
    """A run as layerscope would see it if W&B had given one attribute another name."""

    def __init__(self, run, name):
        vars(self).update(run=run, hidden=name)

    def __getattr__(self, name):
        if name == self.hidden:
            raise AttributeError(name)
        return getattr(self.run, name)

    def __setattr__(self, name, value):
        setattr(self.run, name, value)


def train(sink):
    """The user logs by epoch, so a row of layerscope's that came early would cost them theirs."""
    sink.begin(Position(0, 0))
    for step in range(STEPS):
        sink.write(sampled(step))
        if step % 3 == 2:
            wandb.log({"loss": step}, step=step // 3)
    sink.finish(Position(STEPS, 2))
    sink.close()


def assert_stored(losses):
    stored = read_run("run")
    assert stored.scalars("loss") == losses
    assert stored.scalars("norm") == {step: step + 0.5 for step in range(STEPS)}


@pytest.mark.parametrize("name", ["_teardown_hooks", "_is_finished"])
def test_a_removed_attribute_costs_no_row_of_either_side(name):
    with offline_run("run") as run:
        train(WandB(Without(run, name)))
    assert_stored({0: 2, 1: 5})


@pytest.mark.parametrize(
    ("fields", "is_hooked"),
    [("stage call", True), ("function stage", False), ("call stage name", False), (None, False)],
)
def test_a_changed_teardown_hook_costs_no_row_of_either_side(fields, is_hooked, monkeypatch):
    with offline_run("run") as run:
        if fields is None:
            monkeypatch.delattr(wandb_run, "TeardownHook")
        else:
            monkeypatch.setattr(wandb_run, "TeardownHook", namedtuple("TeardownHook", fields))
        hooks = len(run._teardown_hooks)
        train(WandB())
        assert len(run._teardown_hooks) == hooks + is_hooked
    assert_stored({0: 2, 1: 5})


def test_a_teardown_hook_may_be_called_with_arguments():
    calls = []
    with offline_run("run") as run:
        assert compat.call_before_finish(wandb, run, lambda: calls.append(compat.is_finished(run)))
        run._teardown_hooks[-1].call(run, exit_code=0)
    assert calls == [False, False]


def test_a_finished_run_is_known_only_through_its_attribute():
    with offline_run("run") as run:
        assert not compat.is_finished(run)
    assert compat.is_finished(run)
    assert not compat.is_finished(Without(run, "_is_finished"))


def test_syncing_is_seen_without_the_setting():
    wandb.tensorboard.patch()
    try:
        with offline_run("run") as run:
            assert compat.ignores_steps(wandb, run)
    finally:
        wandb.tensorboard.unpatch()
