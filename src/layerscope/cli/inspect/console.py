"""The progress bar, and layerscope's warnings in the command line's terms."""

import re
import sys
import warnings
from contextlib import ExitStack
from typing import Any

from tqdm import tqdm

from layerscope.errors import LayerscopeWarning

_KEYWORD = re.compile(
    r"\b(module|layer|wrt|position|kinds|token_grid|input_key|\w+_layout|sample_(?:layer|rate))="
)
_INPUT_FN = re.compile(r",? or input_fn=[^.]*")
_FORMAT = "{percentage:3.0f}%|{bar:20}| {elapsed} {desc}"


def in_flags(message: str) -> str:
    """A message of the library's, with `wrt='a'` turned into `--wrt 'a'`."""
    message = _INPUT_FN.sub("", message.removeprefix("layerscope: "))
    message = message.replace("Pass input_fn= to", "Have the --data factory")
    flagged = _KEYWORD.sub(lambda found: f"--{found[1].replace('_', '-')} ", message)
    return re.sub(r"(--[\w-]+) (?=[ .,])", r"\1", flagged)


class Console:
    """Inside its `with` block, each warning is printed once, above the bar, and kept."""

    def __init__(self, quiet: bool) -> None:
        self.warnings: list[str] = []
        self._quiet = quiet

    def __enter__(self) -> "Console":
        self._stack = ExitStack()
        self._stack.enter_context(warnings.catch_warnings())
        self._bar = tqdm(total=1, disable=self._quiet, leave=False, bar_format=_FORMAT)
        self._stack.callback(self._bar.close)
        self._stages = 0
        show_other = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *more: Any, **named: Any) -> None:
            with tqdm.external_write_mode(sys.stderr):
                if not issubclass(category, LayerscopeWarning):
                    show_other(message, category, *more, **named)
                elif (text := in_flags(str(message))) not in self.warnings:
                    self.warnings.append(text)
                    print(f"layerscope inspect: warning: {text}", file=sys.stderr)

        warnings.simplefilter("always", LayerscopeWarning)
        warnings.showwarning = show
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def stage(self, name: str, left: int) -> None:
        """A stage begins. `left` counts it and those that follow."""
        self._bar.n, self._bar.total = self._stages, self._stages + left
        self._bar.set_description_str(name)
        self._stages += 1
