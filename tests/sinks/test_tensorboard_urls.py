"""The TensorBoard sink on a store that, like Google's, cannot append to an object."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.summary.writer import event_file_writer
from torch.utils.tensorboard import SummaryWriter

from layerscope.errors import RecordsLost
from layerscope.records import Position
from layerscope.sinks import TensorBoard, outbox
from layerscope.sinks.tensorboard import uploads
from tests.support.frames import sampled

URL = "bucket://logs"


class Bucket(MemoryFileSystem):
    protocol = "bucket"
    cachable = False
    is_down = False

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("bucket://"))

    def _open(self, path, mode="rb", **options):
        if self.is_down:
            raise ConnectionError("The store is down")
        return super()._open(path, mode.replace("a", "w"), **options)


@pytest.fixture(autouse=True)
def _empty_bucket(monkeypatch):
    fsspec.register_implementation("bucket", Bucket, clobber=True)
    monkeypatch.setattr(Bucket, "store", {})
    monkeypatch.setattr(Bucket, "pseudo_dirs", [""])
    # Files of one second are read in the order of their numbers as text, and "10" precedes "9".
    monkeypatch.setattr(event_file_writer, "_global_uid", event_file_writer.AtomicCounter(0))


def steps(tag, loader=None):
    loader = (loader or EventAccumulator(URL, {"tensors": 0})).Reload()
    return [event.step for event in loader.Tensors(tag)]


@pytest.mark.parametrize("part_bytes", [uploads.PART_BYTES, 1000])
def test_every_event_survives_and_can_be_followed(part_bytes, monkeypatch):
    monkeypatch.setattr(uploads, "PART_BYTES", part_bytes)
    sink, loader = TensorBoard(URL), EventAccumulator(URL, {"tensors": 0})
    for step in range(30):
        sink.write(sampled(step))
        if step % 7 == 0:
            sink.flush()
            assert steps("norm", loader) == list(range(step + 1))
    sink.close()
    assert steps("norm") == steps("weights") == list(range(30))
    assert max(file.size for file in Bucket.store.values()) < part_bytes + 500


@pytest.mark.parametrize("given", ["writer", "folder"])
def test_the_owners_events_survive_too(given):
    with SummaryWriter(URL) as writer:
        writer.add_scalar("loss", 1.0, 0)
        sink = TensorBoard(writer if given == "writer" else URL)
        for step in (1, 2):
            sink.write(sampled(step))
            sink.flush()
            writer.add_scalar("loss", 1.0, step)
        sink.close()
        writer.add_scalar("loss", 1.0, 3)
    assert (steps("loss"), steps("norm")) == ([0, 1, 2, 3], [1, 2])


def test_a_failed_upload_is_made_up_for(monkeypatch):
    monkeypatch.setattr(outbox, "FIRST_PAUSE_SECONDS", 0.001)
    sink = TensorBoard(URL)
    sink.write(sampled(0))
    sink.flush()
    with monkeypatch.context() as patch:
        patch.setattr(Bucket, "is_down", True)
        sink.write(sampled(1))
        sink.flush()
    with pytest.raises(ConnectionError):
        sink.write(sampled(2))
    with pytest.raises(RecordsLost, match="The store is down"):
        sink.close()
    assert steps("norm") == [0, 1, 2]


def test_training_never_touches_the_store(monkeypatch):
    threads, opened = set(), Bucket._open

    def noted(*args, **options):
        threads.add(threading.current_thread())
        return opened(*args, **options)

    monkeypatch.setattr(Bucket, "_open", noted)
    sink = TensorBoard(URL)
    sink.begin(Position(2))
    for step in (2, 3):
        sink.write(sampled(step))
        sink.flush()
    sink.close()
    assert threads
    assert threading.current_thread() not in threads
    assert steps("norm") == [2, 3]


def test_a_resume():
    for start, stop in [(0, 9), (4, 6)]:
        sink = TensorBoard(URL)
        sink.begin(Position(start))
        for step in range(start, stop):
            sink.write(sampled(step))
        sink.close()
    assert steps("norm") == list(range(6))


def test_a_writer_that_is_never_closed_is_uploaded_at_exit():
    code = """if True:
        import atexit, fsspec
        from layerscope.compat.tensorboard import thread_of
        from tests.sinks.test_tensorboard_urls import *
        fsspec.register_implementation("bucket", Bucket)
        atexit.register(lambda: print(steps("loss")))
        writer = SummaryWriter(URL)
        sink = TensorBoard(writer)
        sink.write(sampled(0))
        sink.flush()
        writer.add_scalar("loss", 1.0, 7)
        thread_of(writer)._queue.join()
    """
    path = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    environment = {**os.environ, "PYTHONPATH": path}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment).strip() == b"[7]"
