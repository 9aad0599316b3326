"""No secret in text from the user's program reaches a warning or a sink."""

from pathlib import Path

import pytest
import torch
from torch import nn

import layerscope
from layerscope import probes, sinks
from layerscope.errors import describe
from tests.support.graphs import Function

SECRET = "hunter2hunter2"
TOKEN = "hf_" + "QwErTyUiOp" * 4


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"403 for https://me:{SECRET}@data.invalid/7", "403 for https://***@data.invalid/7"),
        (f"bad login (password={SECRET})", "bad login (password=***)"),
        (f"{TOKEN} has expired", "*** has expired"),
        (f"/7.tar?X-Amz-Signature={SECRET}&part=2", "/7.tar?X-Amz-Signature=***&part=2"),
        (f"/7.tar?sv=1&sig={SECRET}", "/7.tar?sv=1&sig=***"),
        ("size mismatch: got 3, max_tokens=512", "size mismatch: got 3, max_tokens=512"),
    ],
)
def test_an_exception_keeps_all_but_its_secret(text, expected):
    assert describe(OSError(text)) == f"OSError: {expected}"


def test_a_missing_key_is_no_secret():
    assert describe(KeyError("image")) == "KeyError: 'image'"


class Remote(nn.Linear):
    def extra_repr(self):
        return f"api_key={SECRET}, noise={torch.randn(())}"


class Failing(probes.StepProbe):
    def measure(self, step):
        raise OSError(f"token={SECRET}")


def test_nothing_that_is_written_or_said_holds_a_secret():
    inner = nn.Sequential(Remote(2, 2), nn.Upsample(scale_factor=1.0, mode=f"secret={SECRET}"))
    model = Function(lambda m, x: m.inner[0](x), inner=inner)
    optimizer, state = torch.optim.SGD(model.parameters(), 0.1), torch.get_rng_state()
    chosen = [*probes.defaults(run_info={"config": {"db": {"password": SECRET}}}), Failing()]

    def train():
        outputs = [sinks.RunFolder("run"), sinks.TensorBoard("board")]
        with layerscope.watch(model, optimizer, chosen, outputs) as monitor:
            model(torch.ones(1, 2)).sum().backward()
            optimizer.step()
            monitor.step()
            raise OSError(f"https://me:{SECRET}@data.invalid")

    with pytest.warns(layerscope.LayerscopeWarning) as said, pytest.raises(OSError, match=SECRET):
        train()
    assert "token=***" in str([str(each.message) for each in said])
    assert [each for each in said if SECRET in str(each.message)] == []
    run = layerscope.load_run("run")
    assert "api_key=***" in run.records("run/model")[0][1].text
    assert "secret=***" in run.records("graph")[0][1].layers[-1].description
    assert "https://***@data.invalid" in str(run.notes())
    assert [p for p in Path().rglob("*") if p.is_file() and SECRET.encode() in p.read_bytes()] == []
    assert torch.equal(torch.get_rng_state(), state)
