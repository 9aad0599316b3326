"""Turning a failure of a probe or sink into one warning."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from layerscope.errors import LayerscopeWarning, StopRun, describe


@contextmanager
def guarded(what: str, strict: bool, report: Callable[[str], None]) -> Iterator[None]:
    """Pass an error's description to `report` instead of raising it, unless `strict`."""
    try:
        yield
    except (StopRun, LayerscopeWarning):  # the latter where the user has made warnings errors
        raise
    except Exception as error:
        if strict:
            raise
        report(
            f"{what} failed ({describe(error)}). Training goes on, and this is said only once; "
            "strict=True raises the error instead."
        )
