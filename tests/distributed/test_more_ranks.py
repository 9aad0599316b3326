"""Three and four ranks: whole records, no gloo, and ranks that are late or never come."""

from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.loops import Recipe, reference
from tests.support.oracle import assert_gradients, assert_weights, sampled
from tests.support.two_ranks import launch, loss_of, network, sgd, twelve_rows


class Whole(Recipe):
    loss = staticmethod(loss_of)


@pytest.fixture(scope="module", params=[3, 4])
def ranks(request, tmp_path_factory):
    folder, size = tmp_path_factory.mktemp("torchrun"), request.param
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    cases = Path(__file__).with_name("more_ranks.py")
    launch(folder, "-m", "torch.distributed.run", f"--nproc-per-node={size}", *local, cases)
    return lambda case: [
        torch.load(folder / f"{case}.{rank}.pt", weights_only=False) for rank in range(size)
    ]


@pytest.fixture(scope="module")
def truths():
    recipe = Whole(network, twelve_rows, lambda p: sgd(torch.nn.ParameterList(p)))
    return sampled("watch", reference(recipe).truths, 1)


def rows_seen(sink):
    return {step: found.numel // 6 for step, found in sink.histograms("activations/0").items()}


@pytest.mark.parametrize(
    "case",
    [
        "ddp",
        "sharded",
        "sharded stages",
        "sharded without gloo",
        "ddp without gloo on rank 1",
        "slow first step",
        "ddp after some have watched alone",
    ],
)
def test_records_are_those_of_one_process_on_the_whole_batch(ranks, truths, case):
    results = ranks(case)
    assert [(r["warnings"], r["error"]) for r in results] == [([], None)] * len(results)
    sink = results[0]["sink"]
    assert_gradients(sink, truths, rel=1e-4)
    assert_weights(sink, truths, rel=1e-4)
    losses = {frame.step: frame.loss for frame in sink.frames if frame.loss is not None}
    assert losses == pytest.approx({x: truth.loss for x, truth in truths.items()}, rel=1e-5)
    outputs = network()[0](twelve_rows()[0]).detach().double().numpy()
    first = sink.histograms("activations/0")[0]
    assert (first.mean, first.std) == pytest.approx((outputs.mean(), outputs.std()), rel=1e-5)
    copies = 2 if case == "sharded stages" else 1  # both ranks of a stage take the whole batch
    assert np.abs(first.counts.cumsum() / copies - np.histogram(outputs, 64)[0].cumsum()).max() <= 2
    assert rows_seen(sink) == dict.fromkeys(range(4), 12 * copies)


@pytest.mark.parametrize("case", ["ddp counted", "sharded counted"])
def test_watch_alone_counts_the_same_steps_on_all_ranks(ranks, truths, case):
    results = ranks(case)
    assert [result["warnings"] for result in results] == [[]] * len(results)
    assert_gradients(results[0]["sink"], truths, rel=1e-4)
    assert_weights(results[0]["sink"], truths, rel=1e-4)
    assert rows_seen(results[0]["sink"]) == dict.fromkeys(range(4), 12)


def test_sharded_stages_have_whole_totals_from_the_second_step_on(ranks):
    sink, whole = ranks("sharded stages")[0]["sink"], ranks("sharded")[0]["sink"]
    for tag in ("steps/gradient_norm", "steps/weight_norm"):
        expected = {step: norm for step, norm in whole.scalars(tag).items() if step}
        assert sink.scalars(tag) == pytest.approx(expected, rel=1e-4)


def test_only_some_ranks_may_watch(ranks):
    results = ranks("two watchers")
    assert results[0]["warnings"] == []
    assert set(rows_seen(results[0]["sink"]).values()) == {2 * 12 // len(results)}


def test_without_gloo_some_ranks_cannot_make_a_group_and_are_told_what_helps(ranks, truths):
    result = ranks("two watchers without gloo")[0]
    (warning,) = result["warnings"]
    assert "no-such-card" in warning
    assert "attach layerscope on every rank" in warning
    assert_gradients(result["sink"], truths, rel=1e-4)


def test_a_late_replica_is_left_out_of_that_step_only(ranks, truths):
    results = ranks("ddp late")
    (warning,) = results[0]["warnings"]
    assert "At step 1 another rank did not come in time" in warning
    assert rows_seen(results[0]["sink"]) == {0: 12, 1: 12 // len(results), 2: 12, 3: 12}
    assert_gradients(results[0]["sink"], truths, rel=1e-4)


def test_what_a_late_shard_is_missing_from_is_not_passed_off_as_whole(ranks, truths):
    result = ranks("sharded late")[0]
    (warning,) = result["warnings"]
    assert "At step 1 another rank did not come in time" in warning
    assert result["sink"].steps("update_ratio/0.weight") == [0, 2, 3]
    assert_gradients(result["sink"], truths, rel=1e-4)  # those were merged before it was late


def test_uneven_batches_under_join_cost_ever_fewer_meetings_and_no_timeout(ranks):
    results = ranks("join")
    # Rank 0 has six steps, and the others twelve. They try in the steps 2, 3, 4, 6 and 9.
    assert [(r["error"], r["missed"]) for r in results] == [(None, 3)] + [(None, 5)] * len(
        results[1:]
    )
    sink, (warning,) = results[0]["sink"], results[0]["warnings"]
    assert "different numbers of batches" in warning
    assert "After step 4, records cover only the batches of rank 0" in sink.notes()
    assert rows_seen(sink) == {0: 12, 1: 12, **dict.fromkeys(range(2, 6), 12 // len(results))}


def test_a_stalled_rank_costs_one_meeting_and_then_the_jobs_own_timeout(ranks):
    first, *_, last = ranks("stalled")
    assert (first["missed"], last["error"]) == (1, "stalled")
    assert "gloo" in first["error"]
    (warning,) = first["warnings"]
    assert "did not come in time" in warning


def test_a_forward_that_gathers_trains_as_it_would_and_has_its_graph(ranks):
    results = ranks("contrastive")
    assert [(torch.equal(*r["weights"]), r["warnings"]) for r in results] == [(True, [])] * len(
        results
    )
    sink = results[0]["sink"]
    assert {"conv2d", "matmul"} <= {node.op for node in sink.records("graph")[0][1].nodes}
    assert (
        "EffectiveReceptiveField: nothing is recorded: the model exchanges tensors" in sink.notes()
    )
