"""Under real DeepSpeed, each number is true, or is left out with one warning.

The truth is a float64 copy of the model, given the weights and batches of the bare run.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
import torch

import layerscope
from tests.field.deepspeed_task import SET_UPS, STEPS, WINDOW, Regression
from tests.field.launching import run_module

BARE = {
    "watch_model": "bare_loop",
    "watch_engine": "bare_loop",
    "counted_by_loop": "bare_loop",
    "callback": "bare_trainer",
}
WEIGHTS = [name for name, _ in Regression().named_parameters()]
NUMBERS = {
    "loss": ["steps/loss"],
    "gradient_norms": [
        *("steps/gradient_norm", "gradient_norm/total"),
        *(f"gradient_norm/{name}" for name in WEIGHTS),
    ],
    "activation_gradients": ["activation_gradient_std/hidden", "activation_gradient_std/head"],
    "weight_norms": ["steps/weight_norm", *(f"parameter_norm/{name}" for name in WEIGHTS)],
    "update_ratios": [f"update_ratio/{name}" for name in WEIGHTS],
}


@dataclass(frozen=True)
class Case:
    front_end: str
    set_up: str
    folder: Path

    def diaries(self, *, bare):
        return _diaries(
            self.folder / (BARE[self.front_end] if bare else self.front_end) / self.set_up
        )

    def run(self):
        stored = list((self.folder / self.front_end / self.set_up).rglob("records.sqlite"))
        assert len(stored) == 1
        return layerscope.load_run(stored[0].parent)

    def truth(self):
        return _truth(
            self.folder / BARE[self.front_end] / self.set_up, self.front_end == "callback"
        )

    def skipped(self):
        flags = zip(self.truth()["steps/loss"], self.diaries(bare=True)[0]["skipped"], strict=True)
        return {step for step, was_skipped in flags if was_skipped}


@cache
def _diaries(folder):
    return [torch.load(folder / f"rank-{rank}.pt") for rank in (0, 1)]


@cache
def _truth(folder, first_step):
    """For each tag, its value at each step."""
    ranks, truth = _diaries(folder), defaultdict(dict)
    weights = ranks[0]["weights"]
    assert len(weights) == STEPS + 1
    assert not torch.equal(*(rank["batches"][0]["x"] for rank in ranks))
    for index in range(STEPS):
        batches = [b for rank in ranks for b in rank["batches"][index * WINDOW :][:WINDOW]]
        for tag, value in _step(weights[index], weights[index + 1], batches).items():
            truth[tag][first_step + index] = value.item()
    return truth


def _step(before, after, batches):
    model, outputs = Regression().double(), defaultdict(list)
    model.load_state_dict(before)
    for name in ("hidden", "head"):
        model.get_submodule(name).register_forward_hook(
            lambda module, args, output, name=name: outputs[name].append(output)
        )
    loss = sum(model(**batch)["loss"] for batch in batches) / len(batches)
    found = {"steps/loss": loss}
    for name, tensors in outputs.items():
        # Each rank's loss is the mean of its own batches, which are half of all.
        gradients = torch.cat(torch.autograd.grad(2 * loss, tensors, retain_graph=True))
        found[f"activation_gradient_std/{name}"] = gradients.std(correction=0)
    loss.backward()
    for name, weight in model.named_parameters():
        found[f"gradient_norm/{name}"] = weight.grad.norm()
        found[f"parameter_norm/{name}"] = weight.norm()
        found[f"update_ratio/{name}"] = (after[name] - weight).norm() / weight.norm()
    total = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()
    found["steps/gradient_norm"] = found["gradient_norm/total"] = total
    found["steps/weight_norm"] = torch.cat([w.flatten() for w in model.parameters()]).norm()
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("deepspeed")


@cache
def _train(folder, front_end):
    run_module(folder, "tests.field.deepspeed_ranks", front_end, on_two_ranks=True)


@pytest.fixture(
    params=[(front_end, set_up) for front_end in BARE for set_up in SET_UPS], ids="-".join
)
def case(request, folder):
    front_end, set_up = request.param
    _train(folder, BARE[front_end])
    _train(folder, front_end)
    return Case(front_end, set_up, folder)


def test_same_bits(case):
    for bare, watched in zip(case.diaries(bare=True), case.diaries(bare=False), strict=True):
        torch.testing.assert_close(watched["weights"], bare["weights"], rtol=0, atol=0)


def test_report_with_no_finding(case):
    run = case.run()
    assert (run.path / "report.html").exists()
    assert [(found.kind, found.message) for found in run.findings()] == []


def test_one_warning_on_rank_0(case):
    first, second = (diary["warnings"] for diary in case.diaries(bare=False))
    assert len(first) == 1
    assert "DeepSpeed" in first[0]
    assert second == []


@pytest.mark.parametrize("numbers", NUMBERS)
def test_true_or_left_out(case, numbers):
    run, truth = case.run(), case.truth()
    is_zero3 = case.set_up.startswith("zero3")
    if numbers == "gradient_norms" or (is_zero3 and numbers in ("weight_norms", "update_ratios")):
        assert set(run.tags()).isdisjoint(NUMBERS[numbers])
        return
    steps, skipped = list(truth["steps/loss"]), case.skipped()
    precision = 1e-4 if "fp32" in case.set_up else 0.03
    for tag in NUMBERS[numbers]:
        recorded = dict(run.scalars(tag))
        due = set(steps if tag.startswith("steps/") else [steps[0], steps[49]])
        if numbers == "update_ratios":
            due -= skipped
        assert set(recorded) == due, tag
        if numbers == "activation_gradients":  # after an overflow, they cover the finite values
            due -= skipped
        expected = {step: truth[tag][step] for step in due}
        assert {step: recorded[step] for step in due} == pytest.approx(expected, rel=precision), tag


def test_skipped_steps(case):
    run, skipped = case.run(), case.skipped()
    assert skipped or "overflowing" not in case.set_up
    if case.set_up.endswith(("fp32", "bf16")):
        assert "loss_scale" not in run.tags()
    else:
        recorded = dict(run.scalars("step_skipped"))
        assert recorded == {step: float(step in skipped) for step in recorded}
