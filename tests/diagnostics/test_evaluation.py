"""A quick subset of the evaluation in benchmarks/."""

import pytest

from benchmarks.diagnostics import scoring
from benchmarks.diagnostics.everyday import tuning
from benchmarks.diagnostics.healthy import draw
from benchmarks.diagnostics.severe import cases
from benchmarks.diagnostics.training import diagnose

CASES = {(case.name, case.architecture): case for case in cases()}
FAULTS = [
    ("log_of_zero", "CNN", 80),
    ("negative_bias", "transformer", 40),
    ("large_weights_before_tanh", "CNN", 40),
    ("ten_sigmoid_layers", "CNN", 30),
    ("ten_sine_layers_with_large_weights", "LSTM", 30),
    ("no_zero_grad", "transformer", 30),
    ("one_rate_of_1", "CNN", 30),
    ("a_megabyte_kept_each_step", "MLP", 200),
]
HEALTHY = [
    "zero_initialized_adapters",
    "fine_tuning_at_1e_6",
    "sparse_embeddings",
    "gan",
    "residual_branches_scaled_by_1e_6",
]


@pytest.mark.parametrize(("name", "architecture", "steps"), FAULTS)
def test_a_planted_fault_gives_one_finding(name, architecture, steps):
    case = CASES[name, architecture]
    run, (finding,) = diagnose(case.build, seed=0, steps=steps)
    assert case.is_named_by(finding, run), finding


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_set_up_gives_none(name):
    assert diagnose(CASES[name, "MLP"].build, seed=0, steps=120)[1] == []


@pytest.mark.parametrize(
    "name",
    [
        "queries_and_keys_drawn_with_randn",
        "attention_temperature_annealed_without_a_floor",
        "balancing_bias_pushes_the_wrong_way",
        "sensor_counts_fed_to_a_gru",
        "tanh_with_unit_normal_weights",
        "deep_relu_stack_at_default_scale",
        "sgd_at_an_adam_rate",
        "gradient_reversal_lands_on_the_task_branch",
        "classifier_drawn_with_randn",
        "textbook_small_weights_in_five_layers",
        "unit_embeddings_scaled_up_before_post_norm_blocks",
    ],
)
def test_an_everyday_fault_is_named_at_the_default_settings(name):
    (fault,) = [each for each in tuning.FAULTS if each.name == name]
    findings = scoring.findings_of(fault.build, 0, True)
    assert any(scoring.is_named(fault, finding) for finding in findings), findings


def test_experts_with_nothing_to_balance_them_are_reported_as_idle_and_not_as_cut_off():
    run, findings = diagnose(CASES["mixture_of_experts", "MLP"].build, seed=0, steps=120)
    chosen = []
    run.model.slot.router.register_forward_hook(lambda _, __, out: chosen.append(out.argmax(1)))
    run.model(draw(256)[0])
    assert chosen[0].bincount().max() >= 0.95 * 256
    assert [(f.kind, f.where) for f in findings] == [("router_collapse", "slot.router")]
