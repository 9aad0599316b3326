"""The TensorBoard sink beside other people's writers, and when the disk fails."""

import shutil
import signal
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import fsspec
import pytest
import tensorboardX
from ignite.handlers import TensorboardLogger
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from layerscope.records import Artifact, Frame, Text
from layerscope.sinks import TensorBoard
from tests.support.events import read_events
from tests.support.frames import sampled

each_writer = pytest.mark.parametrize("open_writer", [SummaryWriter, tensorboardX.SummaryWriter])


def followed(loader, tag, expected):
    """The steps that the Python loader has, once tensorboardX's thread has had time to write."""
    for _ in range(200):
        loader.Reload()
        steps = (
            [event.step for event in loader.Tensors(tag)] if tag in loader.tensors_by_tag else []
        )
        if steps == expected:
            break
        time.sleep(0.01)
    return steps


@each_writer
def test_a_writer_from_an_earlier_working_directory_is_not_shared(open_writer, monkeypatch):
    with open_writer("logs"):
        Path("later").mkdir()
        monkeypatch.chdir("later")
        sink = TensorBoard("logs")
        sink.write(sampled(0))
        sink.close()
        assert list(read_events("logs").scalars("norm")) == [0]
        monkeypatch.chdir("..")
    assert "norm" not in read_events("logs").tags()


@each_writer
@pytest.mark.parametrize("given", ["writer", "folder"])
def test_both_sides_keep_updating_in_one_file(open_writer, given):
    with open_writer("logs", flush_secs=0.02) as writer:
        sink = TensorBoard(writer if given == "writer" else "logs")
        loader = EventAccumulator("logs")
        for step in range(3):
            sink.write(sampled(step))
            writer.add_scalar("loss", 1.0, step)
            so_far = list(range(step + 1))
            assert followed(loader, "loss", so_far) == followed(loader, "norm", so_far) == so_far
        sink.close()
        assert writer.file_writer is not None
    assert len(read_events("logs").files) == 1


def test_the_sink_moves_to_a_writer_that_is_opened_later():
    sink = TensorBoard("logs")
    sink.write(sampled(0))
    with SummaryWriter("logs") as writer:
        writer.add_scalar("loss", 1.0, 1)
        writer.flush()
        loader = EventAccumulator("logs").Reload()
        sink.write(sampled(1))
        assert followed(loader, "norm", [0, 1]) == [0, 1]
    sink.close()


@each_writer
def test_events_from_two_threads_stay_whole(open_writer):
    with open_writer("logs") as writer:
        theirs = threading.Thread(target=lambda: [writer.add_scalar("a", 1, i) for i in range(200)])
        theirs.start()
        sink = TensorBoard(writer)
        for step in range(200):
            sink.write(sampled(step))
        theirs.join()
    events = read_events("logs")
    assert events.steps("a") == events.steps("norm") == list(range(200))


@each_writer
def test_a_writer_that_its_owner_closed_stays_closed(open_writer):
    writer = open_writer("logs")
    sink = TensorBoard(writer)
    writer.add_scalar("loss", 1.0, 0)
    sink.write(sampled(0))
    writer.close()
    sink.flush()
    threads = set(threading.enumerate())
    sink.write(sampled(1))
    sink.close()
    assert writer.file_writer is None
    assert set(threading.enumerate()) <= threads
    events = read_events("logs")
    assert (events.steps("loss"), sorted(events.steps("norm"))) == ([0], [0, 1])


def test_lightnings_logger_over_two_fits():
    logger = TensorBoardLogger("logs")
    sink = TensorBoard(logger.experiment)
    for step in range(2):
        logger.log_metrics({"loss": 1.0}, step)
        sink.write(sampled(step))
        logger.finalize("success")
        sink.close()
    events = read_events(logger.log_dir)
    assert sorted(events.steps("loss")) == sorted(events.steps("norm")) == [0, 1]
    assert len(events.files) == 2


def test_ignites_logger():
    with TensorboardLogger(log_dir="logs") as logger:
        sink = TensorBoard(logger.writer)
        sink.write(sampled(1))
        assert sink.writer is logger.writer
    sink.close()
    assert read_events("logs").scalars("norm") == {1: 1.5}


@each_writer
def test_destination_is_the_folder(open_writer):
    with open_writer("logs") as writer:
        same = [writer, "logs/", Path("logs").absolute(), "other/../logs"]
        assert len({TensorBoard(place).destination for place in same}) == 1
        assert TensorBoard("other").destination != TensorBoard(writer).destination


def test_two_sinks_of_one_folder_share_a_file_and_outlive_each_other():
    first, second = TensorBoard("logs"), TensorBoard("logs")
    first.write(Frame(0, (Text("notes", "a"),)))
    second.write(Frame(0, (Text("notes", "b"),)))
    assert len(read_events("logs").files) == 1
    first.close()
    second.write(sampled(1))
    second.close()
    events = read_events("logs")
    assert (events.texts("notes")[0].split(), events.steps("norm")) == (["a", "b"], [1])


@each_writer
def test_a_deleted_folder_is_named(open_writer):
    with open_writer("logs") as writer:
        sink = TensorBoard(writer)
        sink.write(sampled(0))
        shutil.rmtree("logs")
        for step in range(30):  # more than a writer's queue holds
            with pytest.raises(FileNotFoundError, match=r"was deleted.*logs"):
                sink.write(sampled(step))


def test_after_a_failure_and_a_close_the_sink_starts_afresh():
    sink = TensorBoard("logs")
    sink.write(sampled(0))
    shutil.rmtree("logs")
    for call in (lambda: sink.write(sampled(1)), sink.close):
        with pytest.raises(FileNotFoundError, match="was deleted"):
            call()
    sink.write(sampled(2))
    sink.close()
    assert read_events("logs").steps("norm") == [2]


@contextmanager
def files_limited_to(size):
    """As on a full disk, a write gets part of the way and then fails."""
    resource = pytest.importorskip("resource")
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@each_writer
def test_a_full_disk_spares_the_owners_writer(open_writer):
    with open_writer("logs") as writer:
        sink = TensorBoard(writer)
        sink.write(sampled(0))
        with files_limited_to(50_000), pytest.raises(OSError, match="too large"):
            sink.write(Frame(1, (Text("long", "x" * 200_000),)))
        writer.add_scalar("loss", 1.0, 2)
        sink.write(sampled(2))
    events = read_events("logs")
    assert (events.steps("loss"), events.steps("norm")) == ([2], [0, 2])


@pytest.mark.parametrize("given", ["writer", "folder"])
def test_an_fsspec_url(given, tmp_path):
    url = f"memory://{tmp_path.name}/logs"
    Path("a.txt").write_text("a")
    sink = TensorBoard(SummaryWriter(url) if given == "writer" else url)
    for step in range(30):
        sink.write(sampled(step))
    sink.write(Frame(30, (Artifact("file", Path("a.txt")),)))
    sink.flush()
    assert [path.name for path in Path().iterdir()] == ["a.txt"]
    fsspec.filesystem("memory").get(url, "copy", recursive=True)
    sink.writer.close()
    assert read_events("copy").steps("norm") == list(range(30))
    assert Path("copy/artifacts/file/30/a.txt").read_text() == "a"
