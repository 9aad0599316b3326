"""`RouterStats` against the choices that the routers return, or that their logits imply."""

import numpy as np
import pytest
import torch
from torch import nn

import layerscope
from layerscope import LayerscopeWarning, sinks
from layerscope.probes import RouterStats
from layerscope.report import tags
from tests.support.attention import Mixture, hugging_face, one_step, values
from tests.support.events import read_events


def assert_load(sink, name, chosen, experts):
    """`chosen` has a row of experts for each token."""
    counts = np.bincount(chosen.flatten(), minlength=experts)
    load = sink.histograms(f"router_load/{name}")[0]
    assert load.counts.tolist() == counts.tolist()
    assert load.edges.tolist() == [expert - 0.5 for expert in range(experts + 1)]
    assert load.mean == pytest.approx(chosen.double().mean().item())
    assert values(sink, "router_max_share")[name] == counts.max() / len(chosen.flatten(0, -2))


TOP_2 = {"num_key_value_heads": 2, "num_experts_per_tok": 2}
GROUPS = {"n_routed_experts": 8, "first_k_dense_replace": 0, "moe_intermediate_size": 8, **TOP_2}
GROUPS |= {"num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 8}
QWEN = {"num_experts": 8, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mixtral", {"num_local_experts": 8, **TOP_2}),
        ("qwen2_moe", {**QWEN, **TOP_2}),
        ("deepseek_v3", {"n_group": 4, "topk_group": 2, **GROUPS}),
        ("deepseek_v3", {"n_group": 1, "topk_group": 1, **GROUPS}),
    ],
)
def test_hugging_face_top_k(kind, options):
    pytest.importorskip("transformers", "5", reason="the truth is read from its fused experts")
    model, tokens, given = hugging_face(kind, **options), torch.randint(32, (3, 9)), []
    for layer in model.layers:
        layer.mlp.experts.register_forward_pre_hook(lambda _, args: given.append(args[1]))
    sink = one_step(model, lambda: model(tokens)[0].sum(), [RouterStats()])
    assert list(values(sink, "router_max_share")) == ["layers.0.mlp.gate", "layers.1.mlp.gate"]
    for index, chosen in enumerate(given):
        assert_load(sink, f"layers.{index}.mlp.gate", chosen, 8)


def test_switch_counts_choices_before_any_is_dropped():
    sizes = {"d_ff": 8, "d_kv": 4, "num_decoder_layers": 2, "num_experts": 4, "expert_capacity": 1}
    sparse = dict.fromkeys(["num_sparse_encoder_layers", "num_sparse_decoder_layers"], 1)
    model = hugging_face("switch_transformers", "eager", **sizes, **sparse).encoder
    name, tokens, logits = "block.1.layer.1.mlp.router", torch.randint(32, (3, 9)), []
    model.get_submodule(name).classifier.register_forward_hook(lambda *call: logits.append(call[2]))
    sink = one_step(model, lambda: model(tokens)[0].sum(), [RouterStats()])
    assert list(values(sink, "router_max_share")) == [name]
    assert_load(sink, name, logits[0].argmax(-1, keepdim=True), 4)


@pytest.mark.parametrize("k", [1, 3])
def test_a_linear_gate_over_accumulated_passes(k):
    model, inputs = Mixture(k=k), torch.randn(2, 4, 5, 8)
    sink = one_step(model, lambda: (model(x).sum() for x in inputs), [RouterStats()])
    assert_load(sink, "gate", model.gate(inputs).argsort(-1)[..., -k:], 8)


class Tasks(nn.Module):
    def __init__(self):
        super().__init__()
        self.gates = nn.ModuleList(nn.Linear(8, 4) for _ in range(2))
        self.experts = nn.Parameter(torch.randn(4))
        self.dispatch = nn.Linear(8, 4)

    def forward(self, x):
        chosen = [torch.topk(input=gate(x), k=2, dim=1) for gate in (*self.gates, self.dispatch)]
        x.topk(3)  # not over the experts
        return sum((weights * self.experts[experts]).sum() for weights, experts in chosen)


def test_several_gates_in_one_module_and_one_that_include_names():
    model, x = Tasks(), torch.randn(20, 8)
    sink = one_step(model, lambda: model(x), [RouterStats(include=["gates", "dispatch"])])
    for name in "gates.0", "gates.1", "dispatch":
        assert_load(sink, name, model.get_submodule(name)(x).argsort(-1)[:, -2:], 4)


def test_a_router_that_chooses_no_experts_is_named():
    model, x = nn.Sequential(nn.Linear(8, 4)), torch.randn(20, 8)
    with pytest.warns(LayerscopeWarning, match="not measured at step 0: 0. The cause: no topk"):
        sink = one_step(model, lambda: model(x).sum(), [RouterStats(include="0")])
    assert not any(tag.startswith("router") for tag in sink.tags())


def test_a_router_that_picks_one_expert_after_another_is_not_counted_in_part():
    model = hugging_face("phimoe", num_local_experts=4, **TOP_2)
    with pytest.warns(LayerscopeWarning, match="not measured at step 0: layers.0.(mlp|block_sp)"):
        sink = one_step(model, lambda: model(torch.tensor([[1, 2]]))[0].sum(), [RouterStats()])
    assert not values(sink, "router_max_share")


def test_the_gate_of_a_dense_model_is_no_router():
    model = hugging_face("llama")
    with pytest.warns(LayerscopeWarning, match="no router was recognized"):
        one_step(model, lambda: model(torch.tensor([[1, 2]]))[0].sum(), [RouterStats()])


def test_more_experts_than_bins():
    model, x = Mixture(width=2, experts=600), torch.randn(50, 2)
    load = one_step(model, lambda: model(x).sum(), [RouterStats()]).histograms("router_load/gate")
    pairs = np.bincount(model.gate(x).argsort(-1)[:, -2:].flatten() // 2, minlength=300)
    assert load[0].counts.tolist() == pairs.tolist()


def test_idle_experts_keep_their_bins_in_a_run_folder():
    model, outputs = Mixture(), [sinks.RunFolder("run"), sinks.TensorBoard("board")]
    model.gate.bias.data[[2, 5]] += 100
    with layerscope.watch(model, probes=[RouterStats()], sinks=outputs) as monitor:
        model(torch.randn(10, 8)).sum().backward()
        monitor.step()
    ((_, load),) = layerscope.load_run("run").histograms("router_load/gate")
    assert load.counts.tolist() == [0, 0, 10, 0, 0, 10, 0, 0]
    assert (load.edges[0], load.edges[-1]) == (-0.5, 7.5)
    assert len(read_events("board").histograms("router_load/gate")) == 1
    assert tags.tensor_of("router_load/gate") == tags.tensor_of("attention_entropy/gate") == "gate"
