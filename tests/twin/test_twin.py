"""A twin acts like the model, and nothing that it does reaches the model or the program."""

import csv
import itertools
import logging
import queue
import random
import re
import threading
import warnings
import weakref
from collections import defaultdict, deque
from functools import lru_cache, partial
from types import SimpleNamespace
from unittest import mock

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch import distributed, nn
from torch.nn.utils import parametrizations, prune
from torch.utils.tensorboard import SummaryWriter

from layerscope import LayerscopeWarning, effective_receptive_field, trace_graph
from layerscope.callbacks import lightning as callbacks
from layerscope.errors import NoTwin
from layerscope.twin.twins import Twins
from tests.support.graphs import Function
from tests.support.loops import (
    FRONTS,
    QUIET,
    Recipe,
    assert_same_bits,
    batches_of,
    reference,
    train,
)
from tests.support.twins import outside


class InstallsHooks(nn.Sequential):
    """Records its layers' outputs as Transformers does."""

    def forward(self, x):
        if not hasattr(self, "installed"):
            self.installed = self[0].register_forward_hook(lambda *call: call[2] * 2)
        return super().forward(x)


def test_hooks_that_a_model_installs_in_itself_stay_in_the_twin_with_their_flag():
    model, x = InstallsHooks(nn.Conv2d(1, 1, 3)), torch.randn(2, 1, 6, 6)
    wanted = 2 * model[0](x)
    effective_receptive_field(model, x)
    assert torch.equal(model(x), wanted)


def test_ddp_is_never_called_at_the_top_or_inside():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(nn.Conv2d(1, 1, 3))
        x, calls = torch.randn(2, 1, 6, 6), []
        original = wrapped._pre_forward
        wrapped._pre_forward = lambda *args: calls.append(1) or original(*args)
        for model in (wrapped, nn.Sequential(wrapped)):
            assert effective_receptive_field(model, x).support == (3, 3)
        assert not calls
        wrapped(x).sum().backward()
        assert calls == [1]
        assert wrapped.module.weight.grad is not None
    finally:
        distributed.destroy_process_group()


class Helper:
    def __init__(self):
        self.calls = 0


class Stateful(nn.Module):
    """Its output depends on each kind of state that its forward pass moves on."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 3, 3)
        self.centre = nn.Parameter(torch.zeros(()), requires_grad=False)
        self.total, self.array = torch.zeros(()), np.zeros(1)
        self.generators = [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]
        self.state, self.helper = {"inner": {"calls": 0}, "recent": deque(maxlen=50)}, Helper()

    def forward(self, x):
        self.conv.weight.data = torch.renorm(self.conv.weight.data, 2, 0, 0.3)
        self.centre.data.lerp_(x.detach().mean(), 0.1)
        self.total += 1
        self.array += 1
        self.state["inner"]["calls"] += 1
        self.state["recent"].append(1)
        self.helper.calls += 1
        counts = self.state["inner"]["calls"] + len(self.state["recent"]) + self.helper.calls
        noise = sum(float(generator.random()) for generator in self.generators)
        gain = 1 + 0.01 * (counts + noise + self.total + float(self.array[0]))
        return (self.conv(x - self.centre) * gain).mean((2, 3))


@pytest.mark.parametrize("front", FRONTS)
def test_a_model_that_keeps_state_trains_to_the_same_bits(front):
    recipe = Recipe(Stateful, lambda: batches_of((1, 8, 8)), epochs=2)
    watched = train(front, recipe, lambda p: [p.EffectiveReceptiveField(), p.ModelGraph()])
    assert_same_bits(watched, reference(recipe))
    assert len(watched.sink.steps("erf/trained")) == 2


COLLECTED = []


class Collector:
    def __init__(self):
        self.features = defaultdict(list)

    def keep(self, module, inputs, output):
        self.features["conv"].append(output)


def collect(output):
    COLLECTED.append(output)


class GlobalCollector:
    def __call__(self, module, inputs, output):
        collect(output)


def run_twin(model, *inputs, **named):
    with Twins(model).make() as twin:
        return twin.model(*twin.copy(inputs), **twin.copy(named))


def test_hooks_that_collect_see_nothing(tmp_path, caplog):
    model, collector, closed_over, given, latest = nn.Conv2d(1, 1, 3), Collector(), [], {}, None
    shapes, waiting, spy, add = [], queue.Queue(), mock.Mock(return_value=None), COLLECTED.append
    writer, log = SummaryWriter(tmp_path), logging.getLogger("user")
    writer.file_writer.add_summary = lambda *event: collect(event)

    def keep_latest(module, inputs, output):
        nonlocal latest
        latest = output

    def hand_on(module, inputs, output):
        waiting.put(output)
        writer.add_scalar("mean", output.mean())
        log.warning("%s", output.shape)
        print(output, file=file)

    for hook in (
        *(collector.keep, keep_latest, hand_on, spy, GlobalCollector()),
        lambda module, inputs, output: closed_over.append(output.detach().numpy()),
        lambda module, inputs, output: collect((inputs, output)),
        lambda module, inputs, output: add(output),
        partial(lambda store, module, inputs, output: store.update(conv=output), given),
        lambda module, inputs, output: shapes.append(tuple(output.shape)),
    ):
        model.register_forward_hook(hook)

    with writer, open("outputs.txt", "w") as file:
        trace_graph(model, torch.randn(2, 1, 6, 6))
        assert file.tell() == 0

    assert (collector.features, closed_over, given, COLLECTED, latest) == ({}, [], {}, [], None)
    assert (shapes, waiting.empty(), spy.call_count, caplog.text) == ([], True, 0, "")


def adapt(layer):
    adapter = nn.Linear(3, 3)
    layer.register_forward_hook(lambda _, inputs, output: output + adapter(inputs[0]))


def steer(layer):
    def in_place(module, inputs, output):
        output[:, 0] = 5

    layer.register_forward_hook(in_place)


def patch(layer):
    original = layer.forward
    layer.forward = lambda x: original(x) * 2


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "shape",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.orthogonal,
        partial(prune.l1_unstructured, name="weight", amount=0.5),
        *(adapt, steer, patch),
    ],
)
def test_what_shapes_the_computation_applies_to_the_present_weights(shape):
    layer, x = nn.Linear(3, 3), torch.randn(4, 3)
    shape(layer)
    layer(x).square().sum().backward()
    torch.optim.SGD(layer.parameters(), 0.1).step()
    assert torch.equal(run_twin(layer, x), layer.eval()(x))


def test_no_backward_hook_of_the_users_runs():
    calls = outside()

    def hooked(model, x):
        features = model.conv(x)
        features.register_hook(calls.seen.append)
        features.retain_grad()
        return features

    model = Function(hooked, conv=nn.Conv2d(1, 1, 3))
    model.conv.register_full_backward_hook(lambda *call: calls.seen.append(call))
    model.conv.register_full_backward_pre_hook(lambda *call: calls.seen.append(call))
    assert effective_receptive_field(model, torch.randn(2, 1, 6, 6)).support == (3, 3)
    assert calls.seen == []


def test_weights_are_shared_and_stay_tied():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    with Twins(model).make() as twin:
        first, norm, last = twin.model
        assert first.weight is last.weight is not model[0].weight
        assert first.weight.data_ptr() == model[0].weight.data_ptr()
        assert norm.running_var.data_ptr() != model[1].running_var.data_ptr()
        assert (first.training, model[0].training) == (False, True)


TABLE = torch.ones(3, 3)
WRITES = {
    "in place": lambda weight: weight.mul_(2),
    "data": lambda weight: weight.data.mul_(2),
    "rows": lambda weight: [row.mul_(2) for row in weight],
    "index": lambda weight: weight.__setitem__(slice(None), weight * 2),
    "out": lambda weight: torch.add(weight, weight, out=weight),
    "foreach": lambda weight: torch._foreach_mul_([weight], 2),
    "transposed": lambda weight: weight.t_().mul_(2).t_(),
    "numpy": lambda weight: weight.copy_(torch.from_numpy(weight.numpy().__imul__(2))),
    "script": torch.jit.CompilationUnit("def f(x):\n  return x.mul_(2)\n").f,
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_to_a_weight_is_seen_by_the_twin_alone(write):
    def run(model, x):
        view = model.fc.weight.view(-1)
        write(model.fc.weight)
        return model.fc(x), view.tolist()

    model, x = Function(run, fc=nn.Linear(3, 3, bias=False)), torch.randn(2, 3, requires_grad=True)
    before = model.fc.weight.detach().clone()
    pending = model.fc(x).sum()  # its backward pass fails if the weight has been touched
    output, values = run_twin(model, x)
    assert torch.equal(output, x @ (2 * before).T)
    assert values == (2 * before).flatten().tolist()
    assert torch.equal(model.fc.weight, before)
    pending.backward()


class UsesGlobals(nn.Module):
    def forward(self, x):
        return nn.functional.batch_norm(x, TABLE[0], TABLE[1], training=True) + TABLE[2].add_(1)


def test_a_global_tensor_is_not_written_to_either():
    assert run_twin(UsesGlobals(), torch.zeros(2, 3)).tolist() == [[2, 2, 2]] * 2
    assert TABLE.tolist() == [[1, 1, 1]] * 3


def test_an_embedding_is_rescaled_in_the_twin_alone():
    model, ids = nn.Embedding(4, 30, max_norm=1.0), torch.arange(4)
    before = model.weight.detach().clone()
    found = run_twin(model, ids)
    assert torch.equal(model.weight, before)
    assert torch.equal(found, model(ids))


class Slotted:
    __slots__ = ("calls",)


class Owner:
    closed = 0

    def __del__(self):
        Owner.closed += 1


def test_all_kinds_of_state_are_the_twins_own():
    def counter():
        count = 0

        def advance():
            nonlocal count
            count += 1
            return count

        return advance

    def run(model, cache):
        with model.lock:
            model.slotted.calls += 1
            model.space.calls += 1
            model.itself().lists["calls"].append(1)
            cache.calls += 1
        counts = model.advance(), next(model.count), model.slotted.calls, model.space.calls
        return (*counts, len(model.lists["calls"]), cache.calls, torch.rand(1, generator=model.own))

    slotted, cache = Slotted(), Helper()
    slotted.calls = 0
    model = Function(run, advance=counter(), count=itertools.count(1), lock=threading.Lock())
    vars(model).update(slotted=slotted, space=SimpleNamespace(calls=0), lists=defaultdict(list))
    vars(model).update(itself=weakref.ref(model), own=torch.Generator(), owner=Owner())
    first, second, closed = run_twin(model, cache), run_twin(model, cache), Owner.closed
    assert first == second == model(cache)
    assert (first[:6], closed) == ((1,) * 6, 0)


def test_a_function_without_state_is_still_itself():
    with Twins(Function(steer, act=nn.functional.relu)).make() as twin:
        assert (twin.model.act, twin.model.function) == (nn.functional.relu, steer)
        assert twin.copy(patch) is patch


class Mode:
    pass


FULL, Mode.FULL, FEATURES, POOLS = Mode(), Mode(), {}, {nn.functional.max_pool2d: 2}


class Compares(nn.Module):
    def __init__(self):
        super().__init__()
        self.modes, self.pool, self.inner = (FULL, Mode.FULL), nn.functional.max_pool2d, nn.Tanh()
        self.inner.register_forward_hook(lambda _, __, output: FEATURES.update(last=output))
        vars(self.inner)["parent"] = weakref.proxy(self)

    def forward(self, x):
        self.scale = x.sum()
        self.inner(x)
        same = self.modes[0] is FULL, self.modes[1] is Mode.FULL, POOLS[self.pool]
        return same, FEATURES["last"].tolist(), self.inner.parent.scale.item()


def test_what_the_model_reaches_in_two_ways_is_still_one_object():
    model = Compares()
    model(torch.ones(1))
    assert run_twin(model, torch.zeros(1)) == ((True, True, 2), [0], 0)
    assert (FEATURES["last"].item() > 0, model.scale) == (True, 1)


def test_a_cached_method_is_the_twins_own():
    class Cached(nn.Module):
        calls = 0

        def count(self, size):
            self.calls += 1
            return self.calls

        def forward(self, x):
            return self.cached(len(x))

    model = Cached()
    model.cached = lru_cache(model.count)
    assert (run_twin(model, [1]), model.calls, model.cached.cache_info().currsize) == (1, 0, 0)


def test_stored_data_is_not_copied():
    class Images(torch.utils.data.Dataset):
        def __getitem__(self, index):
            self.read = index
            return self.arrays[index]

    model, images = nn.Identity(), Images()
    images.arrays = [np.zeros(2**22, np.uint8) for _ in range(20)]
    images.paths = [[str(index)] for index in range(20_000)]
    model.images, model.mapped = images, np.memmap("data", mode="w+", shape=2**26)
    with Twins(model).make() as twin:
        own = twin.model.images
        shared = [np.shares_memory(own[index], array) for index, array in enumerate(images.arrays)]
        assert shared == [False] * 8 + [True] * 12
        assert np.shares_memory(twin.model.mapped, model.mapped)
        assert (own.paths is images.paths, own.paths[5] is images.paths[5]) == (False, True)
        assert (own[19].flags.writeable, hasattr(images, "read")) == (False, False)


def test_a_warning_is_still_given_once():
    model = Function(lambda *_: warnings.warn("the model's", stacklevel=1))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for call in (model, partial(run_twin, model), model):
            call()
    assert [str(each.message) for each in caught] == ["the model's"]


class CallsItselfByName(nn.Sequential):
    live = None

    def forward(self, x):
        return type(self).live[0](x)


def through_class(conv):
    CallsItselfByName.live = CallsItselfByName(conv)
    return CallsItselfByName.live


def gathers(model, x):
    try:
        distributed.all_reduce(x)
    except Exception:  # as a model does that also runs without a process group
        x = x * 1
    return model.conv(x)


def resizes(model, x):
    model.conv.bias.data.resize_(100)
    return model.conv(x)


def waiting(value):
    scales = queue.Queue()
    scales.put(value)
    return scales


NO_TWIN = {
    r"with other ranks in its forward pass \(allreduce\)": lambda c: Function(gathers, conv=c),
    "resizes a weight": lambda conv: Function(resizes, conv=conv),
    "reaches its own Conv2d through a class attribute": through_class,
    r"needs the result of taking an item from a generator": lambda conv: Function(
        lambda m, x: m.conv(x) * next(m.scales), conv=conv, scales=(1 for _ in range(99))
    ),
    r"needs the result of Queue.qsize\(\)": lambda conv: Function(
        lambda m, x: m.conv(x) * m.scales.qsize(), conv=conv, scales=waiting(1)
    ),
}


@pytest.mark.parametrize("reason", NO_TWIN)
def test_without_a_twin_a_default_stands_down_and_a_chosen_probe_warns(reason, one_rank):
    def model():
        return nn.Sequential(NO_TWIN[reason](nn.Conv2d(1, 3, 8)), nn.Flatten())

    with pytest.raises(NoTwin, match=reason):
        run_twin(model(), torch.ones(2, 1, 8, 8))
    recipe = Recipe(model, lambda: batches_of((1, 8, 8), 2))
    if "resizes" in reason:  # that model cannot train
        return
    watched = train("watch", recipe, lambda p: p.defaults(exclude="diagnostics", erf=True))
    assert_same_bits(watched, reference(recipe))
    assert re.search(
        f"EffectiveReceptiveField: nothing is recorded: .*{reason}", watched.sink.notes()
    )
    operations = [node.op for node in watched.sink.records("graph")[0][1].nodes]
    assert "conv2d" in operations
    with pytest.warns(LayerscopeWarning, match=reason):
        train("watch", recipe, lambda p: [p.Samples()])


class Annealed(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 1, 3, bias=False)

    def forward(self, x):
        self.log("brightness", x.mean(), on_step=False, on_epoch=True, batch_size=len(x))
        self.logger.log_metrics({"calls": 1})
        x = x + self.optimizers().param_groups[0]["lr"]
        return self.conv(self.all_gather(x, sync_grads=True)) * (1 + self.trainer.global_step)

    def training_step(self, batch):
        return self(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def test_a_lightning_modules_twin_reads_the_trainer_and_logs_nothing():
    fields, logger = [], pl.loggers.CSVLogger("logs")

    class Kept(callbacks.EffectiveReceptiveField):
        def end_epoch(self, target):
            fields.append(effective_receptive_field(target.model, batches[0]).map)
            return super().end_epoch(target)

    module, batches = Annealed(), [torch.full((2, 1, 5, 5), value) for value in (1.0, 3.0)]
    trainer = pl.Trainer(max_epochs=1, logger=logger, callbacks=[Kept()], **QUIET)
    trainer.fit(module, torch.utils.data.DataLoader(batches, None))
    assert trainer.callback_metrics["brightness"] == 2
    with open(logger.experiment.metrics_file_path) as file:
        assert sum(bool(row["calls"]) for row in csv.DictReader(file)) == 2
    expected = 3 * module.conv.weight.detach().abs()[0, 0].numpy()
    np.testing.assert_allclose(fields[0][1:4, 1:4], expected, rtol=1e-6)


def test_a_forward_that_differentiates_has_its_field():
    def with_slope(model, x):
        x.requires_grad = True
        hidden = model.conv(x)
        (slope,) = torch.autograd.grad(hidden.square().sum(), x)
        return hidden + slope.mean()

    model, x = Function(with_slope, conv=nn.Conv2d(1, 1, 3)), torch.randn(2, 1, 7, 7)
    assert effective_receptive_field(model, x).support == (3, 3)


def test_a_forward_that_uses_functional_gradients_has_its_field():
    slope = torch.func.grad(lambda x: x.sin().sum())
    model = Function(lambda m, x: m.conv(x + slope(x)), conv=nn.Conv2d(1, 1, 3))
    assert effective_receptive_field(model, torch.randn(2, 1, 7, 7)).support == (3, 3)


def test_offloaded_weights_stay_offloaded():
    accelerate = pytest.importorskip("accelerate")
    model, x = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Conv2d(2, 1, 3)), torch.randn(2, 1, 9, 9)
    expected = effective_receptive_field(model, x).map
    accelerate.cpu_offload(model, torch.device("cpu"))
    np.testing.assert_array_equal(effective_receptive_field(model, x).map, expected)
    assert all(weight.is_meta for weight in model.parameters())


def test_a_language_models_cache_gets_no_entry():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 9}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    model, cache, ids = (
        transformers.LlamaModel(config).eval(),
        transformers.DynamicCache(),
        torch.ones(1, 3).long(),
    )
    model(ids, past_key_values=cache)
    found = run_twin(model, ids, past_key_values=cache).last_hidden_state
    assert cache.get_seq_length() == 3
    torch.testing.assert_close(found, model(ids, past_key_values=cache).last_hidden_state)


def test_the_callers_autocast_applies():
    model, x = (
        nn.Sequential(nn.Conv2d(1, 2, 3).bfloat16(), nn.Conv2d(2, 1, 3)),
        torch.ones(1, 1, 9, 9),
    )
    with torch.autocast("cpu", torch.bfloat16):
        assert effective_receptive_field(model, x).support == (5, 5)
        assert trace_graph(model, x).nodes[-1].dtypes == ("bfloat16",)


@pytest.mark.cuda
def test_cudnns_dropout_goes_on_as_it_would():
    def outputs(disturb):
        torch.manual_seed(0)
        model, x = nn.LSTM(4, 4, 2, dropout=0.5).cuda(), torch.ones(3, 2, 4).cuda()
        model(x)
        if disturb:
            run_twin(Function(lambda m, x: m.rnn(x + torch.randn_like(x)), rnn=model), x)
        return model(x)[0], torch.rand(4, device="cuda")

    torch.testing.assert_close(outputs(True), outputs(False), rtol=0, atol=0)
