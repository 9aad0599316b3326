"""Reading the memory that a leak would make grow."""

from typing import Any

import psutil

from layerscope.context.memory import Memory


class Footprint(Memory):
    """`fullest` has the process's own bytes as `process`, and each device's `cuda_alloc`.

    Where the system tells them apart, pages mapped from files are left out: reading through a
    memory-mapped data set makes them grow just as steadily as a leak.
    """

    def conclude(self) -> dict[str, int]:
        own = super().conclude()
        figures = {name: size for name, size in own.items() if name.split("/")[0] == "cuda_alloc"}
        mapped = getattr(psutil.Process().memory_info(), "shared", 0)
        return {"process": own["rss"] - mapped, **figures}

    def merge(self, parts: list[Any]) -> None:
        super().merge([{}, *parts])  # as with several ranks, so that `fullest` is filled
