import json
import sys
import zipfile
from argparse import Namespace
from collections import OrderedDict
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint as IgniteCheckpoint
from ignite.handlers import DiskSaver
from omegaconf import OmegaConf
from safetensors.torch import save_file, save_model
from torch import nn

from layerscope import load_run
from layerscope.cli import main
from layerscope.cli.inspect.checkpoints import Checkpoint
from layerscope.errors import LayerscopeWarning
from tests.support.inspected import Tokens, classifier, stack
from tests.support.releases import loads_old_format, needs_torchscript


class Lit(lightning.LightningModule):
    def __init__(self, width=4):
        super().__init__()
        self.save_hyperparameters()
        self.net = classifier(width)
        self.criterion = nn.CrossEntropyLoss(torch.ones(2))

    def training_step(self, batch):
        return self.criterion(self.net(batch), torch.tensor([0, 1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class TouchesAFile:
    def __reduce__(self):
        return open, ("touched", "w")


def loaded(path, model, key=None, allow_mismatch=False):
    Checkpoint(Path(path), key, allow_mismatch).load_into(model)
    return model


def assert_same(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def named(**modules):
    return nn.Sequential(OrderedDict(modules))


@pytest.mark.parametrize("around", [None, "state_dict", "anything"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "model._orig_mod.module.", "a.b."])
def test_prefixes_and_containers_are_seen_through(around, prefix):
    trained = classifier()
    state = {prefix + key: value for key, value in trained.state_dict().items()}
    torch.save({around: state, "epoch": 3, "best": torch.ones(())} if around else state, "w.pt")
    assert_same(loaded("w.pt", classifier()), trained)


def test_wrappers_inside_the_model_and_around_it():
    trained = named(body=classifier(), head=nn.Linear(2, 2))
    torch.save(named(body=nn.DataParallel(trained.body), head=trained.head).state_dict(), "w.pt")
    assert_same(loaded("w.pt", named(body=classifier(), head=nn.Linear(2, 2))), trained)
    torch.save(trained.body.state_dict(), "w.pt")
    assert_same(loaded("w.pt", named(net=classifier())).net, trained.body)


def test_the_old_format_is_read_where_torch_reads_it_and_is_named_elsewhere():
    trained = classifier()
    torch.save(trained.state_dict(), "w.pt", _use_new_zipfile_serialization=False)
    if loads_old_format():
        assert_same(loaded("w.pt", classifier()), trained)
    else:
        with pytest.raises(ValueError, match=r"torch's old format.*torch\.save it again"):
            loaded("w.pt", classifier())


def test_a_torch_without_torchscript_is_not_told_to_load_it(monkeypatch):
    monkeypatch.delattr(torch.jit, "load", raising=False)
    with zipfile.ZipFile("w.pt", "w") as archive:
        archive.writestr("model/constants.pkl", b"")
    with pytest.raises(ValueError, match="TorchScript archive, which this torch cannot load"):
        loaded("w.pt", stack())


def test_a_lightning_checkpoint_fits_the_module_and_its_network():
    trained = Lit(width=6)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = lightning.Trainer(max_steps=1, accelerator="cpu", **quiet)
    trainer.fit(trained, torch.utils.data.DataLoader(torch.rand(2, 3, 8, 8), batch_size=2))
    trainer.save_checkpoint("last.ckpt")
    assert_same(loaded("last.ckpt", classifier(6)), trained.net)
    line = f"inspect --model {__name__}:Lit --weights last.ckpt --input-shape 1,3,8,8 --out out"
    assert main(line.split()) == 0
    run = load_run("out")
    assert run.scalars("parameter_norm/net.0.weight")[0][1] == pytest.approx(
        trained.net[0].weight.norm().item()
    )
    assert run.scalars("erf/support_x") == [(0, 3), (1, 3)]


@pytest.mark.parametrize("alone", [True, False])
def test_an_ignite_checkpoint(alone):
    trained, engine = classifier(), Engine(lambda *_: None)
    others = {"critic": stack(), "trainer": engine, "sgd": torch.optim.SGD(trained.parameters())}
    saver = IgniteCheckpoint(
        {"generator": trained, **({} if alone else others)}, DiskSaver("saved")
    )
    engine.add_event_handler(Events.COMPLETED, saver)
    engine.run([0])
    assert_same(loaded(saver.last_checkpoint, classifier()), trained)


def test_safetensors_with_tied_weights_and_in_shards():
    trained = Tokens()
    save_model(trained, "w.safetensors")
    assert_same(loaded("w.safetensors", Tokens()), trained)
    shards = {key: f"{key}.safetensors" for key in trained.state_dict()}
    for key, name in shards.items():
        save_file({key: trained.state_dict()[key]}, name)
    Path("w.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_same(loaded("w.safetensors.index.json", Tokens()), trained)


def test_transformers_translates_the_names_that_it_publishes():
    from transformers import ViTConfig, ViTModel

    def vit(layers):
        sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
        return ViTModel(ViTConfig(num_hidden_layers=layers, num_attention_heads=2, **sizes))

    trained = vit(2)
    trained.save_pretrained("published")
    assert_same(loaded("published/model.safetensors", vit(2)), trained)
    with pytest.raises(ValueError, match="16 missing from the file"):
        loaded("published/model.safetensors", vit(3))
    with pytest.raises(ValueError, match="16 not in the model"):
        loaded("published/model.safetensors", vit(1))


def test_missing_safetensors_gives_the_install_command(monkeypatch):
    save_model(stack(), "w.safetensors")
    monkeypatch.delitem(sys.modules, "safetensors.torch")
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ImportError, match=r'needs safetensors.*pip install "\.\[inspect\]"'):
        loaded("w.safetensors", stack())


def test_two_sets_that_fit_are_never_chosen_between_in_silence():
    first, second = stack(), stack()
    torch.save({"student": first.state_dict(), "teacher": second.state_dict()}, "w.pt")
    with pytest.raises(ValueError, match=r"student, teacher\. Pick one with --weights-key"):
        loaded("w.pt", stack())
    assert_same(loaded("w.pt", stack(), "teacher"), second)
    with pytest.raises(ValueError, match=r"has no ema\. It has student, teacher"):
        loaded("w.pt", stack(), "ema")
    torch.save({"state_dict": named(ema=first, model=second).state_dict()}, "w.pt")
    with pytest.warns(LayerscopeWarning, match=r"also holds state_dict\.ema"):
        assert_same(loaded("w.pt", stack()), second)
    assert_same(loaded("w.pt", stack(), "ema"), first)
    torch.save(first.state_dict(), "w.pt")
    with pytest.raises(ValueError, match="several parts of the model equally: left, right"):
        loaded("w.pt", named(left=stack(), right=stack()))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: stack(4), r"1 missing from the file \(3\.weight\)"),
        (lambda: stack(2), r"1 not in the model \(2\.weight\)"),
        (lambda: stack(width=2), r"0\.weight is \(1, 1, 3, 3\) in the file and \(2, 2, 3, 3\)"),
        (Tokens, r"the file has 0\.weight, .* the model has embedding\.weight"),
    ],
)
def test_mismatched_keys_are_named(make, cause):
    torch.save(stack().state_dict(), "w.pt")
    with pytest.raises(ValueError, match=cause):
        loaded("w.pt", make())


def test_a_part_of_the_file_is_not_taken_for_the_whole_in_silence():
    torch.save(named(encoder=stack(), decoder=classifier()).state_dict(), "w.pt")
    line = Checkpoint(Path("w.pt"), None, False).load_into(stack())
    assert line == "Loaded 3 tensors from w.pt, under encoder"


def test_allow_mismatch_loads_what_fits():
    trained, model = stack(), stack(4)
    last = model[3].weight.clone()
    torch.save(trained.state_dict(), "w.pt")
    with pytest.warns(LayerscopeWarning, match=r"1 missing from the file \(3\.weight\)"):
        loaded("w.pt", model, allow_mismatch=True)
    assert_same(model[:3], trained)
    assert torch.equal(model[3].weight, last)


def test_objects_beside_the_weights_are_passed_over_and_never_run():
    trained = stack()
    extras = [TouchesAFile(), Namespace(a=1), OmegaConf.create({"a": {"b": [1]}}), np.float64(1)]
    torch.save({"model": trained.state_dict(), "extras": extras, "rng": np.arange(3)}, "w.pt")
    assert_same(loaded("w.pt", stack()), trained)
    assert not Path("touched").exists()


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.write_text("version https://git-lfs\noid"), "git lfs pull"),
        (lambda path: path.write_text("<html>Not found</html>"), "not from torch.save"),
        (lambda path: path.write_bytes(Path("whole.pt").read_bytes()[:500]), "damaged"),
        (lambda path: torch.save(torch.ones(3), path), "no state dict"),
        (lambda path: torch.save(stack(), path), r"torch\.save\(model\.state_dict\(\), path\)"),
        pytest.param(
            lambda path: torch.jit.script(stack()).save(str(path)),
            "--model torch.jit:load",
            marks=needs_torchscript,
        ),
        (
            lambda path: torch.save(TouchesAFile(), path, _use_new_zipfile_serialization=False),
            "which weights_only=True does not load" if loads_old_format() else "old format",
        ),
    ],
)
def test_a_file_that_holds_no_weights_says_what_it_is(write, cause):
    torch.save(stack().state_dict(), "whole.pt")
    write(Path("w.pt"))
    with pytest.raises(ValueError, match=cause):
        loaded("w.pt", stack())
    assert not Path("touched").exists()
