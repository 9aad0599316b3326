"""What the programs on Hugging Face's `Trainer` share."""

import random

from numpy.testing import assert_allclose
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from layerscope.callbacks.transformers import LayerscopeCallback

WORDS = [f"w{index}" for index in range(28)]
ARGUMENTS = {
    "output_dir": "output",
    "use_cpu": True,
    "bf16": False,
    "max_steps": 60,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
}


def word_tokenizer():
    special = {"pad_token": "[PAD]", "eos_token": "[EOS]", "unk_token": "[UNK]"}
    vocabulary = {word: index for index, word in enumerate([*special.values(), *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=words, model_input_names=["input_ids", "attention_mask"], **special
    )


def counting(start, length):
    return " ".join(WORDS[(start + index) % len(WORDS)] for index in range(length))


def starts(count=256):
    return [random.randrange(len(WORDS)) for _ in range(count)]


def train(trial, trainer):
    if trial.watched:
        trainer.add_callback(LayerscopeCallback())
    with trial.training(trainer.model.parameters):
        trainer.train()
    rows = [row for row in trainer.state.log_history if "loss" in row]
    trial.losses = [row["loss"] for row in rows]
    if not trial.watched:
        assert_allclose(trial.norms, [row["grad_norm"] for row in rows], rtol=1e-5)
