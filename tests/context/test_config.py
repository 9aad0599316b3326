from argparse import Namespace
from dataclasses import dataclass, field
from pathlib import PurePosixPath

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from layerscope.context.config import flatten

NESTED = {"lr": 0.1, "net": {"sizes": [1, 2], "bias": None}, "loggers": [{"token": "abc"}]}


@dataclass
class Settings:
    lr: float = 0.1
    net: dict = field(default_factory=lambda: NESTED["net"])
    loggers: list = field(default_factory=lambda: NESTED["loggers"])


@pytest.mark.parametrize(
    "config", [NESTED, Namespace(**NESTED), Settings(), OmegaConf.create(NESTED)]
)
def test_each_kind_of_config_gives_the_same_values(config):
    expected = {"lr": 0.1, "net.sizes": "[1, 2]", "net.bias": "None", "loggers.0.token": "***"}
    assert flatten("config", config) == expected


def test_objects_become_plain():
    config = {
        "a": np.float32(2),
        "b": torch.nn.ReLU(),
        "c": PurePosixPath("x/y"),
        "d": torch.nn.GELU,
    }
    assert flatten("config", config) == {"a": 2.0, "b": "ReLU", "c": "x/y", "d": "GELU"}


@pytest.mark.parametrize(
    "config",
    [
        *({key: "hunter22"} for key in ("password", "WANDB_API_KEY", "hfToken", "openai-key")),
        {"db_pass": "hunter22"},
        {"credentials": {"github": ["hunter22"]}},
        {"url": "postgresql://me:hunter22@db/runs"},
        {"url": "https://example.org/data?token=hunter22&page=1"},
        {"command": ["train.py", "--api-key", "hunter22"]},
        {"command": "train.py --password=hunter22"},
        {"client": PurePosixPath("Client(secret='hunter22')")},
        {"secret": "hunter22", "copy": "x-hunter22"},
        OmegaConf.create({"db": {"password": "hunter22"}, "alias": "${db.password}"}),
        OmegaConf.create({"innocent": ["${oc.env:HIDDEN}"]}),
    ],
)
def test_secrets_are_masked(config, monkeypatch):
    monkeypatch.setenv("HIDDEN", "hunter22")
    shown = flatten("config", config)
    assert shown
    assert "hunter22" not in str(shown)


def test_innocent_keys_are_not_masked():
    config = {
        "tokenizer": "gpt2",
        "max_tokens": 5,
        "pad_token": "<pad>",
        "eos_token_id": 2,
        "input_key": "image",
        "keypoints": 17,
        "author": "Ada",
        "use_auth_token": True,
        "bypass": "yes",
        "url": "https://example.org/a?page=1",
    }
    assert flatten("config", config) == config


def test_interpolations_are_resolved_where_they_can_be():
    config = OmegaConf.create({"a": 1, "b": {"c": "${a}", "d": "???", "e": "${nowhere}"}})
    assert flatten("config", config) == {"a": 1, "b.c": 1, "b.d": "???", "b.e": "${nowhere}"}
