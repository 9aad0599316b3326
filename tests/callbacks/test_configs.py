"""Hydra's config group, and LightningCLI."""

import inspect
import os
import subprocess
import sys
from importlib.metadata import version
from importlib.resources import files

import lightning.pytorch as pl
import pytest
import yaml
from hydra import compose, initialize_config_dir
from hydra.errors import ConfigCompositionException, InstantiationException
from hydra.utils import instantiate
from lightning.pytorch.cli import LightningCLI
from omegaconf import OmegaConf

from layerscope.callbacks import lightning
from tests.support.loops import FRONTS, QUIET, cnn_recipe, train

CLASSES = {
    "gradients": "GradientHistograms",
    "weights": "WeightStats",
    "erf": "EffectiveReceptiveField",
    "memory": "MemoryUsage",
    "graph": "ModelGraph",
    "activations": "ActivationStats",
    "optimizer": "OptimizerStats",
    "steps": "StepRecorder",
    "attention": "AttentionStats",
    "routers": "RouterStats",
    "samples": "Samples",
    "run_info": "RunInfo",
    "diagnostics": "Diagnostics",
    "report": "Report",
}
FIVE = "+layerscope=[gradients,weights,erf,memory,graph]"


@pytest.fixture
def project(tmp_path):
    """Shaped like lightning-hydra-template: a `callbacks` group with a default of its own."""
    folder = tmp_path / "configs"
    (folder / "callbacks").mkdir(parents=True)
    (folder / "bare.yaml").write_text("lr: 0.1\n")
    (folder / "train.yaml").write_text("defaults:\n  - _self_\n  - callbacks: default\n")
    (folder / "callbacks" / "default.yaml").write_text(
        "timer:\n  _target_: lightning.pytorch.callbacks.Timer\n"
    )

    def load(*overrides, name="train"):
        with initialize_config_dir(str(folder), version_base="1.3"):
            return compose(name, list(overrides))

    return load


def options_of(probe):
    return {name: getattr(probe, name) for name in inspect.signature(type(probe)).parameters}


def test_there_is_a_config_for_every_callback():
    group = files("layerscope.conf") / "layerscope"
    assert {entry.name for entry in group.iterdir()} == {f"{n}.yaml" for n in [*CLASSES, "default"]}
    assert set(CLASSES.values()) == set(lightning.__all__) - {"ProbeCallback", "defaults"}


@pytest.mark.parametrize("name", CLASSES)
def test_a_config_lists_every_option_at_its_default(project, name):
    kind = getattr(lightning, CLASSES[name])
    entry = project(f"+layerscope={name}", name="bare").callbacks[name]

    assert set(entry) == {"_target_", *inspect.signature(kind).parameters}
    assert type(instantiate(entry)) is kind
    assert options_of(instantiate(entry)) == options_of(kind())


def test_the_default_bundle_is_defaults(project):
    made = instantiate(project("+layerscope=default", name="bare").callbacks).values()
    expected = lightning.defaults()
    assert [(type(p), options_of(p)) for p in made] == [(type(p), options_of(p)) for p in expected]


def test_the_receptive_field_is_one_word_away(project):
    usual, more = (project(f"+layerscope={x}", name="bare") for x in ("default", "[default,erf]"))
    assert set(more.callbacks) - set(usual.callbacks) == {"erf"}


def test_toggles_add_to_the_users_callbacks_and_can_be_tuned(project):
    config = project(
        FIVE,
        "callbacks.gradients.every_n_steps=10",
        "callbacks.gradients.include=[head,stem]",
        "callbacks.erf.enabled=false",
        "~callbacks.memory",
    )
    made = {name: instantiate(entry) for name, entry in config.callbacks.items()}

    assert set(made) == {"timer", "gradients", "weights", "erf", "graph"}
    assert (made["gradients"].every_n_steps, made["gradients"].include) == (10, ("head", "stem"))
    assert not made["erf"].enabled
    assert all(isinstance(callback, pl.Callback) for callback in made.values())
    assert not any(map(OmegaConf.is_config, options_of(made["gradients"]).values()))


def test_a_misspelt_option_names_itself(project):
    with pytest.raises(ConfigCompositionException, match="evry_n_steps"):
        project(FIVE, "callbacks.gradients.evry_n_steps=1")
    with pytest.raises(InstantiationException, match="evry_n_steps"):
        instantiate(project(FIVE, "+callbacks.gradients.evry_n_steps=1").callbacks)


@pytest.mark.parametrize("front", FRONTS)
def test_the_same_toggles_work_in_every_front_end(project, front):
    config = project(FIVE, "callbacks.weights.enabled=false", name="bare")
    made = instantiate(config.callbacks)
    probes = list(made.values()) if front == "lightning" else made

    tags = train(front, cnn_recipe(), lambda _: probes).sink.tags()
    assert {"gradients/0.weight", "erf/trained", "memory/rss", "graph"} <= tags
    assert "parameters/0.weight" not in tags


def test_other_hydra_applications_do_not_pay_for_torch(tmp_path):
    (tmp_path / "app.py").write_text("""
import sys, hydra

@hydra.main(version_base="1.3")
def main(config):
    print(list(config.callbacks), "layerscope" in sys.modules, "torch" in sys.modules)

main()
""")
    command = [sys.executable, "app.py", "+layerscope=memory"]
    assert subprocess.check_output(command, text=True).strip() == "['memory'] True False"


def cli(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    defaults = {**QUIET, "logger": False}
    return LightningCLI(
        pl.LightningModule, args=list(arguments), run=False, trainer_defaults=defaults
    )


@pytest.mark.parametrize("name", CLASSES.values())
def test_lightning_cli_takes_yaml_and_flags_and_has_help(monkeypatch, capsys, name):
    kind, path = getattr(lightning, name), f"layerscope.callbacks.lightning.{name}"
    options = {**options_of(kind()), "prefix": "yaml"}
    with open("config.yaml", "w") as file:
        yaml.safe_dump(
            {"trainer": {"callbacks": [{"class_path": path, "init_args": options}]}}, file
        )

    flags = [f"--trainer.callbacks+={path}", "--trainer.callbacks.prefix=flag"]
    callbacks = cli(monkeypatch, "--config=config.yaml", *flags).trainer.callbacks
    assert [c.prefix for c in callbacks if isinstance(c, kind)] == ["yaml", "flag"]

    monkeypatch.setitem(os.environ, "COLUMNS", "200")
    with pytest.raises(SystemExit):
        cli(monkeypatch, f"--trainer.callbacks.help={path}")
    shown = capsys.readouterr().out
    assert all(f".{option}" in shown for option in options)
    if not version("jsonargparse").startswith("4.27."):  # which reads no base class's docstring
        assert "False switches the probe off" in shown
