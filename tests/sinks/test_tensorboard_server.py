"""What a real TensorBoard serves, under each of its two loaders."""

import json
import re
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress

import psutil
import pytest
from tensorboard.data.server_ingester import NoDataServerError, get_server_binary
from torch.utils.tensorboard import SummaryWriter

from layerscope.records import Finding, Frame, HParams
from layerscope.sinks import TensorBoard
from tests.support.frames import sampled, small_graph


@contextmanager
def tensorboard(load_fast):
    command = [sys.executable, "-m", "tensorboard.main", "--logdir=logs", "--host=127.0.0.1"]
    command += ["--port=0", "--reload_interval=1", f"--load_fast={load_fast}"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:

        def served(path, is_complete):
            for _ in range(300):
                with suppress(urllib.error.HTTPError):
                    answer = opener.open(f"{address}/data/plugin/{path}").read().decode()
                    if is_complete(answer):
                        return answer
                time.sleep(0.1)
            pytest.fail(f"TensorBoard never served all of {path}")

        try:
            found = (re.search(r"http://127.0.0.1:\d+", line) for line in server.stderr)
            address = next(filter(None, found))[0]
            yield served
        finally:
            for process in [*psutil.Process(server.pid).children(), server]:
                process.kill()


@pytest.mark.parametrize("load_fast", ["true", "false"])
def test_a_live_run_is_served_whole(load_fast):
    if load_fast == "true":
        try:
            get_server_binary()
        except NoDataServerError:
            pytest.skip("TensorBoard has no Rust loader for this system")
    writer = SummaryWriter("logs/a")
    first, second = TensorBoard("logs/a"), TensorBoard(writer)
    first.write(Frame(0, (small_graph("critic"), Finding("dead", "fc", 0, "one"))))
    second.write(Frame(0, (small_graph("actor"), Finding("dead", "head", 0, "two"))))
    first.write(Frame(0, (HParams({"lr": 0.5}, {"accuracy": 0.25}),)))
    with writer, tensorboard(load_fast) as served:
        for step in range(2):
            first.write(sampled(step))
            writer.add_scalar("loss", 1.0, step)
            writer.flush()
            for tag in ("loss", "norm"):
                served(f"scalars/scalars?run=a&tag={tag}", lambda a, n=step: len(json.loads(a)) > n)
        graph = served("graphs/graph?run=a", bool)
        histograms = json.loads(served("histograms/histograms?run=a&tag=weights", bool))
        text = served("text/text?run=a&tag=diagnostics", bool)
        hparams = json.loads(served("hparams/experiment?request={}", bool))
    assert set(re.findall(r'name: "(\w+)/', graph)) == {"actor", "critic"}
    assert histograms[1][2] == [[i + 1, i + 2, int(i in (0, 7))] for i in range(8)]
    assert "0: one" in text
    assert "0: two" in text
    assert [column["name"] for column in hparams["hparamInfos"]] == ["lr"]
    assert [column["name"]["tag"] for column in hparams["metricInfos"]] == ["accuracy"]
