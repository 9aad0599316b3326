"""Keeping a new `watch` apart from the monitors that are running in the same process."""

from collections.abc import Hashable

from layerscope.errors import warn
from layerscope.monitor.attachments import Attachments
from layerscope.monitor.destinations import FallbackTensorBoard
from layerscope.monitor.monitor import Monitor
from layerscope.monitor.routing import destination
from layerscope.monitor.running import RUNNING


def make_room(new: Monitor) -> str | None:
    """Close the runs that `new` takes over from. Returns a tag that it would share with another.

    A monitor that has stepped and is in no `with` block is taken to be left over, as from an
    earlier run of a notebook cell.
    """
    for earlier in set(RUNNING) - {new}:
        mine, theirs = new.attachments, earlier.attachments
        is_same_model = _share_a_probe(mine, theirs) or _shared_tag(mine, theirs, same_model=True)
        tag = None if is_same_model else _shared_tag(mine, theirs, same_model=False)
        if tag is not None and not may_be_left_over(earlier):
            return tag
        if tag is not None:
            warn(
                f"An earlier watch of another model writes {tag!r} to the same sink, and is now "
                "closed. To watch both models, give one's probes a prefix, as in "
                'defaults(prefix="critic").'
            )
        if is_same_model or tag is not None:
            earlier.on_finish(failed=True)
            earlier.close()
    return None


def may_be_left_over(monitor: Monitor) -> bool:
    has_stepped = any(not run.target.sampler.is_first for run in monitor.runs.values())
    return monitor.is_plain_loop and has_stepped and not monitor.is_entered


def has_company(new: Monitor) -> bool:
    """Whether a running monitor writes to one of its sinks."""
    return any(_places(new.attachments) & _places(each.attachments) for each in RUNNING)


def _share_a_probe(mine: Attachments, theirs: Attachments) -> bool:
    return any(a.probe is b.probe for _, a in mine.probes() for _, b in theirs.probes())


def _shared_tag(mine: Attachments, theirs: Attachments, *, same_model: bool) -> str | None:
    # For one model, two folders that nobody has named count as the same place.
    unnamed = [
        any(isinstance(each.sink, FallbackTensorBoard) for each in attachments.shared)
        for attachments in (mine, theirs)
    ]
    if not (_places(mine) & _places(theirs) or (same_model and all(unnamed))):
        return None
    shared = (
        tag
        for model, probe in mine.probes()
        for their_model, other in theirs.probes()
        if (model.model is their_model.model) == same_model
        and probe.probe.enabled
        and other.probe.enabled
        for tag in probe.probe.claims(model.model) & other.probe.claims(their_model.model)
    )
    return min(shared, default=None)


def _places(attachments: Attachments) -> set[Hashable]:
    return {destination(each.sink) for each in attachments.shared}
