"""Deep models, LoRA and quantized weights under the default probes."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import layerscope
from layerscope import probes, sinks
from layerscope.hooks.quantized import quantized_weights
from layerscope.probes.thinning import spread
from tests.support.events import read_events
from tests.support.memory_sink import MemorySink

QUICK = ["erf", "graph", "diagnostics"]


def train(model, chosen, outputs, steps=1, width=4):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01)
    with layerscope.watch(model, optimizer, chosen, outputs) as monitor:
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.randn(8, width)).square().mean().backward()
            optimizer.step()
            monitor.step()


class Block(nn.Module):
    def __init__(self, lora=False):
        super().__init__()
        self.base = nn.Linear(4, 4).requires_grad_(not lora)
        self.norm = nn.LayerNorm(4).requires_grad_(not lora)
        self.lora_A, self.lora_B = nn.Linear(4, 1, False), nn.Linear(1, 4, False)

    def forward(self, x):
        return self.norm(x + self.base(x) + self.lora_B(self.lora_A(x)))


def test_a_run_folder_gets_every_tensor_and_a_service_some_depths_of_each_role():
    model = nn.Sequential(*(Block() for _ in range(200)))
    outputs = [sinks.RunFolder("run", False), sinks.TensorBoard("board")]
    train(model, probes.defaults(exclude=QUICK, prefix="net"), outputs)
    stored, events = layerscope.load_run("run"), read_events("board")

    for name, parameter in model.named_parameters():
        norm = pytest.approx(parameter.grad.norm().item(), rel=1e-4)
        assert stored.scalars(f"gradient_norm/net/{name}") == [(0, norm)]
    assert 1500 < len(events.tags()) < 2000
    assert events.tags() <= set(stored.tags())
    for kind in ("gradients", "gradient_norm", "update_ratio"):
        for role, _ in Block().named_parameters():
            assert {f"{kind}/net/0.{role}", f"{kind}/net/199.{role}"} <= events.tags()
    assert {"activation_std/net/199.lora_B", "gradient_norm/net/total"} <= events.tags()
    assert "A run folder has them all" in stored.records("layerscope/notes")[0][1].text


def test_a_service_gets_every_adapter_and_all_of_a_probe_that_the_user_added():
    model = nn.Sequential(*(Block(lora=True) for _ in range(160)))
    chosen = [*probes.defaults(exclude=QUICK), probes.ActivationStats(gradients=False)]
    train(model, chosen, sinks.TensorBoard("board"))
    tags = read_events("board").tags()

    for kind in ("gradients", "gradient_norm", "parameters", "update_ratio"):
        assert len([tag for tag in tags if re.match(rf"{kind}/.*lora_", tag)]) == 320
    assert (
        len([tag for tag in tags if tag.startswith("activations/")]) == 640 + 160
    )  # leaves, blocks


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(1, 400), min_size=1, max_size=12), st.integers(1, 300))
def test_a_choice_fits_and_has_every_role_that_it_has_room_for(depths, count):
    roles = dict(zip("abcdefghijkl", depths, strict=False))
    names = [f"layers.{at}.{role}" for role, depth in roles.items() for at in range(depth)]
    chosen = spread(names, count)
    assert chosen <= set(names)
    assert min(len(names), count) / 2 <= len(chosen) <= count
    assert len(roles) > count or {name[-1] for name in chosen} == set(roles)


def test_the_defaults_draw_a_frozen_weight_again_only_after_a_change():
    model, sink, own = Block(lora=True), MemorySink(), MemorySink()
    optimizer = torch.optim.SGD(model.lora_A.parameters(), lr=0.01)
    with layerscope.watch(model, optimizer, probes.defaults(1, QUICK), sink) as monitor:
        for step in range(4):
            model.base.bias.add_(step == 2)
            model(torch.randn(8, 4)).sum().backward()
            optimizer.step()
            monitor.step()
    train(model, probes.WeightStats(every_n_steps=1), own, steps=2)

    assert sink.steps("parameters/base.weight") == [0]
    assert sink.steps("parameters/base.bias") == [0, 2]
    assert sink.steps("parameters/lora_B.weight") == sink.steps("parameter_norm/base.weight")
    assert own.steps("parameters/base.weight") == [0, 1]


def bitsandbytes(kind, **options):
    layer = getattr(pytest.importorskip("bitsandbytes").nn, kind)(64, 64, bias=False, **options)
    layer.load_state_dict(nn.Linear(64, 64, bias=False).state_dict())
    return layer.to("cpu")


def torchao():
    quantization = pytest.importorskip("torchao.quantization")
    layer = nn.Linear(64, 64, bias=False).requires_grad_(False)
    quantization.quantize_(layer, quantization.Int8WeightOnlyConfig())
    return layer


def torch_ao():
    quantization = pytest.importorskip("torch.ao.quantization")
    return quantization.quantize_dynamic(nn.Sequential(nn.Linear(64, 64)), {nn.Linear})[0]


class CodesAndScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randint(-9, 9, (64, 64), dtype=torch.int8), False)
        self.register_buffer("weight_scale", torch.tensor(0.01))

    def forward(self, x):
        return x @ (self.weight * self.weight_scale)


QUANTIZED = {
    "4 bits": lambda: bitsandbytes("Linear4bit", compute_dtype=torch.float32),
    "8 bits": lambda: bitsandbytes("Linear8bitLt", has_fp16_weights=False),
    "torchao": torchao,
    "torch.ao": torch_ao,
    "codes and a scale": CodesAndScale,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", QUANTIZED)
def test_a_quantized_weight_is_left_out_with_a_note(kind):
    model, sink = nn.Sequential(QUANTIZED[kind](), nn.Linear(64, 2)), MemorySink()
    train(model, probes.defaults(1), sink, steps=2, width=64)

    assert not [tag for tag in sink.tags() if tag.endswith("/0.weight")]
    assert re.search("quantized weights are left out.*: 0.weight", sink.notes())
    assert sink.steps("parameter_norm/1.weight") == [0, 1]
    assert sink.scalars("memory/parameters")[0] < 64 * 64 * 2


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.head = layer, nn.Linear(8, 2)

    def forward(self, x):
        output = self.layer(x.unsqueeze(0) if hasattr(self.layer, "num_layers") else x)
        return self.head((output[0] if isinstance(output, tuple) else output).reshape(len(x), 8))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell, nn.LSTM, nn.GRU])
def test_quantized_recurrent_weights_get_the_same_note(kind):
    quantization = pytest.importorskip("torch.ao.quantization")
    is_layer = issubclass(kind, nn.RNNBase)
    plain = Recurrent(kind(64, 4, 2, bidirectional=True) if is_layer else kind(64, 8))
    names = [name for name, _ in plain.named_parameters() if name.startswith("layer.weight")]
    model, sink = quantization.quantize_dynamic(plain, {kind}), MemorySink()
    assert quantized_weights(model) == names

    train(model.train(), probes.defaults(1), sink, steps=2, width=64)
    assert re.search(f"quantized weights are left out.*: {names[0]}, {names[1]}", sink.notes())
    assert sink.steps("parameter_norm/head.weight") == [0, 1]
