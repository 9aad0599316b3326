"""MLflow's logger, Lightning Fabric, and a run that adds no warning to anyone's."""

import warnings

import lightning
import pytest
from lightning.pytorch.loggers import MLFlowLogger

import layerscope
from layerscope import probes
from tests.support.events import read_events
from tests.support.loops import FRONTS, Recipe, cnn_recipe, reference, train
from tests.support.memory_sink import MemorySink
from tests.support.oracle import assert_gradients, assert_weights, sampled


def test_mlflow_gets_scalars_and_the_rest_goes_to_tensorboard_files(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    logger = MLFlowLogger(save_dir=str(tmp_path / "mlruns"), tracking_uri=None)

    sink = train("lightning", cnn_recipe(), lambda p: p.defaults(3), logger).sink

    history = logger.experiment.get_metric_history(logger.run_id, "gradient_norm/total")
    assert {entry.step: entry.value for entry in history} == sink.scalars("gradient_norm/total")
    assert read_events(tmp_path / "runs").steps("gradients/0.weight") == [0, 2, 5]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_fabric_through_watch(precision):
    recipe, sink = cnn_recipe(bf16=precision != "32-true"), MemorySink()
    model, optimizer, _, data = recipe.build()
    fabric = lightning.Fabric(accelerator="cpu", precision=precision)
    model, optimizer = fabric.setup(model, optimizer)

    with layerscope.watch(model, optimizer, probes.defaults(2, erf=True), [sink]) as monitor:
        for batch in data:
            fabric.backward(Recipe().loss(model, batch))
            optimizer.step()
            optimizer.zero_grad()
            monitor.step()

    truths = sampled("watch", reference(recipe).truths, 2)
    assert_gradients(sink, truths)
    assert_weights(sink, truths)
    assert {"erf/initial", "graph", "activations/0"} <= sink.tags()


@pytest.mark.parametrize("front", FRONTS)
def test_the_defaults_add_no_warning(front):
    def warnings_of(make_probes):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train(front, cnn_recipe(epochs=2), make_probes)
        return {str(each.message) for each in caught if each.category is not ResourceWarning}

    assert warnings_of(lambda namespace: namespace.defaults(2)) - warnings_of(None) == set()
