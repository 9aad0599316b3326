"""The gradient is the one that the optimizer gets, before torch's clipping."""

import lightning.pytorch as pl
import pytest
import torch
from ignite.engine import Engine, Events
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm
from torch.utils.data import DataLoader

import layerscope
from layerscope import probes
from layerscope.callbacks import ignite, lightning
from layerscope.readings import norms
from tests.support.loops import QUIET, batches_of, mlp
from tests.support.memory_sink import MemorySink


def norm_of(model):
    return torch.cat([p.grad.flatten() for p in model.parameters()]).norm().item()


def assert_totals(sink, expected):
    assert sink.scalars("steps/gradient_norm") == pytest.approx(expected, rel=1e-5)
    assert sink.scalars("gradient_norm/total") == pytest.approx(expected, rel=1e-5)


def by_hand(model):
    for parameter in model.parameters():
        parameter.grad.clamp_(-1e-3, 1e-3)


def in_two_calls(model):
    norm = get_total_norm([p.grad for p in model.parameters()])
    clip_grads_with_norm_(model.parameters(), 1e-3, norm)


CLIPPINGS = {
    "none": lambda model: None,
    "norm": lambda model: clip_grad_norm_(model.parameters(), 1e-3),
    "value": lambda model: clip_grad_value_(model.parameters(), 1e-3),
    "in two calls": in_two_calls,
    "each tensor": lambda model: [clip_grad_norm_(p, 1e-3) for p in model.parameters()],
    "one layer": lambda model: clip_grad_norm_(model[0].parameters(), 1e-3),
    "twice": lambda model: [CLIPPINGS[each](model) for each in ("value", "norm")],
    "by hand": by_hand,
}


@pytest.mark.parametrize("options", [{}, {"after_clipping": True}, {"group_depth": 1}], ids=str)
@pytest.mark.parametrize("clipping", CLIPPINGS)
def test_edits_count_and_torchs_clipping_does_not(clipping, options):
    model, sink, expected = mlp(), MemorySink(), {}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with layerscope.watch(model, probes=probes.defaults(1, gradients=options), sinks=sink):
        for step, (x, _) in enumerate(batches_of((6,), 3)):
            for part in x.chunk(2):
                model(part).square().sum().backward()
            clip_grad_norm_(model.parameters(), [1e9, torch.inf][step % 2])  # these only measure
            get_total_norm([p.grad for p in model.parameters()])
            for parameter in model.parameters():
                parameter.grad.data.div_(7)
            model[2].bias.grad = torch.zeros(3)
            expected[step] = norm_of(model)
            CLIPPINGS[clipping](model)
            if clipping == "by hand" or "after_clipping" in options:
                expected[step] = norm_of(model)
            optimizer.step()
            optimizer.zero_grad()
    assert_totals(sink, expected)


def test_examples_that_are_clipped_one_by_one_and_summed_by_hand():
    model, sink, expected = mlp(), MemorySink(), {}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with layerscope.watch(model, probes=probes.defaults(1), sinks=sink):
        for step, (x, _) in enumerate(batches_of((6,), 3)):
            kept = []
            for example in x:
                model.zero_grad()
                model(example).square().sum().backward()
                clip_grad_norm_(model.parameters(), 0.1)
                kept.append([p.grad for p in model.parameters()])
            for parameter, *parts in zip(model.parameters(), *kept, strict=True):
                parameter.grad = sum(parts)
            expected[step] = norm_of(model)
            optimizer.step()
    assert_totals(sink, expected)


def test_a_hook_that_is_added_to_the_optimizer_later_edits_first():
    model, sink, expected = mlp(), MemorySink(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with layerscope.watch(model, optimizer, probes.defaults(1), sink) as monitor:
        optimizer.register_step_pre_hook(lambda *_: by_hand(model))
        for x, _ in batches_of((6,), 2):
            model.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
            expected.append(norm_of(model))
            monitor.step()
    assert_totals(sink, dict(enumerate(expected)))


def test_a_group_that_is_added_between_steps_counts_at_once():
    model, sink, expected = mlp(), MemorySink(), {}
    optimizer = torch.optim.SGD(model[2].parameters(), 0.1)
    with layerscope.watch(model, probes=probes.StepRecorder(), sinks=sink):
        for step, (x, _) in enumerate(batches_of((6,), 5)):
            if step == 3:
                optimizer.add_param_group({"params": model[0].parameters()})
            model.zero_grad()
            model(x).square().sum().backward()
            expected[step] = norm_of(model if step >= 3 else model[2])
            optimizer.step()
    assert sink.scalars("steps/gradient_norm") == pytest.approx(expected)


def test_the_gradients_are_read_once_an_update(monkeypatch):
    model, reads, original = mlp(), [], norms.PendingNorms
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def counted(tensors):
        reads.extend(each for each in tensors if each is model[0].weight.grad)
        return original(tensors)

    monkeypatch.setattr(norms, "PendingNorms", counted)
    with layerscope.watch(model, optimizer, sinks=[]) as monitor:
        for _ in range(3):
            for x, _ in batches_of((6,), 4):
                model(x).square().mean().backward()
            clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            monitor.step()
    assert len(reads) == 3


def test_the_share_of_clipped_steps():
    model, sink = mlp(), MemorySink()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with layerscope.watch(model, sinks=sink):
        for (x, _), limit in zip(batches_of((6,), 4), (1e3, 1e-3, 1e3, 1e3), strict=True):
            model(x).square().mean().backward()
            clip_grad_norm_(model.parameters(), 1e-3)
            optimizer.zero_grad()  # that batch is dropped
            model(x).square().mean().backward()
            clip_grad_norm_(model.parameters(), limit)
            optimizer.step()
            optimizer.zero_grad()
    assert sink.scalars("steps/clipped_share") == {0: 0, 1: 1 / 2, 2: 1 / 3, 3: 1 / 4}


def test_a_stale_gradient_counts_in_neither_total():
    model, sink, expected = mlp(), MemorySink(), {}
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with layerscope.watch(model, optimizer, probes.defaults(1), sink) as monitor:
        for step, (x, _) in enumerate(batches_of((6,), 4)):
            if step == 2:
                model[0].requires_grad_(False)
                optimizer = torch.optim.SGD(model[2].parameters(), 0.01)
            optimizer.zero_grad()
            model(x).square().mean().backward()
            expected[step] = norm_of(model if step < 2 else model[2])
            optimizer.step()
            monitor.step()
    assert_totals(sink, expected)


def test_clipping_inside_compiled_code():
    model, sink, expected = mlp(), MemorySink(), {}
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    parameters = list(model.parameters())
    options = {"backend": "eager", "fullgraph": torch.__version__ >= "2.13"}  # 2.8 breaks the graph
    clip = torch.compile(lambda: clip_grad_norm_(parameters, 1e-3), **options)
    with layerscope.watch(model, probes=probes.defaults(1), sinks=sink):
        for step, (x, _) in enumerate(batches_of((6,), 3)):
            model(x).square().mean().backward()
            expected[step] = clip().item()
            optimizer.step()
            optimizer.zero_grad()
    assert_totals(sink, expected)


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.norms = mlp(), []

    def training_step(self, batch):
        return self.net(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4)

    def fit(self, **options):
        callbacks, sink = lightning.defaults(1, exclude="diagnostics"), MemorySink()
        trainer = pl.Trainer(callbacks=callbacks, logger=False, max_epochs=1, **QUIET, **options)
        layerscope.monitor_of(trainer).add_sink(sink)
        trainer.fit(self, DataLoader(batches_of((6,), 3), None))
        return sink


def test_an_edit_after_each_micro_batch_leaves_the_given_loss_whole():
    class Cleaning(Module):
        def training_step(self, batch):
            loss = super().training_step(batch)
            losses.append(loss.item())
            return loss

        def on_after_backward(self):
            for parameter in self.parameters():
                parameter.grad.nan_to_num_()

    losses = []
    sink = Cleaning().fit(accumulate_grad_batches=3)
    assert sink.scalars("steps/loss") == {0: pytest.approx(sum(losses) / 3)}


def test_a_lightning_modules_own_edit():
    class Dividing(Module):
        def on_before_optimizer_step(self, optimizer):
            for parameter in self.parameters():
                parameter.grad /= 9
            self.norms.append(norm_of(self))

    module = Dividing()
    assert_totals(module.fit(gradient_clip_val=1e-3), dict(enumerate(module.norms)))


@pytest.mark.parametrize("weights", [(1, 100, 1), (100, 1, 1), (1, 1, 100)])
def test_of_several_updates_in_a_batch_the_largest_gradient_is_recorded(weights):
    class Repeating(Module):
        def training_step(self, batch):
            optimizer, norms = self.optimizers(), []
            for weight in weights:
                optimizer.zero_grad()
                self.manual_backward(weight * super().training_step(batch))
                norms.append(clip_grad_norm_(self.parameters(), 1.0).item())
                optimizer.step()
            self.norms.append(max(norms))

    module = Repeating()
    module.automatic_optimization = False
    assert_totals(module.fit(), dict(enumerate(module.norms)))


@pytest.mark.parametrize("front", ["watch", "ignite"])
def test_an_update_after_the_last_batch_is_recorded(front):
    model, sink, expected, data = mlp(), MemorySink(), [], batches_of((6,), 3)
    optimizer, chosen = torch.optim.SGD(model.parameters(), 0.01), probes.defaults(1)

    def update():
        expected.append(norm_of(model))
        optimizer.step()
        optimizer.zero_grad()

    def step(index, batch):
        model(batch[0]).square().mean().backward()
        if index == 1:
            update()

    if front == "watch":
        with layerscope.watch(model, optimizer, chosen, sink) as monitor:
            for index, batch in enumerate(data):
                step(index, batch)
                if index == 1:
                    monitor.step()
            update()
    else:
        engine = Engine(lambda engine, batch: step((engine.state.iteration - 1) % 3, batch))
        ignite.attach(engine, model, optimizer, chosen, sink)
        engine.add_event_handler(Events.EPOCH_COMPLETED, update)
        engine.run(data, max_epochs=2)
    steps = [0, 1] if front == "watch" else [2, 3, 5, 6]
    assert_totals(sink, dict(zip(steps, expected, strict=True)))


def test_an_optimizer_that_calls_its_parents_step_makes_one_update():
    class Clipping(torch.optim.SGD):
        def step(self):
            clip_grad_norm_(self.param_groups[0]["params"], 1e-3)
            super().step()

    model, sink, expected = nn.Linear(6, 1), MemorySink(), {}
    torch.optim.SGD(mlp().parameters())  # from now on, the parent's `step` calls the hooks too
    optimizer = Clipping(model.parameters(), 0.01)
    with layerscope.watch(model, probes=probes.defaults(1), sinks=sink):
        for step, (x, _) in enumerate(batches_of((6,), 3)):
            model(x).square().mean().backward()
            expected[step] = norm_of(model)
            optimizer.step()
            optimizer.zero_grad()
    assert_totals(sink, expected)
