"""darts, whose Trainer has no logger, and whose models follow the series into float64."""

import numpy as np
from darts import TimeSeries
from darts.models import TCNModel
from pytorch_lightning import Callback

from layerscope.callbacks.lightning import defaults


def tcn(trial):
    trained = []  # darts builds its module inside `fit`

    class KeepLoss(Callback):
        def on_train_start(self, trainer, module):
            trained.append(module)

        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            trial.losses.append(trainer.callback_metrics["train_loss"].item())

    series = TimeSeries.from_values(np.sin(np.arange(340) / 4) + 0.1 * np.random.randn(340))
    one_line = defaults() if trial.watched else []
    model = TCNModel(
        input_chunk_length=16,
        output_chunk_length=4,
        num_filters=8,
        n_epochs=10,
        random_state=0,
        pl_trainer_kwargs={
            "callbacks": [KeepLoss(), *one_line],
            "accelerator": "cpu",
            "enable_progress_bar": False,
        },
    )
    with trial.training(lambda: trained[0].parameters()):
        model.fit(series)
