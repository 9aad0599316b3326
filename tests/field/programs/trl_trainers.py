"""TRL's trainers teach a tiny Llama to count."""

import random

import trl
from datasets import Dataset
from transformers import LlamaConfig, LlamaForCausalLM

from tests.field.programs.hugging_face import (
    ARGUMENTS,
    WORDS,
    counting,
    starts,
    train,
    word_tokenizer,
)


def saved_model():
    """A folder, from which TRL loads both the model and its frozen reference."""
    tokenizer = word_tokenizer()
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        bos_token_id=None,
    )
    LlamaForCausalLM(config).save_pretrained("model")
    tokenizer.save_pretrained("model")
    return "model"


def sft(trial):
    """It accumulates batches with different numbers of tokens."""
    texts = [{"text": counting(start, random.randint(6, 16))} for start in starts()]
    args = trl.SFTConfig(**ARGUMENTS, learning_rate=3e-3, gradient_accumulation_steps=2)
    train(trial, trl.SFTTrainer(saved_model(), args, train_dataset=Dataset.from_list(texts)))


def dpo(trial):
    pairs = [
        {
            "prompt": counting(start, 4),
            "chosen": " " + counting(start + 4, 5),
            "rejected": " " + " ".join(random.choices(WORDS, k=5)),
        }
        for start in starts()
    ]
    args = trl.DPOConfig(**ARGUMENTS, learning_rate=1e-3)
    train(trial, trl.DPOTrainer(saved_model(), args=args, train_dataset=Dataset.from_list(pairs)))


def grpo(trial):
    """The loss is near zero by design, and its KL term grows as the policy learns."""

    def early_words(completions, **_):
        return [float(sum(word in WORDS[:7] for word in text.split())) for text in completions]

    prompts = Dataset.from_list([{"prompt": counting(start, 4)} for start in starts()])
    args = trl.GRPOConfig(
        **ARGUMENTS, learning_rate=1e-3, beta=0.04, num_generations=4, max_completion_length=6
    )
    train(trial, trl.GRPOTrainer(saved_model(), early_words, args, train_dataset=prompts))
