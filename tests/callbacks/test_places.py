"""Where a Hugging Face Trainer's records go, and where they must not."""

from pathlib import Path

import pytest
import wandb
from huggingface_hub.utils import filter_repo_objects

import layerscope
from layerscope import LayerscopeWarning, probes
from layerscope.callbacks.transformers import LayerscopeCallback
from layerscope.monitor.destinations import Report
from tests.callbacks.test_transformers import gpt, trainer_of
from tests.support.wandb_runs import offline_run

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")


@pytest.mark.parametrize("reports", [[], [Report()]])
def test_push_to_hub_publishes_no_run_folder(reports, monkeypatch):
    published = []

    def upload_folder(*args, folder_path, ignore_patterns, **_):
        files = (path for path in Path(folder_path).rglob("*") if path.is_file())
        names = [path.relative_to(folder_path).as_posix() for path in files]
        published.extend(filter_repo_objects(names, ignore_patterns=ignore_patterns))

    monkeypatch.setattr("huggingface_hub.HfApi.upload_folder", upload_folder)
    monkeypatch.setattr("transformers.trainer.upload_folder", upload_folder, raising=False)  # 4.x
    for name in ("socket.getaddrinfo", "socket.socket.connect"):
        monkeypatch.setattr(name, lambda *args, **_: pytest.fail("the test must not go online"))
    callback = LayerscopeCallback([*probes.defaults(), *reports])
    trainer = trainer_of(callback, report_to=["tensorboard"])
    trainer.train()
    trainer.hub_model_id = "someone/model"
    monkeypatch.setattr(trainer, "create_model_card", lambda **_: None)  # it asks the Hub
    trainer.push_to_hub()

    assert list(Path("out").rglob("report.html")) == [Path("out/_layerscope/report.html")]
    assert "model.safetensors" in published
    assert not [name for name in published if "layerscope" in name]


def test_each_trial_of_a_search_has_its_own_folder():
    from transformers.trainer_utils import HPSearchBackend

    trainer = trainer_of(LayerscopeCallback())
    trainer.model_init, trainer.hp_search_backend = gpt, HPSearchBackend.WANDB
    rates = {}
    for rate in (0.5, 0.25):  # as the agent of a W&B sweep does
        with offline_run(str(rate)):
            rates[f"run-{wandb.run.id}"] = rate
            trainer.train(trial={"learning_rate": rate})

    folders = [report.parent for report in Path("out/_layerscope").rglob("report.html")]
    stored = {folder.name: layerscope.load_run(folder).scalars("steps/lr") for folder in folders}
    assert stored == {name: [(x, rate) for x in (1, 2, 3, 4)] for name, rate in rates.items()}


def test_starting_over_in_a_used_folder_warns():
    trainer_of(LayerscopeCallback()).train()
    with pytest.warns(LayerscopeWarning, match="starts over from step 1 .* attempt=1"):
        trainer_of(LayerscopeCallback(), max_steps=2).train()
    assert len(layerscope.load_run("out/_layerscope", attempt=1).scalars("steps/loss")) == 4
