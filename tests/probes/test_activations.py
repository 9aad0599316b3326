"""ActivationStats against hooks that copy every tensor, and against values derived on paper."""

import copy
import gc
import io
import pickle
import tracemalloc
import weakref
from collections import namedtuple
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import layerscope
from layerscope import LayerscopeWarning, probes
from layerscope.callbacks import lightning as callbacks
from tests.support.activations import Seen, array, assert_calls, assert_step, joined, true_steps
from tests.support.kernels import Waits, use_kernels
from tests.support.loops import (
    FRONTS,
    QUIET,
    Recipe,
    assert_same_bits,
    batches_of,
    cnn_recipe,
    mlp,
    train,
)
from tests.support.memory_sink import MemorySink


def every_step(namespace=probes, **options):
    return [namespace.ActivationStats(every_n_steps=1, **options)]


@contextmanager
def one_step(model, **options):
    sink = MemorySink()
    with layerscope.watch(model, (), every_step(**options), sink) as monitor:
        yield sink
        monitor.step()


def assert_true_and_harmless(front, recipe, twin=None):
    """`twin` computes the same with nothing that would confuse the oracle's hooks."""
    expected = true_steps(front, twin or recipe)
    watched = train(front, recipe, every_step)
    assert_same_bits(train(front, recipe, None), watched)
    assert watched.sink.notes() == ""
    for x, seen in expected.items():
        assert_step(watched.sink, x, seen)
    return watched.sink, expected


class Recurrent(nn.Module):
    def __init__(self, calls=3):
        super().__init__()
        self.cell, self.act, self.head = nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 3)
        self.calls = calls

    def forward(self, x):
        hidden = x
        for _ in range(self.calls):
            hidden = self.act(self.cell(hidden) + x)
        return self.head(hidden)


class InPlace(nn.Module):
    """On a sequence, a Linear's output is a view, which then loses its place in the graph."""

    def __init__(self):
        super().__init__()
        self.first, self.relu, self.second = nn.Linear(6, 6), nn.ReLU(True), nn.Linear(6, 6)
        self.flat, self.same, self.head = nn.Flatten(), nn.Identity(), nn.Linear(12, 3)

    def forward(self, x):
        hidden = self.second(self.relu(self.first(x)))
        hidden += x
        hidden = self.flat(hidden.transpose(1, 2) * 2)
        hidden[:, :5] *= 3
        return self.head(self.same(hidden).mul_(0.5))


def frozen_backbone():
    model = mlp()
    model[0].requires_grad_(False)
    return model


def sequences():
    return batches_of((2, 6), count=3)


RECIPES = {
    "accumulation with a short last window": partial(cnn_recipe, accumulate=4),
    "several calls": partial(Recipe, model=Recurrent, accumulate=2),
    "in place": partial(Recipe, model=InPlace, data=sequences),
    "bf16": partial(Recipe, bf16=True),
    "scaler": partial(Recipe, init_scale=1024.0, accumulate=2, clip=0.1),
    "frozen layer": partial(Recipe, model=frozen_backbone),
}


@pytest.mark.parametrize("case", RECIPES)
@pytest.mark.parametrize("front", FRONTS)
def test_outputs_and_gradients_are_true(front, case):
    assert_true_and_harmless(front, RECIPES[case]())


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("front", FRONTS)
def test_an_overflow_is_counted_and_later_steps_use_the_new_scale(front, fused):
    optimizer = partial(torch.optim.Adam, fused=fused)
    recipe = Recipe(init_scale=2.0**20, optimizer=optimizer)
    sink, expected = assert_true_and_harmless(front, recipe)
    bad = {x: np.sum(~np.isfinite(joined(seen.gradients["0"]))) for x, seen in expected.items()}
    assert sink.scalars("activation_gradient_non_finite/0") == {x: n for x, n in bad.items() if n}
    assert 0 < np.count_nonzero(list(bad.values())) < len(bad)


class Checkpointed(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.stem, self.head = nn.Linear(6, 6), nn.Linear(6, 3)
        self.block = nn.Sequential(nn.Linear(6, 6), nn.ReLU(True), nn.Dropout(), nn.Linear(6, 6))
        self.reentrant = reentrant

    def forward(self, x):
        return self.steps(x)

    def steps(self, x):
        hidden = self.stem(x)
        for _ in range(2):
            if self.reentrant is None:
                hidden = self.block(hidden)
            else:
                hidden = checkpoint(self.block, hidden, use_reentrant=self.reentrant)
        return self.head(hidden.mean(1))


class PartByPart(Recipe):
    """A step that goes round the model's `forward`, as many a `training_step` does."""

    def loss(self, model, batch):
        return super().loss(model.steps, batch)


@pytest.mark.parametrize("kind", [Recipe, PartByPart])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("front", FRONTS)
def test_a_checkpoints_rerun_is_not_another_call(front, reentrant, kind):
    options = {"data": sequences, "accumulate": 2}
    recipe = kind(model=partial(Checkpointed, reentrant), **options)
    assert_true_and_harmless(front, recipe, Recipe(model=Checkpointed, **options))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_whole_model(reentrant):
    class Whole(Recipe):
        def loss(self, model, batch):
            inputs = batch[0].clone().requires_grad_(), batch[1]
            return super().loss(partial(checkpoint, model, use_reentrant=reentrant), inputs)

    assert_true_and_harmless("watch", Whole(accumulate=2), Recipe(accumulate=2))


@dataclass(frozen=True)
class Result:
    left: torch.Tensor
    right: torch.Tensor
    ids: torch.Tensor
    loss: torch.Tensor
    cache: None = None


Pair = namedtuple("Pair", "left right")
SHAPES = {
    "tuple": (lambda a, b: (a, None, b), "2"),
    "nested": (lambda a, b: [a, (b, "text")], "1.0"),
    "named tuple": (Pair, "right"),
    "dict": (lambda a, b: {"ids": a.argmax(1), "left": a, "right": b}, "right"),
    "dataclass": (lambda a, b: Result(a, b, a.argmax(1), b.sum()), "right"),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("front", FRONTS)
def test_each_tensor_of_a_structured_output(front, shape):
    pack, path = SHAPES[shape]

    class Split(nn.Module):
        def forward(self, x):
            self.parts = x * 2, x[:, :2] - 1
            return pack(*self.parts)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.split, self.shift = Split(), nn.Parameter(torch.zeros(6))

        def forward(self, x):
            self.split(x + self.shift)
            left, right = vars(self.split).pop("parts")
            return left.square().sum() + 5 * right.sum()

    class Direct(Recipe):
        def loss(self, model, batch):
            return model(batch[0])

    sink = train(front, Direct(Net, lambda: batches_of((6,), count=1)), every_step).sink
    x = array(batches_of((6,))[0][0])
    expected = Seen(
        {"split": [2 * x], f"split/{path}": [x[:, :2] - 1]},
        {"split": [4 * x], f"split/{path}": [np.full((4, 2), 5.0)]},
    )
    assert_step(sink, int(front == "ignite"), expected)


def test_an_lstm_gives_its_states_too():
    model, x = nn.ModuleDict({"rnn": nn.LSTM(6, 5)}), torch.randn(3, 2, 6)
    with one_step(model) as sink:
        output, (hidden, cell) = model["rnn"](x)
        (output.sum() + 2 * cell.sum()).backward()
    outputs = {"rnn": [output], "rnn/1.0": [hidden], "rnn/1.1": [cell]}
    gradients = {"rnn": [np.ones(30)], "rnn/1.1": [np.full(10, 2.0)]}
    assert_step(sink, 0, Seen(outputs, gradients))


def test_attention_is_a_leaf_and_validation_stays_fused():
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True))
    x = torch.randn(2, 5, 8)
    attended = model[0].self_attn(x, x, x, need_weights=False)[0]
    with torch.no_grad():
        fused = model.eval()(x)
    with one_step(model) as sink:
        with torch.no_grad():
            assert torch.equal(model(x), fused)
        model.train()(x).square().sum().backward()
    assert_calls(sink.histograms("activations/0.self_attn")[0], [attended])
    assert sink.notes() == ""


def test_a_frozen_encoder_layer_stays_fused_and_is_reported():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).requires_grad_(False).eval()
    model, x = nn.Sequential(layer, nn.Linear(8, 1)), torch.randn(2, 5, 8)
    plain = model(x)
    with pytest.warns(LayerscopeWarning, match="0.self_attn.*fused"), one_step(model) as sink:
        (output := model(x)).sum().backward()
    assert torch.equal(output, plain)
    assert_step(sink, 0, Seen({"1": [plain]}, {"1": [np.ones(10)]}))


def test_two_backward_passes_through_one_call_count_as_two_gradients():
    model = nn.Sequential(nn.Linear(6, 1))
    with one_step(model) as sink:
        output = model(torch.randn(4, 6))
        output.sum().backward(retain_graph=True)
        (2 * output).sum().backward()
    assert_step(sink, 0, Seen({"0": [output]}, {"0": [np.ones(4), np.full(4, 2.0)]}))


def validate(model, how):
    """On inputs that would show in any statistic."""
    model.train("eval" not in how)
    modes = {"no_grad": torch.no_grad, "inference": torch.inference_mode}
    with modes.get(how.split()[-1], torch.enable_grad)():
        (model.steps if "parts" in how else model)(torch.full((7, 2, 6), 100.0))
    model.train()


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        *[(Recipe, how) for how in ("eval no_grad", "eval inference", "eval", "no_grad", "train")],
        *[(Recipe, f"parts {how}") for how in ("eval no_grad", "eval", "no_grad")],
        *[(PartByPart, f"parts {how}") for how in ("eval no_grad", "eval", "no_grad")],
        (PartByPart, "eval no_grad"),
    ],
)
@pytest.mark.parametrize("front", FRONTS)
def test_validation_inside_a_step_does_not_mix_in(front, kind, how):
    def model():
        net = Checkpointed()
        net.block[2].p = 0.0
        return net

    options = {"model": model, "data": sequences, "accumulate": 2}
    recipe = kind(before_batch=lambda net, _: validate(net, how), **options)
    assert_true_and_harmless(front, recipe, Recipe(**options))


def test_lightnings_validation_in_the_middle_of_a_window():
    class Lit(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(6, 3)

        def training_step(self, batch, index):
            outputs.append(self.layer(batch[0]))
            return outputs[-1].sum()

        def validation_step(self, batch, index):
            validated.append(self.layer(batch[0] * 100))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    outputs, validated, sink = [], [], MemorySink()
    options = {"max_epochs": 1, "accumulate_grad_batches": 2, "val_check_interval": 1}
    trainer = pl.Trainer(callbacks=every_step(callbacks), logger=False, **options, **QUIET)
    layerscope.monitor_of(trainer).add_sink(sink)
    loader = torch.utils.data.DataLoader(batches_of((6,), count=2), None)
    trainer.fit(Lit(), loader, loader)
    assert len(validated) == 6
    assert_step(sink, 0, Seen({"layer": outputs}, {"layer": [np.full(24, 0.5)]}))


@pytest.mark.parametrize("how", ["eval no_grad", "parts eval no_grad", "eval", "parts eval"])
def test_a_frozen_backbone_in_a_model_that_trains_is_seen(how):
    class Lit(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.backbone = nn.Sequential(nn.Linear(6, 6)).requires_grad_(False).eval()
            self.head = nn.Linear(6, 1)

        def training_step(self, batch, index):
            with torch.set_grad_enabled("no_grad" not in how):
                outputs.append((self.backbone[0] if "parts" in how else self.backbone)(batch[0]))
            return self.head(outputs[-1]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.head.parameters(), lr=0.1)

    outputs, sink, chosen = [], MemorySink(), every_step(callbacks, module="backbone")
    trainer = pl.Trainer(
        callbacks=chosen, logger=False, max_epochs=1, accumulate_grad_batches=2, **QUIET
    )
    layerscope.monitor_of(trainer).add_sink(sink)
    trainer.fit(Lit(), torch.utils.data.DataLoader(batches_of((6,), count=2), None))
    assert_step(sink, 0, Seen({"0": outputs}, {}))


def test_a_model_that_trains_in_eval_mode_is_seen():
    assert_true_and_harmless("watch", Recipe(model=lambda: mlp().eval(), accumulate=2))


def test_a_gradient_penalty_is_not_the_losss_gradient():
    model, x = nn.Sequential(nn.Linear(6, 1)), torch.randn(4, 6, requires_grad=True)
    with one_step(model) as sink:
        output = model(x)
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        (3 * output.sum() + slope.square().sum()).backward()
    assert_step(sink, 0, Seen({"0": [output]}, {"0": [np.full(4, 3.0)]}))


def test_lbfgs_shows_the_evaluation_at_the_steps_weights():
    model, x, sink = mlp(), torch.randn(4, 6), MemorySink()
    first, optimizer = model(x), torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        (loss := model(x).square().sum()).backward()
        return loss

    with layerscope.watch(model, optimizer, every_step(include="2"), sink) as monitor:
        monitor.step(optimizer.step(closure))
    assert_step(sink, 0, Seen({"2": [first]}, {"2": [2 * first]}))


def designed(activation):
    """Four units: the input itself, twice the input, always -9 and always +9."""
    model = nn.Sequential(nn.Linear(1, 4), activation)
    model[0].weight.data = torch.tensor([[1.0], [2.0], [0.0], [0.0]])
    model[0].bias.data = torch.tensor([0.0, 0.0, -9.0, 9.0])
    return model


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (nn.ReLU, {"zeros": 10 / 16, "dead": 1 / 4}),
        (nn.ReLU6, {"zeros": 10 / 16, "dead": 1 / 4, "saturated": 1 / 4}),
        (nn.Tanh, {"zeros": 0, "dead": 1 / 4, "saturated": 2 / 4}),
        (nn.Sigmoid, {"zeros": 0, "dead": 0, "saturated": 2 / 4}),
    ],
)
@pytest.mark.parametrize("front", FRONTS)
def test_shares_count_over_the_whole_window(front, activation, expected):
    """The first two units are positive only once, in the middle pass of three."""
    inputs = [[[-0.5]], [[-0.2], [0.3]], [[-0.1]]]
    batches = [(torch.tensor(x), torch.zeros(len(x), dtype=torch.long)) for x in inputs]
    recipe = Recipe(lambda: designed(activation()), lambda: batches, accumulate=3)
    sink = train(front, recipe, partial(every_step, stats=list(expected))).sink
    for stat, share in expected.items():
        assert list(sink.scalars(f"activation_{stat}/1").values()) == [share]


@pytest.mark.parametrize(
    ("layer", "shape", "options", "dead"),
    [
        (nn.Conv1d(1, 4, 1), (2, 1, 5), {}, 0.75),
        (nn.Conv2d(1, 4, 1), (2, 1, 4, 4), {}, 0.75),
        (nn.Linear(1, 4), (2, 4, 1), {}, 0.75),
        (nn.Linear(1, 4), (2, 4, 1), {"unit_axis": 1}, 0.0),
    ],
)
def test_units_are_channels_or_features(layer, shape, options, dead):
    layer.bias.data = torch.tensor([-1.0, -1.0, -1.0, 1.0])
    model = nn.Sequential(layer, nn.ReLU())
    with one_step(model, stats="dead", **options) as sink:
        model(torch.zeros(shape)).sum().backward()
    assert sink.scalars("activation_dead/1") == {0: dead}


def test_a_share_that_applies_to_nothing_warns():
    model = designed(nn.ReLU())
    warns = pytest.warns(LayerscopeWarning, match='"saturated" applies to none')
    with warns, one_step(model, stats="saturated"):
        model(torch.ones(2, 1)).sum().backward()


@pytest.mark.parametrize("front", FRONTS)
def test_log_scale_and_groups(front):
    recipe = Recipe(model=Checkpointed, data=sequences, accumulate=2, init_scale=256.0)
    sink = train(front, recipe, partial(every_step, scale="log", group_depth=1)).sink
    for x, seen in true_steps(front, recipe).items():
        for kind, found in ("activation", seen.outputs), ("activation_gradient", seen.gradients):
            calls = [values for index in range(4) for values in found[f"block.{index}"]]
            logs = [np.log10(abs(values[values != 0])) for values in calls]
            summary = sink.histograms(f"{kind}_log10/block")[x]
            zeros = np.full(summary.neginf, -np.inf)
            assert zeros.size == np.sum(joined(calls) == 0) > 0
            assert_calls(summary, [*logs, zeros])
            assert sink.scalars(f"{kind}_std/block")[x] == pytest.approx(joined(calls).std())
    assert {tag.split("/")[1] for tag in sink.tags()} == {"stem", "block", "head"}


@pytest.mark.parametrize(
    ("options", "tags"),
    [
        ({"include": "block", "exclude": "*.[12]"}, ["block", "block.0", "block.3"]),
        ({"include": "block.*"}, ["block.0", "block.1", "block.2", "block.3"]),
        ({"exclude": "block", "prefix": "net"}, ["net/head", "net/stem"]),
    ],
)
def test_choosing_modules(options, tags):
    model = Checkpointed()
    with one_step(model, gradients=False, histograms=False, **options) as sink:
        model(torch.randn(2, 2, 6)).sum().backward()
    assert sink.tags() == {f"activation_std/{name}" for name in tags}


@pytest.mark.parametrize(
    "options", [{"stats": "alive"}, {"gradients": "no"}, {"unit_axis": 1.5}, {"scale": "ln"}]
)
def test_a_wrong_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        probes.ActivationStats(**options)


def test_an_unused_module_is_noted_and_a_scripted_one_warns():
    model = nn.ModuleDict({"used": nn.Linear(2, 2), "spare": nn.ReLU()})
    model["scripted"] = torch.jit.script(nn.Tanh())
    warns = pytest.warns(LayerscopeWarning, match="not measured: scripted.*TorchScript")
    with warns, one_step(model) as sink:
        model["scripted"](model["used"](torch.ones(1, 2))).sum().backward()
    assert "no training call of spare" in sink.notes()
    assert "activations/used" in sink.tags()


def test_an_output_that_cannot_be_read_leaves_the_others():
    model = nn.ModuleDict({"mapped": nn.Linear(2, 2), "head": nn.Linear(2, 1)})
    with pytest.warns(LayerscopeWarning, match="not measured: mapped"), one_step(model) as sink:
        model["head"](torch.vmap(model["mapped"])(torch.ones(3, 2))).sum().backward()
    assert sink.histograms("activation_gradients/head")[0].numel == 3


@pytest.mark.parametrize(("calls", "passes"), [(70, 1), (1, 70), (40, 3)])
def test_many_calls_are_folded_and_stay_true(calls, passes):
    data = partial(batches_of, (6,), passes)
    assert_true_and_harmless("watch", Recipe(partial(Recurrent, calls), data, accumulate=passes))


@pytest.mark.parametrize("between_passes", [False, True])
def test_memory_does_not_grow_with_the_number_of_calls(between_passes):
    model, x = nn.Sequential(nn.Linear(2, 2)), torch.randn(4, 2)
    call = model if between_passes else model[0]

    def held_after(calls):
        for _ in range(calls):
            call(x).sum().backward()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    with one_step(model, bins=512):
        tracemalloc.start()
        try:
            growth = -held_after(33) + held_after(66)
        finally:
            tracemalloc.stop()
    assert growth < 66 * 512 * 8  # not even one histogram a call


@pytest.mark.parametrize("backward", [False, True])
def test_no_tensor_and_no_graph_is_held(backward):
    class Witness:
        pass

    def remember(module, inputs, output):
        output.grad_fn.metadata["witness"] = witness = Witness()
        alive.extend(map(weakref.ref, (output, output.untyped_storage(), witness)))

    model, alive = InPlace(), []
    for module in model.modules():
        module.register_forward_hook(remember)
    gc.disable()
    try:
        with one_step(model, stats="dead") as sink:
            loss = model(torch.randn(4, 2, 6)).sum()
            if backward:
                loss.backward()
            del loss
            assert [ref() for ref in alive] == [None] * 21
    finally:
        gc.enable()
    assert "activations/first" in sink.tags()


def test_a_step_that_is_not_sampled_has_no_hooks():
    def count(model, _):
        hooks.append(
            sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())
        )

    hooks = []
    model = train(
        "watch", Recipe(before_batch=count), lambda p: [p.ActivationStats(every_n_steps=3)]
    ).model
    count(model, None)
    assert list(map(bool, hooks)) == [True, False, True, False, False, True, False]


@pytest.mark.parametrize("kernels", ["histc", "triton"])
def test_the_device_path_is_read_once_a_step(monkeypatch, kernels):
    """The CPU stands in for an accelerator."""
    use_kernels(monkeypatch, kernels)
    model = nn.Sequential(*(mlp()[:2] if i == 0 else nn.Linear(8, 8) for i in range(10)))
    with one_step(model, stats=["std", "dead", "saturated"]):  # the kernels check themselves
        model(torch.randn(4, 6)).sum().backward()
    with Waits() as waits, one_step(model, stats=["std", "dead", "saturated"]) as sink:
        outputs = [model(torch.randn(4, 6)) for _ in range(3)]
        for output in outputs:
            output.sum().backward()
        assert waits.found == []
    assert waits.found == ["results"]
    assert_calls(sink.histograms("activations/9")[0], outputs)


def saved_and_loaded(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    assert b"layerscope" not in buffer.getvalue()
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved_and_loaded, lambda model: pickle.loads(pickle.dumps(model))]
)
@pytest.mark.parametrize("front", FRONTS)
def test_a_copy_made_in_mid_step_logs_nothing(front, duplicate):
    class Copying(Recipe):
        def loss(self, model, batch):
            loss = super().loss(model, batch)
            twin = duplicate(model)
            assert not any(m._forward_hooks or m._forward_pre_hooks for m in twin.modules())
            twin(batch[0] * 100).sum().backward()
            return loss

    assert_true_and_harmless(front, Copying(accumulate=2), Recipe(accumulate=2))


def test_the_users_exception_passes_and_the_next_pass_is_seen():
    model, x = mlp(), torch.randn(4, 6)
    with one_step(model, include="2") as sink:
        with pytest.raises(RuntimeError, match="shapes"):
            model(torch.ones(4, 5))
        (output := model(x)).sum().backward()
    assert_step(sink, 0, Seen({"2": [output]}, {"2": [np.ones(12)]}))
