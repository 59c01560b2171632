"""Telling what is private, and taking it out of text."""

import getpass
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import filterfalse
from pathlib import Path
from urllib.parse import unquote

from envbuild.util.errors import BadInputError
from envbuild.util.secret_files import DOTENV, KEYWORDS, PRIVATE_KEY
from envbuild.util.secret_files import is_private as is_private
from envbuild.util.secret_files import is_private_key as is_private_key
from envbuild.util.secret_files import is_secret_name as is_secret_name
from envbuild.util.textfile import read_text

HIDDEN, SOME_USER, SOME_HOME = "****", "<user>", "/home/user"

# A short value or a common word could be a piece of any code, and hiding that would name it.
_TOO_PLAIN = re.compile(r"(?s).{0,5}|[A-Za-z][a-z]{0,8}|[A-Z]{0,9}")
_ASSIGNED = r"\\?[\"']?\]?\s{0,9}[:=]\s{0,9}\\?[\"']"
# Each pattern's one group is the secret. These are unlike anything else, even in a binary file.
_TOKENS = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        # Hugging Face, GitHub, GitLab, OpenAI and Anthropic, Slack, NGC, PyPI.
        r"\b(hf_[A-Za-z0-9]{30,}|(?:gh[pousr]_|github_pat_|glpat-|sk-|xox[abprs]-|nvapi-|pypi-)"
        r"(?=[\w-]{0,200}?[A-Z0-9])(?=[\w-]{0,200}?[A-Za-z0-9]{16})[\w-]{20,})",
        # AWS, Google, and JSON web tokens.
        r"\b((?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{35}|eyJ[\w-]{8,999}\.eyJ[\w-]{8,9999}\.[\w-]+)",
    )
]
_SHAPES = _TOKENS + [
    re.compile(pattern)
    for pattern in (
        rf"({PRIVATE_KEY}(?:(?!-----)[\w\s+/=:,\\-]){{0,20000}}+(?:-----END [A-Z ]+-----)?)",
        r"://([^/\s:@'\"]{0,200}:(?!%[s(]|[{$<])[^/\s'\"]{1,500}|[\w-]{16,500})(?=@)",
        r"(?i)authorization\\?[\"']?\s{0,9}[:=][\s\\\"']{0,9}(?:bearer|basic) ([\w.~+/=-]{8,})",
        r"(?i)[?&](?:token|access_token|api_?key|sig|signature|x-amz-signature)=([\w%.~+/-]{8,})",
        r"(?i)--(?!no-|ask-)[\w-]{0,30}(?:password|secret|api[_-]?key)[= ]"
        r"([^\s\"'$<{-][^\s\"']{3,})",
        # A tokenizer's tokens go by such names too, and are short.
        r"(?i)--[\w-]{0,30}token[= ]((?=[\w.-]{0,99}\d)[\w.-]{12,})",
        rf"(?i)(?:{KEYWORDS}){_ASSIGNED}((?=[^\s\"']{{0,200}}\d)(?:(?<!\\)[\w.+/=@!%#-]){{12,500}})",
        rf"(?i)(?:passw(?:or)?d|secret|api[_-]?key){_ASSIGNED}(\w[^\s\"'\\<>{{}}()]{{3,200}})\\?[\"']",
        # Weights & Biases.
        r"(?i)key\W{1,5}([0-9a-f]{40})\b",
    )
]
# In Python these would be one variable given to another.
_UNQUOTED = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?:{KEYWORDS})(?:=|: | = )((?=\S{{0,200}}\d)(?=\S{{0,200}}[a-z])[\w.+/=@!%-]{{8,500}}+)"
        r"(?!\S)",
        r"passw(?:or)?d(?:=|: | = )(\w[^\s\"'()]{5,200}+)(?=[ \t]*(?:[\r\n]|\Z))",
    )
]
# These are nobody's in particular, and common words besides.
_ANYONES = {"root", "user", "admin", "ubuntu", "test", "runner", "default", "app", "dev", "ci"}


class Scrubber:
    """Knows this user's name, home folder and secrets."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._secrets = sorted({*filterfalse(_TOO_PLAIN.fullmatch, secrets)}, key=len, reverse=True)
        folder = os.path.expanduser("~").rstrip("/")
        homes = sorted({folder, os.path.realpath(folder or "/")} - {"", "/", "/tmp"}, key=len)
        self._home = _any_of(homes[::-1], r"(?<![\w.-])", r"(?![\w-]|\.\w)")
        names = {os.environ.get(variable, "") for variable in ("USER", "LOGNAME", "SUDO_USER")}
        with suppress(KeyError, OSError):
            names.add(getpass.getuser())
        own = [name for name in sorted(names - _ANYONES) if len(name) > 1]
        self._user = _any_of(own, "(?<![A-Za-z0-9])", "(?![A-Za-z0-9])")

    def without_secrets(self, text: str, *, is_python: bool = False) -> str:
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        for shape in _SHAPES if is_python else _SHAPES + _UNQUOTED:
            text = shape.sub(_hidden_in, text)
        return text

    def without_home(self, text: str) -> str:
        return self._home.sub(SOME_HOME, text)

    def setting(self, text: str) -> str:
        """For what is run. A name may mean something there, as a home folder cannot."""
        return self.without_home(self.without_secrets(text))

    def command(self, words: Sequence[str]) -> list[str]:
        """An option may tell that the word after it is a secret."""
        found = []
        for option, word in zip(["", *words], words, strict=False):
            pair = f"{option} {HIDDEN}"
            is_secret = option.startswith("--") and self.without_secrets(f"{option} {word}") == pair
            found.append(HIDDEN if is_secret else self.setting(word))
        return found

    def value(self, text: str) -> str:
        return self._user.sub("user", self.setting(text))

    def output(self, text: str) -> str:
        return self._user.sub(SOME_USER, self.setting(text))

    def finds_secret(self, content: bytes) -> bool:
        """In a file that cannot be edited as text."""
        text = content.decode("latin-1")
        return self.finds_own_secret(content) or any(token.search(text) for token in _TOKENS)

    def finds_own_secret(self, content: bytes) -> bool:
        """Only one of this user's, and not what merely looks like a secret."""
        return any(os.fsencode(secret) in content for secret in self._secrets)


def secrets_among(variables: Mapping[str, str]) -> Iterator[str]:
    for name, value in variables.items():
        yield from passwords_in(value)
        is_path = value.startswith("/") and os.path.lexists(value)
        if is_secret_name(name) and not is_path and value.lower() not in ("enabled", "disabled"):
            yield value


def passwords_in(text: str) -> Iterator[str]:
    """Those of the URLs in a text. With no password, a long user name is a token."""
    for user, password in re.findall(r"://([^/\s:@]*)(?::([^/\s]*))?@", text):
        secret = user if password in ("", "x-oauth-basic") and len(user) >= 12 else password
        yield from (secret, unquote(secret))


def secrets_of_dotenv(paths: Iterable[Path]) -> Iterator[str]:
    """From those of the paths that are ``.env`` files: a script may hold a copy, or print one."""
    for path in paths:
        if any(fnmatchcase(path.name.lower(), pattern) for pattern in DOTENV) and path.is_file():
            with suppress(BadInputError):
                lines = re.findall(r"(?m)^\s*(?:export\s+)?([\w.-]+)\s*=(.*)", read_text(path))
                yield from secrets_among({name: _unquoted(value) for name, value in lines})


def _unquoted(value: str) -> str:
    within = re.match(r"\s*([\"'])(.*?)\1", value)
    return within[2] if within else value.partition(" #")[0].strip()


def _any_of(words: list[str], before: str, after: str) -> re.Pattern[str]:
    return re.compile(f"{before}(?:{'|'.join(map(re.escape, words)) or '(?!)'}){after}")


def _hidden_in(found: re.Match[str]) -> str:
    start, end = (position - found.start() for position in found.span(1))
    return found[0][:start] + HIDDEN + found[0][end:]
