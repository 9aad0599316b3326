"""sentence-transformers: the loss is a module of its own, which calls the model twice a batch."""

from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import BertConfig, BertModel

from tests.field.programs.hugging_face import ARGUMENTS, counting, starts, train, word_tokenizer


def ranking(trial):
    tokenizer = word_tokenizer()
    config = BertConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    BertModel(config).save_pretrained("model")
    tokenizer.save_pretrained("model")
    model = SentenceTransformer("model", device="cpu")
    pairs = [{"anchor": counting(at, 5), "positive": counting(at + 3, 5)} for at in starts()]
    trainer = SentenceTransformerTrainer(
        model,
        SentenceTransformerTrainingArguments(**ARGUMENTS, learning_rate=1e-3),
        train_dataset=Dataset.from_list(pairs),
        loss=MultipleNegativesRankingLoss(model),
    )
    train(trial, trainer)
