"""Each example runs as a user would start it, for a shorter time, and leaves what it promises."""

import copy
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch

import layerscope
from tests.support.events import read_events
from tests.support.two_ranks import launch

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def assert_has_the_five(folder, net, steps):
    events = read_events(folder)
    assert events.steps(f"gradients/{net}stem.conv.weight") == steps
    assert events.steps(f"parameters/{net}head.bias") == steps
    assert events.steps("memory/rss") == steps
    assert len(events.images("erf/initial")) == len(events.images("erf/trained")) == 1
    assert any("stem/conv" in node.name for node in events.graph().node)


def test_the_demo(run):
    *_, command, _, report = run("with_lightning.py", "--epochs", "1").strip().splitlines()

    assert_has_the_five(command.split("--logdir ")[1], "net.", [0, 9, 19, 29, 39])
    assert Path(report.strip()).is_file()
    stored = layerscope.load_run(Path(report.strip()).parent)
    assert stored.findings() == []
    assert len(stored.scalars("accuracy/valid")) == 1


@pytest.mark.parametrize(
    ("name", "steps"),
    [("with_ignite.py", [1, 10, 20, 30, 40]), ("plain_loop.py", [0, 9, 19, 29, 39])],
)
def test_ignite_and_a_plain_loop(run, name, steps):
    assert_has_the_five(run(name, "--epochs", "1").split()[-1], "", steps)


def test_a_hydra_multirun(tmp_path):
    toggles = "+layerscope=[gradients,weights,erf,memory,graph]"
    sweep = ["--multirun", toggles, "epochs=1", "callbacks.gradients.bins=8,16"]
    printed = launch(tmp_path, EXAMPLES / "with_hydra.py", *sweep).stdout

    folders = [line.split()[-1] for line in printed.splitlines() if "--logdir" in line]
    for folder, bins in zip(folders, (8, 16), strict=True):
        assert_has_the_five(folder, "net.", [0])
        counts, _ = read_events(folder).histograms("gradients/net.head.weight")[0]
        assert len(counts) == bins


def test_hugging_faces_trainer(run):
    (file,) = Path(run("with_hugging_face.py", "--steps", "10").split()[-1]).rglob("*tfevents*")
    events = read_events(file.parent)
    assert events.steps("gradients/transformer.wte.weight") == [1, 10]
    assert events.steps("activations/transformer.h.0.mlp.act") == [1, 10]
    assert events.scalars("lr/0")[1] == pytest.approx(1e-3)


def test_lora_on_a_pretrained_model_gives_the_numbers_of_a_plain_loop(monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.syspath_prepend(EXAMPLES)
    example = runpy.run_path(str(EXAMPLES / "lora_fine_tuning.py"))
    try:
        model, data = example["prepare"]("distilbert/distilgpt2")
    except OSError as error:
        if os.getenv("CI"):
            raise
        pytest.skip(f"the model cannot be downloaded: {error}")
    for module in model.modules():  # the two loops would draw other masks
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    plain, rows = copy.deepcopy(model).train(), data[:8]
    # Nothing predicts a row's first token, yet the Trainer divides by a count that includes it.
    rows = [row | {"labels": row["labels"].index_fill(0, torch.tensor(0), -100)} for row in rows]
    example["train"](model, rows, steps=1)

    tokens = torch.stack([row["input_ids"] for row in rows])
    loss = plain(tokens, labels=tokens).loss
    loss.backward()
    stored = layerscope.load_run("runs/lora/_layerscope")
    assert stored.scalars("loss") == [(1, pytest.approx(loss.item(), rel=1e-5))]
    adapters = {name: p.grad for name, p in plain.named_parameters() if p.requires_grad}
    assert len(adapters) == 12
    for name, gradient in adapters.items():
        norm = pytest.approx(gradient.norm().item(), rel=1e-3)
        assert stored.scalars(f"gradient_norm/{name}") == [(1, norm)]


def test_the_planted_fault_is_found_as_the_readme_shows(run):
    finding = run("find_fault.py").split("\n", 1)[1]
    assert finding.startswith("not_in_optimizer in head")
    assert finding in (ROOT / "README.md").read_text(encoding="utf-8")


def test_a_fault_between_samples_has_its_step_its_layer_and_its_history(run):
    assert run("between_samples.py").startswith("loss_spike in layers.2.linear2.weight at step 133")
    (report,) = Path("runs").glob("*/layerscope/report.html")
    norms = dict(
        layerscope.load_run(report.parent).scalars("steps_weight_norm/layers.2.linear2.weight")
    )
    assert list(norms) == list(range(83, 144))
    assert norms[133] / norms[132] == pytest.approx(12, 0.01)


def test_the_denoiser(run):
    run("denoiser.py", "--epochs", "1", "--steps", "3")
    events = read_events("runs/denoiser")
    assert len(events.images("erf/initial")) == len(events.images("erf/trained")) == 1
