"""skorch, which gives the optimizer a closure, and validates after each epoch."""

import torch
from sklearn.datasets import load_digits
from skorch import NeuralNetClassifier
from skorch.callbacks import GradientNormClipping
from torch import nn

import layerscope


def skorch_classifier(trial):
    """skorch's default loss wants probabilities, so the model rightly ends in a softmax."""
    images, labels = load_digits(return_X_y=True)
    model = nn.Sequential(
        nn.Linear(64, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 10), nn.Softmax(dim=-1)
    )
    net = NeuralNetClassifier(
        model,
        optimizer=torch.optim.Adam,
        max_epochs=9,
        iterator_train__shuffle=True,
        callbacks=[GradientNormClipping(0.3)],
        verbose=0,
    )
    if trial.watched:
        layerscope.watch(model)
    with trial.training(model.parameters):
        net.fit((images / 16).astype("float32"), labels)
    batches = (batch for epoch in net.history for batch in epoch["batches"])
    trial.losses = [batch["train_loss"] for batch in batches if "train_loss" in batch]
