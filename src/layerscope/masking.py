"""Masking the secrets in text from the user's program: known by their key, label or form."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from numbers import Number
from typing import Any

MASK = "***"
_PLAIN, _SUSPECT, _SECRET = range(3)
_SHORTEST_SECRET = 6  # a shorter one would also match inside innocent values

# The patterns for keys see lower-case words with "_" between them, and no digits.
_ALWAYS_SECRET = re.compile(
    r"pass(word|wd|phrase|code)|secret(?!ar)|credential|authorization|webhook|connection_?str"
    r"|(api|access|private|auth|licen[cs]e|ssh|signing|encryption)_?key"
    r"|(^|_)(pwd|pw|o?auth|creds|cookies?|dsn|bearer|jwt|t?otp)(_|$)"
    r"|(^|(db|user|smtp|mail|proxy)_)pass$|^pin$|(^|_)(sas_sig|session_id)"
)
# In a model's config, these words are as often about vocabularies, attention and dictionaries.
_MAYBE_SECRET = re.compile(r"(tokens?|(?<!mon)(?<!don)(?<!tur)(?<!hoc)keys?|(^|_)pat)(_|$)")
_INNOCENT = re.compile(
    r"(^|_)(pad|bos|eos|unk|sep|cls|class|mask|blank|start|end|stop|special|image|video|audio|per"
    r"|prefix|suffix|delimiter|placeholder)_tokens?(_|$)"
    r"|(^|_)(added|max|min|num|new|total|train)_tokens(_|$)"
    r"|(^|_)(input|output|target|label|image|text|mask|metric|loss|monitor|sort|step|data|cache"
    r"|primary|feature|batch|column|group|split|state|dict|optimizer|pretrained|weights?"
    r"|ignore|query|prompt|meta)_keys?(?=$|_(?!data))"
    r"|(^|_)(tokens?|keys?)_(types?|dim|size|len|length|mixer|mixing|embed[a-z]*|pool[a-z]*|drop"
    r"[a-z]*|level|pattern|budget|loss|norm|proj|padding|points?|frames?|metric|to|class[a-z]*)"
    r"(_|$)|(^|_)key_value_"
)
_INNOCENT_VALUE = re.compile(  # nothing, a flag, a small number, a count, or a vocabulary's entry
    r"(?i)|none|null|true|false|-?[\d.]{1,5}(e-?\d+|[kmbgt])?|<[^<>]{1,30}>|\[[a-z]{1,12}\]"
)
_KNOWN_FORMS = re.compile(
    r"\b(hf_[A-Za-z]{30,}|gh[opsur]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"
    r"|sk-[\w-]{32,}|xox[abprs]-[\w-]{20,}|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{8,4000}\.[\w-]{8,}\.[\w-]*)"
    r"|\b(AIza[\w-]{35}|wandb_v1_\w{30,})|(?:(?<=[?&]sig=)|(?<=[-?&]Signature=))[^\s&'\"]+"
    r"|(?<=Bearer )[\w.~+/=-]{6,}|-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*"
)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")
_LABEL = re.compile(  # key=, "key":, --key and ("key",
    r"""(?<![\w.-])(?:([\w.-]+)\\?['"]?[ \t]*[=:]\s*|(--?[\w.-]+)\s+(?!-))"""
    r"""|[(\[]['"]([\w-]+)['"],\s*"""
)
_VALUE = re.compile(
    r"""\\"[^"]*"|'(\\.|[^'])*'|"(\\.|[^"])*"|\{[^}]*\}|\[[^\]]*\]"""
    r"|((Bearer|Basic|[Tt]oken) )?[^\s&;,)}]+"
)
_ASSIGNED_TEXT = re.compile(r"""\b(\w+)['"]?\]?(?:: *str)? *[=:] *b?['"]([^'"\n]+)['"]""")


def is_secret(path: Sequence[str], value: Any) -> bool:
    """Whether the value under these nested keys is to be masked."""
    if value is None or isinstance(value, bool):
        return False
    rating = max(map(_rating, path), default=_PLAIN)
    return rating == _SECRET or (rating == _SUSPECT and not _is_innocent(value))


@lru_cache(maxsize=4096)
def _rating(key: str) -> int:
    words = _words(key)
    if _ALWAYS_SECRET.search(words):
        return _SECRET
    return _SUSPECT if _MAYBE_SECRET.search(_INNOCENT.sub("_", words)) else _PLAIN


class KnownSecrets:
    """Values that were masked, indexed by their start: a vocabulary can make them thousands."""

    def __init__(self, values: Iterable[str]) -> None:
        self._values = {value for value in values if len(value) >= _SHORTEST_SECRET}
        self._lengths: dict[str, set[int]] = {}
        for value in self._values:
            self._lengths.setdefault(value[:_SHORTEST_SECRET], set()).add(len(value))

    def within(self, text: str) -> set[str]:
        return self._values.intersection(
            text[start : start + length]
            for start in range(len(text) if self._values else 0)
            for length in self._lengths.get(text[start : start + _SHORTEST_SECRET], ())
        )


def masked(text: str, secrets: KnownSecrets | None = None) -> str:
    """Without known secrets, a URL's login, or the values after labels such as `token=`."""
    for secret in sorted(secrets.within(text) if secrets else (), key=len, reverse=True):
        text = text.replace(secret, MASK)
    text = _KNOWN_FORMS.sub(MASK, _URL_LOGIN.sub(MASK, text))
    parts, done = [], 0
    for label in _LABEL.finditer(text):
        key = label[1] or label[2] or label[3]
        # A list such as ("key", "value") names layers more often than it holds a header.
        is_suspect = _ALWAYS_SECRET.search(_words(key)) if label[3] else is_secret((key,), "text")
        value = _VALUE.match(text, label.end()) if is_suspect and label.end() > done else None
        if value and is_secret((key,), value[0].strip("'\"")):
            parts += [text[done : value.start()], MASK]
            done = value.end()
    return "".join(parts) + text[done:]


def is_in_code(source: str) -> bool:
    """Whether source code spells out a secret, as in `TOKEN = "..."`."""
    assigned = _ASSIGNED_TEXT.findall(source)
    return bool(_KNOWN_FORMS.search(source)) or any(is_secret((k,), v) for k, v in assigned)


def _words(key: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W\d_]+", "_", key).lower().strip("_")


def _is_innocent(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_INNOCENT_VALUE.fullmatch(value))
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return all(_is_innocent(item) for item in value)
    return isinstance(value, Number)
