"""`ModelGraph`, called directly and from real training loops."""

import dataclasses
import pickle

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import layerscope
from layerscope.callbacks import lightning as callbacks
from layerscope.errors import LayerscopeWarning
from layerscope.graph import reason_of, trace_graph
from layerscope.probes import ModelGraph
from layerscope.readings.target import Target
from layerscope.twin.example import Example
from tests.support.graphs import ResidualNet, ancestors, checked, images, node, sources, steps
from tests.support.memory_sink import MemorySink

LABELS = torch.tensor([0, 2])
CROSS_ENTROPY = "torch.nn.functional.cross_entropy"


def see(model=None, batch=None, **options):
    model = model or ResidualNet()
    example = Example(model, (images(),), batch=batch)
    return ModelGraph(**options).see_example(Target(model), example)


def test_the_graph_and_the_table_carry_the_prefix():
    graph, table = see(prefix="student")
    assert (graph.tag, table.tag) == ("graph/student", "model/student/summary")
    assert graph.edges == trace_graph(ResidualNet(), images()).edges
    assert [record.tag for record in see()] == ["graph", "model/summary"]


def never(*_):
    pytest.fail("one rank must not run a sharded model")


@pytest.mark.parametrize(
    ("sharded", "forward", "options", "reason"),
    [
        (True, never, {}, "sharded"),
        (False, None, {}, "no call of the model was seen"),
        (False, lambda x: x[9], {}, "IndexError"),
        (False, lambda x: x[9], {"loss": torch.sum}, "IndexError"),
        (False, lambda x: x.sin().cos(), {"max_operations": 1}, "max_operations=1"),
    ],
)
def test_the_module_tree_says_why_everywhere(sharded, forward, options, reason):
    target, example = Target(ResidualNet(), sharded=sharded), Example(forward, (images(),))
    with pytest.warns(LayerscopeWarning, match=reason) as caught:
        graph, table = ModelGraph(**options).see_example(target, example)
    assert len(caught) == 1
    assert reason in reason_of(graph)
    assert reason in table.rows[0][-1]
    assert ("Linear", "head") in steps(graph)


def test_a_default_probe_notes_and_a_strict_one_raises():
    target, example = Target(ResidualNet()), Example(lambda: 1 / 0)
    ModelGraph(is_default=True).see_example(target, example)
    assert "ZeroDivisionError" in target.notes.take()[0].text
    with pytest.raises(ZeroDivisionError):
        ModelGraph(strict=True).see_example(target, example)


@dataclasses.dataclass
class Batch:
    labels: torch.Tensor


class WithLosses(ResidualNet):
    def __init__(self):
        super().__init__()
        self.criterion = nn.CrossEntropyLoss()

    def objective(self, output, batch):
        return F.cross_entropy(output, batch["answer"])

    def alone(self, output):
        return F.cross_entropy(output, LABELS)


@pytest.mark.parametrize(
    ("options", "batch", "scope", "target"),
    [
        ({"loss": True}, (0, LABELS), "criterion", "target"),
        ({"loss": "criterion"}, {"labels": LABELS}, "criterion", "target"),
        ({"loss": "objective"}, {"answer": LABELS}, "loss", "target.answer"),
        ({"loss": "alone"}, None, "loss", "constant"),
        ({"loss": CROSS_ENTROPY}, Batch(LABELS), "loss", "target"),
        ({"loss": "torch.nn:CrossEntropyLoss", "target_key": -1}, [0, 0, LABELS], "loss", "target"),
        ({"loss": F.cross_entropy, "target_key": "1.a"}, [0, {"a": LABELS}], "loss", "target"),
    ],
)
def test_ways_to_name_the_loss(options, batch, scope, target):
    graph, _ = see(WithLosses(), batch, **options)
    assert node(graph, "cross_entropy").scope == scope
    assert sources(graph, "cross_entropy") == {"linear", target}


@pytest.mark.parametrize(
    ("options", "batch", "message"),
    [
        ({"loss": True}, (0, LABELS), "no loss module.*loss='torch.nn.functional"),
        ({"loss": "critrion"}, (0, LABELS), "neither an attribute of the model nor an import"),
        ({"loss": "training"}, (0, LABELS), "names a bool"),
        ({"loss": CROSS_ENTROPY}, None, "shows no batch"),
        ({"loss": CROSS_ENTROPY}, {"a": 0, "b": 0}, "keys a, b; set target_key"),
        ({"loss": CROSS_ENTROPY, "target_key": 5}, (0, 0), "target_key=5 is not in a batch of 2"),
        ({"loss": CROSS_ENTROPY}, (0, torch.ones(7)), "batch_size"),
    ],
)
def test_a_loss_that_fails_costs_only_the_loss(options, batch, message):
    with pytest.warns(LayerscopeWarning, match=f"leaves out the loss.*{message}"):
        graph, _ = see(batch=batch, **options)
    assert graph == trace_graph(ResidualNet(), images())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"depth": 0}, ValueError, "depth must be"),
        ({"max_operations": "many"}, TypeError, "max_operations must be"),
        ({"backward": "yes"}, TypeError, "backward must be"),
        ({"loss": 3}, TypeError, "loss must be"),
        ({"loss": ""}, ValueError, "loss=''"),
        ({"loss": "torch.nn:Missing"}, ValueError, "torch.nn:Missing"),
        ({"target_key": 1.5}, TypeError, "target_key must be"),
        ({"executor": True, "depth": 1}, ValueError, "cannot be combined"),
    ],
)
def test_wrong_options_raise_at_construction(options, error, message):
    with pytest.raises(error, match=message):
        ModelGraph(**options)


def test_the_probe_can_be_pickled():
    assert pickle.loads(pickle.dumps(ModelGraph(loss=CROSS_ENTROPY))).loss == CROSS_ENTROPY


def train(model, probes, count=3):
    sink, optimizer = MemorySink(), torch.optim.SGD(model.parameters(), lr=0.1)
    with layerscope.watch(model, optimizer, probes=probes, sinks=[sink]) as monitor:
        for _ in range(count):
            F.cross_entropy(model(images()), LABELS).backward()
            optimizer.step()
            optimizer.zero_grad()
            monitor.step()
        monitor.epoch()
    return sink


def only_graph(sink):
    ((_, graph),) = sink.records("graph")
    return checked(graph)


def test_training_gives_the_same_bits_and_one_graph():
    states = []
    for enabled in (False, True):
        torch.manual_seed(0)
        model = ResidualNet()
        sink = train(model, [ModelGraph(backward=True, enabled=enabled)])
        states.append({name: value.tolist() for name, value in model.state_dict().items()})
    assert states[0] == states[1]
    assert "image" in ancestors(only_graph(sink), "stem.weight.grad")


def test_a_scripted_model_and_its_executor():
    graph = only_graph(train(torch.jit.script(ResidualNet()), [ModelGraph()]))
    assert ("conv2d", "blocks.1.conv") in steps(graph)
    sink = train(torch.jit.script(ResidualNet()), [ModelGraph(executor=True)])
    assert ("input", "plan_0") in steps(only_graph(sink))
    assert len(sink.records("model/summary")) == 1


def test_without_an_executor_the_models_own_graph_is_written():
    with pytest.warns(LayerscopeWarning, match="holds no TorchScript"):
        sink = train(ResidualNet(), [ModelGraph(executor=True)])
    assert ("conv2d", "stem") in steps(only_graph(sink))


class WithoutForward(pl.LightningModule):
    def __init__(self, between=lambda x: x):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(4, 5), nn.Linear(5, 3)
        self.criterion, self.between = nn.CrossEntropyLoss(), between

    def training_step(self, batch):
        return self.criterion(self.decoder(self.between(self.encoder(batch[0]))), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class WithForward(WithoutForward):
    def forward(self, x):
        return self.decoder(self.encoder(x))

    def training_step(self, batch):
        return self.criterion(self(batch[0]), batch[1])


def fit(module, **options):
    """The graph that a real Trainer's callback hands to the monitor."""
    graphs = []

    class Kept(callbacks.ModelGraph):
        def see_example(self, target, example):
            records = super().see_example(target, example)
            graphs.append(records[0])
            return records

    trainer = pl.Trainer(
        max_steps=2,
        accelerator="cpu",
        callbacks=[Kept(**options)],
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, DataLoader(TensorDataset(torch.ones(2, 4), LABELS)))
    (graph,) = graphs
    return checked(graph)


@pytest.mark.parametrize("loss", [False, True])
@pytest.mark.parametrize("kind", [WithForward, WithoutForward])
def test_lightning_modules_with_and_without_forward(kind, loss):
    graph = fit(kind(), loss=loss)
    expected = [("linear", "encoder"), ("linear", "decoder")]
    expected += [("cross_entropy", "criterion")] if loss else []
    assert [step for step in steps(graph) if step[0] not in ("input", "output")] == expected
    assert sum(op == "input" for op, _ in steps(graph)) == 1 + loss
    assert "linear" in sources(graph, "linear_1")


def test_work_between_submodules_is_reported():
    with pytest.warns(LayerscopeWarning, match="computes between its calls"):
        graph = fit(WithoutForward(torch.tanh))
    assert ("linear", "decoder") in steps(graph)
