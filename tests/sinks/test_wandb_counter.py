"""Sharing W&B's step counter: the user's rows must be those of a run without layerscope."""

import random
from contextlib import suppress

import pytest
import wandb
from ignite.engine import Engine, Events
from ignite.handlers import WandBLogger

from layerscope.errors import RecordsLost
from layerscope.records import Finding, Frame, Position, Scalar
from layerscope.sinks import WandB, outbox
from tests.support.frames import sampled
from tests.support.releases import skip_unless_ignite_can_log_to_wandb
from tests.support.wandb_runs import offline_run, read_run

KEY = "trainer/global_step"
EPOCH, STEPS = 10, 60


def at_epoch_end(step):
    return step % EPOCH == EPOCH - 1


# Each habit gives the options of the user's log calls in a step.
HABITS = {
    "step=iteration": lambda s: [{"step": s}],
    "step=iteration, committed": lambda s: [{"step": s, "commit": True}],
    "step=iteration, rarely": lambda s: [{"step": s}] * 2 * (s % 25 == 24),
    "step=examples": lambda s: [{"step": 32 * s}],
    "step=epoch": lambda s: [{"step": s // EPOCH}] * at_epoch_end(s),
    "step=epoch, every step": lambda s: [{"step": s // EPOCH}],
    "step=epoch, late and committed": lambda s: [{"step": 4, "commit": True}] * (s == 49),
    "bare": lambda s: [{}],
    "bare, each epoch": lambda s: [{}] * at_epoch_end(s),
    "commit=False": lambda s: [{"commit": s % 7 == 6}],
    "silent": lambda s: [],
}


def rows_on_paper(calls):
    """W&B's rules for its counter, as {key: step}."""
    counter, rows = 0, {}
    for key, options in calls:
        step = options.get("step", counter)
        if step >= counter:
            rows[key] = step
            counter = step + options.get("commit", "step" not in options)
    return rows


def their_rows(stored):
    return {key: row["_step"] for row in stored.rows for key in row if key.startswith("user")}


def train(sink, habit, user_is_first=False, every=3, *, in_turn=True):
    """With `in_turn`, steps are so slow that the sink's thread keeps up."""
    calls = []

    def user(step):
        for options in habit(step):
            calls.append((f"user{len(calls)}", options))
            wandb.log({calls[-1][0]: 1.0}, **options)

    sink.begin(Position())
    for step in range(STEPS):
        if user_is_first:
            user(step)
        if step % every == 0:
            sink.write(sampled(step, step // EPOCH))
        sink.advance(Position(step + 1, (step + 1) // EPOCH))
        if in_turn:
            sink._outbox.wait()
        if not user_is_first:
            user(step)
    sink.finish(Position(STEPS, STEPS // EPOCH))
    sink.close()
    user(STEPS - 1)  # test metrics
    return rows_on_paper(calls)


def true_steps(stored):
    """The steps that have arrived. Each must be at its own x-value, and in order."""
    rows = [row for row in stored.rows if "norm" in row]
    steps = [row["layerscope/step"] for row in rows]
    assert [row["norm"] for row in rows] == [step + 0.5 for step in steps]
    assert [edges[0] for _, edges in stored.histograms("weights").values()] == steps
    assert steps == sorted(steps)
    return steps


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("user_is_first", [True, False])
def test_no_row_is_lost_or_moved(habit, user_is_first):
    with offline_run("run") as run:
        expected = train(WandB(), HABITS[habit], user_is_first)
        assert not {"log", "_log"} & set(vars(run))
    stored = read_run("run")
    assert their_rows(stored) == expected
    steps = true_steps(stored)
    assert (steps[0], steps[-1]) == (0, 57)
    if habit not in ("step=epoch", "step=epoch, every step", "bare, each epoch", "commit=False"):
        assert steps == list(range(0, STEPS, 3))  # the user has rows enough, or next to none


@pytest.mark.parametrize("seed", range(4))
def test_any_mixture_of_calls_while_the_sinks_thread_runs(seed):
    rng = random.Random(seed)

    def habit(step):
        steps = [{}, {"step": step // EPOCH}, {"step": step // 2}, {"step": step}][: seed + 1]
        commits = [{}, {"commit": True}, {"commit": False}]
        return [rng.choice(steps) | rng.choice(commits) for _ in range(rng.choice([0, 0, 1, 2]))]

    with offline_run("run"):
        expected = train(WandB(), habit, every=1, in_turn=False)
    stored = read_run("run")
    assert their_rows(stored) == expected
    assert true_steps(stored)[-1] == STEPS - 1


def test_a_user_who_logs_by_epoch_sees_recent_values_and_is_told_once(capsys):
    with offline_run("run"):
        train(WandB(), HABITS["bare, each epoch"], every=1)
    carried = [row["layerscope/step"] for row in read_run("run").rows if "user5" in row]
    assert carried == [50]
    assert capsys.readouterr().err.count('counter="free"') == 1


def test_a_finding_is_not_dropped_for_a_later_one():
    with offline_run("run") as run:
        sink = WandB()
        for step in range(100):
            findings = [Finding("dead", "fc", step, "so")] * (step in (62, 64))
            sink.write(Frame(step, (Scalar("norm", 1.0), *findings)))
            if step % 20 == 19:
                sink.flush()
                run.log({"user": 1})
    assert list(read_run("run").texts("diagnostics")) == [62, 64]


@pytest.mark.parametrize("user_is_first", [True, False])
def test_beside_ignites_logger(user_is_first):
    skip_unless_ignite_can_log_to_wandb()
    with offline_run("run") as run:
        engine, sink = Engine(lambda engine, batch: 1.0), WandB()
        logger = WandBLogger(init=False)

        def theirs():
            event = Events.ITERATION_COMPLETED(every=4)
            logger.attach_output_handler(engine, event, "train", output_transform=lambda x: x)

        def ours():
            engine.on(Events.ITERATION_COMPLETED)(lambda e: sink.write(sampled(e.state.iteration)))

        for attach in (theirs, ours) if user_is_first else (ours, theirs):
            attach()
        engine.run(range(5), max_epochs=2)
        assert run.step == 8
    stored = read_run("run")
    assert list(stored.scalars("train/output")) == [4, 8]
    assert true_steps(stored) == list(range(1, 11))


def test_with_a_step_key_rows_are_live_and_carry_it():
    with offline_run("run") as run:
        train(WandB(step_key=KEY), HABITS["silent"])
        assert run.step == 20
    stored = read_run("run")
    assert [row[KEY] for row in stored.rows] == true_steps(stored) == list(range(0, STEPS, 3))


@pytest.mark.parametrize(("counter", "rows"), [("step", [0, 50, 100]), ("free", [0, 1, 2])])
def test_a_stated_convention_is_live_from_the_start(counter, rows):
    with offline_run("run") as run:
        sink = WandB(counter=counter)
        for step in (0, 50, 100):
            sink.write(sampled(step))
        sink.flush()
        assert run.step >= rows[-1]
    assert [row["_step"] for row in read_run("run").rows] == rows


@pytest.mark.parametrize("habit", [name for name in HABITS if name.startswith("step=iteration")])
@pytest.mark.parametrize("user_is_first", [True, False])
def test_a_stated_step_convention_spares_the_users_rows(habit, user_is_first):
    with offline_run("run"):
        expected = train(WandB(counter="step"), HABITS[habit], user_is_first)
    stored = read_run("run")
    assert their_rows(stored) == expected
    assert true_steps(stored) == list(range(0, STEPS, 3))


def test_two_sinks_on_one_run_do_not_mix_their_steps():
    with offline_run("run") as run:
        first, second = WandB(), WandB(run)
        for step in range(3):
            first.write(sampled(step))
            second.write(Frame(10 + step, (Scalar("other", 10.0 + step),)))
            run.log({"loss": 2.0}, step=step)
    stored = read_run("run")
    assert true_steps(stored) == [0, 1, 2]
    assert stored.scalars("other") == {10: 10.0, 11: 11.0, 12: 12.0}
    assert stored.scalars("loss") == dict.fromkeys(range(3), 2.0)


def test_a_first_call_after_training_keeps_its_step():
    with offline_run("run") as run:
        train(WandB(), HABITS["silent"])
        run.log({"user0": 1}, step=0)
        run.log({"user1": 1}, step=7)
    assert their_rows(read_run("run")) == {"user0": 0, "user1": 7}


def test_too_many_waiting_rows_are_thinned_and_counted(monkeypatch):
    monkeypatch.setattr(outbox, "MOST_BYTES", 20_000)
    with offline_run("run"):
        sink = WandB()
        for step in range(STEPS):
            with suppress(BufferError):
                sink.write(sampled(step))
            sink.flush()
        with pytest.raises(RecordsLost, match="thinned") as caught:
            sink.close()
    steps = true_steps(read_run("run"))
    assert 10 < len(steps) < 25
    assert (steps[0], steps[-1]) == (0, STEPS - 1)
    assert str(caught.value).startswith(f"{2 * (STEPS - len(steps))} records were lost")
