"""Two gloo ranks record what one process computes on the whole batch."""

from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.activations import Seen, assert_calls, assert_step
from tests.support.memory_sink import MemorySink
from tests.support.oracle import assert_gradients, assert_summary, assert_weights
from tests.support.two_ranks import WINDOW, batches, launch, network, truths

TOTAL = "gradient_norm/total"
WRAPPED = [
    "ddp",
    "ddp with bucket views",
    "fsdp2",
    "fsdp2 replicated",
    "fsdp1",
    "fsdp1 without sharding",
]
needs_partial_momentum = pytest.mark.skipif(
    torch.__version__ < "2.9", reason="torch 2.8's own SGD gets the momentum of a Partial wrong"
)
MEASURED = [
    *WRAPPED,
    "tensor parallel",
    pytest.param("partial gradients", marks=needs_partial_momentum),
]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    cases = Path(__file__).with_name("cases.py")
    launch(folder, "-m", "torch.distributed.run", "--nproc-per-node=2", *local, cases)
    return lambda case: [torch.load(folder / f"{case}.{r}.pt", weights_only=False) for r in (0, 1)]


def ungrouped(sink):
    rest = MemorySink()
    rest.frames = [
        type(frame)(frame.step, tuple(r for r in frame.records if "grouped" not in r.tag))
        for frame in sink.frames
    ]
    return rest


@pytest.mark.parametrize("case", MEASURED)
def test_whole_tensors_from_rank_0_only(ranks, case):
    first, second = ranks(case)
    sink, expected = first["sink"], truths()

    assert first["warnings"] == second["warnings"] == []
    assert second["sink"].frames == []
    assert_gradients(ungrouped(sink), expected, rel=1e-4)
    assert_weights(sink, expected, rel=1e-4)
    losses = {frame.step: frame.loss for frame in sink.frames if frame.loss is not None}
    assert losses == pytest.approx({x: truth.loss for x, truth in expected.items()}, rel=1e-5)

    gradients = expected[0].gradients
    joined = np.concatenate([gradients["0.weight"].ravel(), gradients["0.bias"]])
    assert_summary(sink.histograms("gradient_log10/grouped/0")[0], np.log10(abs(joined)), 1e-4)
    momentum = sink.scalars("optimizer_momentum_buffer_norm/0.weight")[0]
    assert momentum == pytest.approx(np.linalg.norm(gradients["0.weight"]), rel=1e-4)


@pytest.mark.parametrize("case", WRAPPED)
def test_activations_cover_every_ranks_batches(ranks, case):
    outputs = network()[0](torch.cat(batches()[:WINDOW])).detach().double().numpy()
    summary = ranks(case)[0]["sink"].histograms("activations/0")[0]
    assert (summary.numel, summary.std) == (outputs.size, pytest.approx(outputs.std(), rel=1e-5))


@pytest.fixture(scope="module")
def whole():
    """The activations of one process on the whole batch, in halves."""
    seen, hidden = Seen(), batches()[0]
    for name, module in network().named_children():
        hidden = seen.note(name, module(hidden))
    hidden.square().sum().backward()
    halves = [{k: list(v[0].reshape(2, -1)) for k, v in d.items()} for d in vars(seen).values()]
    return Seen(*halves)


@pytest.mark.parametrize("case", ["ddp", "sharded", "replicated"])
def test_each_activation_counts_once(ranks, whole, case):
    (sink, said), (other, other_said) = (results[case] for results in ranks("activations"))
    assert said == other_said == other.frames == []
    assert_step(sink, 0, whole)
    output = Seen({"output": whole.outputs["3"]}, {"output": whole.gradients["3"]})
    assert_step(sink, 0, output, ("tracked", "tracked_gradients"))


def test_a_pending_sum_is_reported_and_the_rest_is_measured(ranks, whole):
    sink, said = ranks("activations")[0]["partial"]
    assert any("not measured: 2" in message and "Partial" in message for message in said)
    assert "activations/2" not in sink.tags()
    assert_calls(sink.histograms("activations/1")[0], whole.outputs["1"])


def test_plain_tensors_count_on_every_rank_under_tensor_parallelism(ranks, whole):
    sink, said = ranks("activations")[0]["tensor parallel"]
    assert said == []
    assert_calls(sink.histograms("activations/0")[0], whole.outputs["0"])
    assert_calls(sink.histograms("activations/2")[0], whole.outputs["2"] * 2)


def test_a_unit_is_dead_only_if_it_is_so_on_all_ranks(ranks):
    assert ranks("activations")[0]["routed"][0].scalars("activation_dead/relu") == {0: 1 / 3}


def test_a_module_that_only_another_rank_calls_is_seen(ranks):
    sink, said = ranks("activations")[0]["routed"]
    assert_calls(sink.histograms("activations/expert")[0], [[0.0, 1.0, 0.0]])
    assert (said, sink.notes()) == ([], "")


@pytest.mark.parametrize("case", WRAPPED)
def test_same_bits_as_without(ranks, case):
    for watched, plain in zip(ranks(case), ranks(f"{case} unwatched"), strict=True):
        torch.testing.assert_close(watched["weights"], plain["weights"], rtol=0, atol=0)


def test_memory_of_the_fullest_rank(ranks):
    sink = ranks("ddp")[0]["sink"]
    extra = sink.scalars("memory_fullest_rank/rss")[0] - sink.scalars("memory/rss")[0]
    assert extra > 2**25  # rank 1 holds 2**27 bytes more; rank 0 has loaded more code


def test_collectives_do_not_grow_with_the_model_and_carry_no_tensor(ranks):
    result = ranks("exchanges")[0]
    assert result["counts"][0] == result["counts"][1] > 0
    assert result["largest"] < 512 * 512 * 4 / 20


def test_flat_parameters_are_refused(ranks):
    result = ranks("flat parameters")[0]
    assert "use_orig_params=True" in result["warnings"][0]
    assert TOTAL not in result["sink"].tags()


@pytest.mark.parametrize("case", ["probe fails on rank 1", "probe off on rank 1"])
def test_missing_shards_are_said_and_not_passed_off_as_whole(ranks, case):
    first, second = ranks(case)
    (warning,) = first["warnings"]
    assert "some rank did not read its shards" in warning
    assert TOTAL not in first["sink"].tags()
    assert first["steps"] == second["steps"] == 4
    if "fails" in case:
        assert "on rank 1: Breaks failed (ZeroDivisionError" in second["warnings"][0]
        assert_weights(first["sink"], truths(), rel=1e-4)


@pytest.mark.parametrize(
    ("case", "steps", "warning"),
    [
        ("sample_next on both", [0, 1, 2, 3], None),
        ("sample_next on rank 0", [0, 1, 3], "call sample_next() on all of them"),
        ("ddp sample_next on rank 0", [0, 1, 2, 3], None),
        ("closed on rank 1", [0, 1, 3], "goes on alone"),
        ("only rank 0 watches", [0, 1, 3], None),
    ],
)
def test_ranks_that_differ_do_not_hang(ranks, case, steps, warning):
    first, second = ranks(case)
    assert first["steps"] == second["steps"] == 4
    assert first["sink"].steps(TOTAL) == steps
    norm = np.sqrt(sum(np.sum(values**2) for values in truths()[3].gradients.values()))
    assert first["sink"].scalars(TOTAL)[3] == pytest.approx(norm, rel=1e-4)
    assert [warning in message for message in first["warnings"]] == ([True] if warning else [])


def test_one_ranks_wish_stops_both_after_the_same_step(ranks):
    assert [result["steps"] for result in ranks("stop on rank 1")] == [2, 2]
