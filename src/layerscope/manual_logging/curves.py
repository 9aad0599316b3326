"""Giving a value that is logged by hand its tag and its place on an x-axis."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from layerscope.counting.counts import Counts
from layerscope.errors import warn
from layerscope.manual_logging.queue import Place
from layerscope.records import Axis

SCOPES = ("batch", "loader", "epoch")


def is_training(split: str | None) -> bool:
    return split is None or split.lower().startswith("train")


def tag_of(name: str, split: str | None) -> str:
    return name if split is None else f"{name}/{split}"


@dataclass(eq=False)
class LoaderPass:
    """One pass of `monitor.batches` over a loader. `step` is the one that its batch began in."""

    split: str | None
    step: int = 0


class Curves:
    """Remembers enough of each tag to keep its points in order on one axis.

    Args:
        is_ahead: Tells whether the loop is still at the end of the step before the open one.

    Attributes:
        passes: The loaders being iterated, the innermost last.
        by_samples: Whether training batches are plotted against examples seen.
    """

    def __init__(self, counts: Counts, plain_loop: bool, is_ahead: Callable[[], bool]) -> None:
        self.passes: list[LoaderPass] = []
        self.by_samples = False
        self._counts = counts
        self._plain_loop, self._is_ahead = plain_loop, is_ahead
        self._uses: dict[str, str] = {}
        self._epochs: dict[tuple[str, str], tuple[int, int]] = {}
        self._in_latest_batch: dict[str, set[str]] = defaultdict(set)

    def split_or_current(self, split: str | None) -> str | None:
        return self.passes[-1].split if split is None and self.passes else split

    def free_tag(self, name: str, split: str | None) -> str:
        """A tag for a single result, which must not land in a curve of the same name."""
        tag = tag_of(name, split)
        return tag_of(f"{name}_final", split) if tag in self._uses else tag

    def locate(self, name: str, scope: str | None, split: str | None) -> tuple[str, Place]:
        """A scope of None is for what is no curve, and stands at the current step."""
        counts, tag = self._counts, tag_of(name, split)
        if scope is None:
            return tag, self._at_step()
        if scope != "batch":
            epoch = self._epoch_of(tag, scope)
            use, place = scope, Place(counts.last_step, epoch, Axis("epoch", epoch))
        elif split is not None and not is_training(split):
            axis = Axis(f"{split}_batches", self._batch_of(tag, split))
            use, place = "batch", Place(counts.last_step, counts.epoch, axis)
        else:
            place = self._at_step(self._samples())
            use = "step" if place.axis is None else "samples"
        stored = counts.counters.get("scopes", {})
        if (first := self._uses.setdefault(tag, stored.get(tag, use))) == use:
            return tag, place
        if tag not in stored:  # so that a resumed run names the two curves as this one does
            counts.counters["scopes"] = {**stored, tag: first}
        return tag_of(f"{name}_{use}", split), place

    def _at_step(self, axis: Axis | None = None) -> Place:
        counts = self._counts
        for each in reversed(self.passes):
            if is_training(each.split):
                return Place(each.step, counts.epoch, axis)
        if self._plain_loop and not counts.is_running and counts.step:
            # This step is never taken, and a resumed run would supersede its records.
            return Place(counts.step - 1, counts.epoch, axis or Axis("step", counts.step))
        return Place(counts.last_step if self._is_ahead() else counts.step, counts.epoch, axis)

    def _samples(self) -> Axis | None:
        if not self.by_samples:
            return None
        counters = self._counts.counters
        if "examples" in counters or not (counters.get("batches") or self._counts.step):
            return Axis("samples", counters.get("examples", 0))
        self.by_samples = False
        warn(
            "no examples were counted, so logged values are plotted against the step. Ask for "
            'x_axis="samples" before training, with batches that hold a tensor or array; in a '
            "plain loop, iterate with monitor.batches(loader)."
        )
        return None

    def _epoch_of(self, tag: str, scope: str) -> int:
        """Between two epochs, the one that has ended, unless the tag has its value for that."""
        now = self._counts.epoch
        epoch = now - 1 if self._counts.between_epochs else now
        last, logged_at = self._epochs.get((tag, scope), (None, None))
        if last is not None and logged_at == now:
            epoch = max(epoch, last)
        elif last == epoch:
            epoch = now
        self._epochs[tag, scope] = epoch, now
        return epoch

    def _batch_of(self, tag: str, split: str) -> int:
        """Unless `monitor.batches` counts the split, a tag that comes again begins a batch."""
        counts, seen = self._counts, self._in_latest_batch[split]
        is_counted = any(each.split == split for each in self.passes)
        if counts.batch_of(split) is None or (not is_counted and (tag in seen or not seen)):
            counts.add_batch_of(split)
            seen.clear()
        if is_counted:
            seen.clear()
        else:
            seen.add(tag)
        return counts.batch_of(split) or 0
