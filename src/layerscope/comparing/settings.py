"""What differs in the runs' config, commit and model."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from layerscope.comparing.sources import ComparedRun
from layerscope.records import HParams, Text

_TEXT = re.compile(r"run/(.+/)?(config|git|model)", re.DOTALL)
_FIELD = re.compile(r"(\S.*?):(?: |$)(.*)")
_MODULE = re.compile(r"( *)\((.*?)\): (.*)")
_GIT_FIELDS = ("commit", "message", "branch", "dirty", "changed")
_KINDS = ("config", "hparams", "git", "model")

_Settings = dict[str, dict[str, str]]  # by kind and name


@dataclass(frozen=True, slots=True)
class SettingRow:
    """Each run's value. It is None where the run has recorded nothing of this `kind`."""

    kind: str
    name: str
    values: list[str | None]


@dataclass(frozen=True, slots=True)
class SettingChanges:
    """The settings that differ. They `are_comparable` if at least two runs have recorded any."""

    rows: list[SettingRow]
    are_comparable: bool
    unrecorded: list[str]


def compare_settings(runs: Sequence[ComparedRun]) -> SettingChanges:
    found = {run.name: _settings_of(run) for run in runs}
    rows = []
    for kind in _KINDS:
        groups = [each[kind] for each in found.values()]
        for name in dict.fromkeys(name for group in groups for name in group):
            values = [group.get(name, "(not set)") if group else None for group in groups]
            if len(set(values) - {None}) > 1:
                rows.append(SettingRow(kind, name, values))
    have_any = sum(any(each.values()) for each in found.values())
    return SettingChanges(rows, have_any > 1, _unrecorded(found))


def _unrecorded(found: dict[str, _Settings]) -> list[str]:
    """What is not known of the config and the code, so that silence is not taken for sameness."""
    no_config = [run for run, each in found.items() if not (each["config"] or each["hparams"])]
    no_commit = [run for run, each in found.items() if not each["git"]]
    lacking = {"config": no_config, "commit": no_commit}
    if no_config == no_commit:
        lacking = {"config or commit": no_config}
    said = [
        f"No {what} is recorded for {', '.join(runs)}. RunInfo records them."
        for what, runs in lacking.items()
        if runs
    ]
    if dirty := [run for run, each in found.items() if each["git"].get("dirty") == "yes"]:
        said.append(f"The commit does not hold all the code of {', '.join(dirty)}.")
    return said


def _settings_of(run: ComparedRun) -> _Settings:
    """Where a resumed run has written them again, the latest."""
    found: _Settings = {kind: {} for kind in _KINDS}
    texts = {each.tag: each.text for each in run.snapshot.records(Text, "run/")}
    for tag, text in texts.items():
        parts = _TEXT.fullmatch(tag)
        if parts and not text.startswith(("No config was given", "No git information")):
            prefix, kind = parts[1] or "", parts[2]
            for name, value in _modules(text) if kind == "model" else _fields(text).items():
                if kind != "git" or name in _GIT_FIELDS:
                    found[kind][prefix + name] = value
    for record in run.snapshot.records(HParams):
        found["hparams"] |= {name: str(value) for name, value in record.values.items()}
    return found


def _fields(text: str) -> dict[str, str]:
    """Lines of `name: value`. Any other line goes on with the value before it."""
    found: dict[str, str] = {}
    name = ""
    for line in text.split("\n"):
        if (parts := _FIELD.fullmatch(line)) and parts[1] not in found:
            name, found[parts[1]] = parts[1], parts[2]
        else:
            found[name] = f"{found.get(name, '')}\n{line}"
    return found


def _modules(text: str) -> Iterator[tuple[str, str]]:
    """Each module's line in a printed model, under its dotted name."""
    first, *lines = text.split("\n")
    yield "class", first.removesuffix("(")
    path: list[str] = []
    for parts in filter(None, map(_MODULE.fullmatch, lines)):
        path[max(len(parts[1]) // 2 - 1, 0) :] = [parts[2]]
        yield ".".join(path), parts[3].removesuffix("(")
