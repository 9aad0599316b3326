"""neuralforecast, which copies its models, with their callbacks, and makes the Trainer itself."""

from neuralforecast import NeuralForecast
from neuralforecast.models import NHITS
from neuralforecast.utils import AirPassengersDF

from layerscope.callbacks.lightning import defaults


def nhits(trial):
    """The series is in its own units, and an epoch is one step."""
    one_line = {"callbacks": defaults()} if trial.watched else {}
    model = NHITS(
        h=12,
        input_size=24,
        mlp_units=3 * [[64, 64]],
        max_steps=100,
        accelerator="cpu",
        enable_progress_bar=False,
        **one_line,
    )
    forecast = NeuralForecast([model], freq="ME")
    with trial.training(lambda: forecast.models[0].parameters()):
        forecast.fit(AirPassengersDF)
    trial.losses = [loss for _, loss in forecast.models[0].train_trajectories]
