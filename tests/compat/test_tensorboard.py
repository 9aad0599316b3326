"""Real writers whose insides have changed, as they may in a later TensorBoard or tensorboardX."""

import inspect
import re
import sys

import pytest
import tensorboardX
from tensorboard.summary.writer import event_file_writer, record_writer
from torch.utils.tensorboard import SummaryWriter

from layerscope.compat import tensorboard as compat
from layerscope.sinks import TensorBoard
from tests.support.events import read_events
from tests.support.frames import sampled

TORCH = (record_writer, event_file_writer)
X = (tensorboardX.record_writer, tensorboardX.event_file_writer)


@pytest.fixture
def rewrite(monkeypatch):
    """Run a library's modules again with edits to their source, and put the new classes to use."""

    def apply(modules, edits):
        sources = [inspect.getsource(module) for module in modules]
        for pattern, replacement in edits.items():
            assert any(re.search(pattern, source) for source in sources), pattern
            sources = [re.sub(pattern, replacement, source) for source in sources]
        users = [
            sys.modules[kind.__module__] for kind in (SummaryWriter, tensorboardX.SummaryWriter)
        ]
        for module, source in zip(modules, sources, strict=True):
            names = {"__name__": module.__name__, "__package__": module.__package__}
            exec(source, names)
            for name in {"RecordWriter", "EventFileWriter"} & set(names):
                old = getattr(module, name)
                for user in (module, *users):
                    if getattr(user, name, None) is old:
                        monkeypatch.setattr(user, name, names[name])

    return apply


@pytest.mark.parametrize(
    ("open_writer", "kind"),
    [(SummaryWriter, compat.TorchParts), (tensorboardX.SummaryWriter, compat.TensorboardXParts)],
)
def test_the_installed_writers_have_all_parts(open_writer, kind):
    with open_writer("logs") as writer:
        parts = compat.parts_behind(compat.thread_of(writer))
        assert isinstance(parts, kind)
        assert read_events("logs").files[0].samefile(parts.path)


def other_name(name):
    return {rf"\b{name}\b": f"{name}2"}


TORCH_NAMES = "_async_writer _worker _AsyncWriterThread _queue _record_writer _writer"
X_NAMES = "_worker _EventLoggerThread _record_writer _lock _py_recordio_writer _writer _file_name"
REMOVALS = {
    **{f"torch {name}": (TORCH, other_name(name)) for name in TORCH_NAMES.split()},
    **{f"tensorboardX {name}": (X, other_name(name)) for name in X_NAMES.split()},
    "torch write": (TORCH, {r"(def |_record_writer\.)write(?=\((self, )?data\))": r"\1put"}),
    "torch slots": (TORCH, {r"(class RecordWriter.*:)": r"\1\n    __slots__ = ['_writer']"}),
    "torch argument": (
        TORCH,
        {
            r"write\(self, data\):": "write(self, data, mark):",
            r"_record_writer\.write\(data\)": "_record_writer.write(data, 7)",
        },
    ),
}


@pytest.mark.parametrize("removal", REMOVALS)
def test_a_changed_writer_is_named_and_keeps_its_own_events(removal, rewrite):
    modules, edits = REMOVALS[removal]
    rewrite(modules, edits)
    with (SummaryWriter if modules is TORCH else tensorboardX.SummaryWriter)("logs") as writer:
        writer.add_scalar("loss", 10, 0)
        with pytest.raises(RuntimeError, match="newer than this layerscope"):
            TensorBoard(writer).write(sampled(0))
        writer.add_scalar("loss", 11, 1)
    assert read_events("logs").scalars("loss") == {0: 10, 1: 11}
