"""An MLflow server on this machine that fails or hangs, while training goes on."""

import gc
import http.server
import json
import random
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import pytest
import torch
from mlflow.exceptions import MlflowException

import layerscope
from layerscope import LayerscopeWarning, probes, sinks
from layerscope.errors import RecordsLost
from layerscope.records import Artifact, Frame, Position, Scalar
from layerscope.sinks import outbox


class Server(http.server.ThreadingHTTPServer):
    """It answers with the `statuses`, and then with 200. It hangs unless it `is_up`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.is_up, self.statuses, self.batches = threading.Event(), [], []
        self.is_up.set()
        self.uri = f"http://127.0.0.1:{self.server_port}"

    def sink(self):
        return sinks.MLflow("a" * 32, tracking_uri=self.uri)

    def steps(self, key="norm"):
        return [int(m["step"]) for batch in self.batches for m in batch if m["key"] == key]


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.is_up.wait()
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        if status == 200:
            self.server.batches.append(request["metrics"])
        body = b'{"error_code": "INVALID_PARAMETER_VALUE"}' if status == 400 else b"{}"
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setattr(outbox, "FIRST_PAUSE_SECONDS", 0.001)
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.is_up.set()
        server.shutdown()


def norm(step):
    return Frame(step, (Scalar("norm", 1.0),))


def train(model, monitor, steps):
    for _ in range(steps):
        model(torch.ones(2, 4)).sum().backward()
        monitor.step()
        monitor.flush()  # as at a checkpoint


def watch(model, sink):
    weights = probes.WeightStats(every_n_steps=1)
    return layerscope.watch(model, probes=weights, sinks=[sink, sinks.RunFolder(report=False)])


def test_training_ends_while_the_server_hangs_and_then_all_arrives_in_few_requests(server):
    server.is_up.clear()
    model = torch.nn.Linear(4, 1)
    with watch(model, server.sink()) as monitor:
        train(model, monitor, 20)
        assert not server.batches
        server.is_up.set()
    assert server.steps("parameter_norm/weight") == list(range(20))
    assert len(server.batches) <= 3


def test_closing_gives_up_counts_the_loss_and_frees_the_model(server, monkeypatch):
    monkeypatch.setattr(outbox, "PATIENCE_SECONDS", 0.05)
    server.is_up.clear()
    model = torch.nn.Linear(4, 1)
    monitor = watch(model, server.sink())
    train(model, monitor, 5)
    with pytest.warns(LayerscopeWarning, match="lost, of 5 steps from 0 to 4, .* reached MLflow"):
        monitor.close()
    references = weakref.ref(model), weakref.ref(monitor)
    del model, monitor
    gc.collect()
    assert [each() for each in references] == [None, None]


def test_a_full_queue_takes_no_more(server, monkeypatch):
    monkeypatch.setattr(outbox, "MOST_BYTES", 10 * outbox.bytes_of(norm(0)) - 1)
    server.is_up.clear()
    sink = server.sink()
    for step in range(10):
        sink.write(norm(step))
    for step in range(10, 13):
        with pytest.raises(BufferError, match="waiting to be sent"):
            sink.write(norm(step))
    server.is_up.set()
    with pytest.raises(RecordsLost, match=r"^3 records were lost, of 3 steps from 10 to 12"):
        sink.close()
    assert server.steps() == list(range(10))


def test_the_pauses_double_and_nothing_is_lost_to_a_short_outage(server, monkeypatch):
    sink, pauses = server.sink(), []
    monkeypatch.setattr(sink._outbox._is_awaited, "wait", pauses.append)
    server.statuses = [503, 429, 500]
    sink.write(norm(0))
    sink.close()
    assert pauses == [0.001, 0.002, 0.004]
    assert server.steps() == [0]


@pytest.mark.parametrize("statuses", [[400], [500] * 5])
def test_what_the_server_never_takes_does_not_block_the_rest(server, statuses):
    sink, server.statuses = server.sink(), list(statuses)
    sink.write(norm(0))
    sink.flush()
    with pytest.raises(MlflowException):
        sink.write(norm(1))
    with pytest.raises(RecordsLost, match=r"^1 record was lost, of step 0"):
        sink.close()
    assert server.steps() == [1]


def test_mlflows_own_retries_leave_the_global_generator_alone(server, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    monkeypatch.delenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", raising=False)
    sink, server.statuses, state = server.sink(), [503] * 3, random.getstate()
    sink.write(norm(0))
    sink.close()
    assert (server.steps(), random.getstate()) == ([0], state)


def test_an_artifact_is_copied_before_it_waits_and_the_copy_is_deleted():
    is_up, seen = threading.Event(), []

    def send(frames):
        is_up.wait()
        seen.extend((each.path, each.path.read_text()) for each in frames[0].records)

    queue, file = outbox.Outbox("there", lambda error: False), Path("a.txt")
    file.write_text("first")
    queue.put(send, Frame(0, (Artifact("a", file),)))
    file.write_text("second")
    is_up.set()
    queue.settle()
    assert [(path.name, path.exists(), text) for path, text in seen] == [("a.txt", False, "first")]


def test_a_sink_that_is_never_closed_sends_its_last_records_at_exit(server):
    code = f"""if True:
        from layerscope import records, sinks
        sinks.MLflow("a" * 32, tracking_uri={server.uri!r}).write(
            records.Frame(3, (records.Scalar("norm", 1.0),))
        )
    """
    subprocess.run([sys.executable, "-c", code], check=True)
    assert server.steps() == [3]


def test_the_thread_ends_with_the_sink(server):
    sink, before = server.sink(), set(threading.enumerate())
    sink.begin(Position())
    sink.write(norm(0))
    (thread,) = [t for t in set(threading.enumerate()) - before if t.name == "layerscope-send"]
    sink.close()
    thread.join(60)
    assert not thread.is_alive()
