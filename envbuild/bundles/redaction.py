"""Find secrets, the user's name and the home folder in text, and replace them with placeholders."""

import getpass
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import unquote

from envbuild.util.errors import BadInputError
from envbuild.util.secret_files import (
    DOTENV_PATTERNS,
    PRIVATE_KEY_HEADER,
    SECRET_KEYWORDS,
    is_secret_name,
)
from envbuild.util.textfile import read_text

SECRET_PLACEHOLDER = "****"
USER_PLACEHOLDER = "<user>"
HOME_PLACEHOLDER = "/home/user"

# A secret that is short or a plain word is not hidden. It can occur in ordinary code, and a
# placeholder there would let a reader guess it.
_TOO_ORDINARY = re.compile(r"(?s).{0,5}|[A-Za-z][a-z]{0,8}|[A-Z]{0,9}")
_ASSIGNMENT = r"\\?[\"']?\]?\s{0,9}[:=]\s{0,9}\\?[\"']"
# In every pattern below, the only group is the secret.
# Tokens are so distinctive that they are also searched for in binary files.
_TOKEN_PATTERNS = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        # Hugging Face, GitHub, GitLab, OpenAI and Anthropic, Slack, NGC, PyPI.
        r"\b(hf_[A-Za-z0-9]{30,}|(?:gh[pousr]_|github_pat_|glpat-|sk-|xox[abprs]-|nvapi-|pypi-)"
        r"(?=[\w-]{0,200}?[A-Z0-9])(?=[\w-]{0,200}?[A-Za-z0-9]{16})[\w-]{20,})",
        # AWS, Google, and JSON web tokens.
        r"\b((?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{35}|eyJ[\w-]{8,999}\.eyJ[\w-]{8,9999}\.[\w-]+)",
    )
]
_SECRET_PATTERNS = _TOKEN_PATTERNS + [
    re.compile(pattern)
    for pattern in (
        # A private key, a login in a URL, an Authorization header, and a token in a query string.
        rf"({PRIVATE_KEY_HEADER}(?:(?!-----)[\w\s+/=:,\\-]){{0,20000}}+(?:-----END [A-Z ]+-----)?)",
        r"://([^/\s:@'\"]{0,200}:(?!%[s(]|[{$<])[^/\s'\"]{1,500}|[\w-]{16,500})(?=@)",
        r"(?i)authorization\\?[\"']?\s{0,9}[:=][\s\\\"']{0,9}(?:bearer|basic) ([\w.~+/=-]{8,})",
        r"(?i)[?&](?:token|access_token|api_?key|sig|signature|x-amz-signature)=([\w%.~+/-]{8,})",
        # A command-line option.
        r"(?i)--(?!no-|ask-)[\w-]{0,30}(?:password|secret|api[_-]?key)[= ]"
        r"([^\s\"'$<{-][^\s\"']{3,})",
        # A --*token option. Its value must be long and contain a digit, so that options like
        # --pad-token do not match.
        r"(?i)--[\w-]{0,30}token[= ]((?=[\w.-]{0,99}\d)[\w.-]{12,})",
        # A quoted value that is assigned to a name such as token or password.
        rf"(?i)(?:{SECRET_KEYWORDS}){_ASSIGNMENT}((?=[^\s\"']{{0,200}}\d)(?:(?<!\\)[\w.+/=@!%#-]){{12,500}})",
        rf"(?i)(?:passw(?:or)?d|secret|api[_-]?key){_ASSIGNMENT}(\w[^\s\"'\\<>{{}}()]{{3,200}})\\?[\"']",
        # Weights & Biases.
        r"(?i)key\W{1,5}([0-9a-f]{40})\b",
    )
]
# These are not used on Python code, where an unquoted value is the name of a variable.
_UNQUOTED_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?:{SECRET_KEYWORDS})(?:=|: | = )((?=\S{{0,200}}\d)(?=\S{{0,200}}[a-z])"
        r"[\w.+/=@!%-]{8,500}+)(?!\S)",
        r"passw(?:or)?d(?:=|: | = )(\w[^\s\"'()]{5,200}+)(?=[ \t]*(?:[\r\n]|\Z))",
    )
]
# These user names identify nobody, and are also common words.
_GENERIC_USER_NAMES = {
    "root",
    "user",
    "admin",
    "ubuntu",
    "test",
    "runner",
    "default",
    "app",
    "dev",
    "ci",
}


class Redactor:
    """Hides known secrets, text that looks like a secret, and the user's name and home folder."""

    def __init__(self, secrets: Iterable[str]) -> None:
        distinctive = {secret for secret in secrets if not _TOO_ORDINARY.fullmatch(secret)}
        # The longest come first, because one secret or folder may contain another.
        self._secrets = sorted(distinctive, key=len, reverse=True)
        home = os.path.expanduser("~").rstrip("/")
        homes = {home, os.path.realpath(home or "/")} - {"", "/", "/tmp"}
        any_home = _match_any_of(sorted(homes, key=len, reverse=True))
        self._home = re.compile(rf"(?<![\w.-]){any_home}(?![\w-]|\.\w)")

        names = {os.environ.get(variable, "") for variable in ("USER", "LOGNAME", "SUDO_USER")}
        with suppress(KeyError, OSError):
            names.add(getpass.getuser())
        own_names = [name for name in sorted(names - _GENERIC_USER_NAMES) if len(name) > 1]
        self._user = re.compile(f"(?<![A-Za-z0-9]){_match_any_of(own_names)}(?![A-Za-z0-9])")

    def hide_secrets(self, text: str, *, is_python: bool = False) -> str:
        """Replace the secrets that this redactor was given, and whatever looks like a secret.

        With ``is_python``, an unquoted value as in ``password = args.password`` is kept, because in
        Python code it is a variable and not a secret.
        """
        for secret in self._secrets:
            text = text.replace(secret, SECRET_PLACEHOLDER)
        patterns = _SECRET_PATTERNS if is_python else _SECRET_PATTERNS + _UNQUOTED_PATTERNS
        for pattern in patterns:
            text = pattern.sub(_hide_group, text)
        return text

    def hide_home(self, text: str) -> str:
        """Replace the path of the user's home folder with ``/home/user``."""
        return self._home.sub(HOME_PLACEHOLDER, text)

    def hide_secrets_and_home(self, text: str) -> str:
        """Hide secrets and the home folder in text that will be run, such as a command.

        The user's name is not hidden, because the same word may have another meaning in code.
        """
        return self.hide_home(self.hide_secrets(text))

    def redact_command(self, words: Sequence[str]) -> list[str]:
        """Redact a command's words, including a value that follows an option like --password."""
        redacted = []
        for option, word in zip(["", *words], words, strict=False):
            hidden_pair = f"{option} {SECRET_PLACEHOLDER}"
            if option.startswith("--") and self.hide_secrets(f"{option} {word}") == hidden_pair:
                redacted.append(SECRET_PLACEHOLDER)
            else:
                redacted.append(self.hide_secrets_and_home(word))
        return redacted

    def redact_variable(self, value: str) -> str:
        """Hide secrets, the home folder and the user's name in an environment variable's value.

        The name is replaced with ``user`` and not ``<user>``, so that a path in the value stays
        usable.
        """
        return self._user.sub("user", self.hide_secrets_and_home(value))

    def redact_output(self, text: str) -> str:
        """Hide secrets, the home folder and the user's name in text that is shown but never run."""
        return self._user.sub(USER_PLACEHOLDER, self.hide_secrets_and_home(text))

    def contains_secret(self, content: bytes) -> bool:
        """Return whether binary data contains a known secret or a token of a well-known service."""
        if self.contains_known_secret(content):
            return True
        text = content.decode("latin-1")
        return any(pattern.search(text) for pattern in _TOKEN_PATTERNS)

    def contains_known_secret(self, content: bytes) -> bool:
        """Return whether data contains one of the secrets that this redactor was given."""
        return any(os.fsencode(secret) in content for secret in self._secrets)


def find_secrets_in_variables(variables: Mapping[str, str]) -> Iterator[str]:
    """Yield the values of variables such as ``HF_TOKEN``, and the passwords in URLs."""
    for name, value in variables.items():
        yield from find_url_passwords(value)
        is_path = value.startswith("/") and os.path.lexists(value)
        if is_secret_name(name) and not is_path and value.lower() not in ("enabled", "disabled"):
            yield value


def find_url_passwords(text: str) -> Iterator[str]:
    """Yield the password of each URL in a text, both as written and percent-decoded."""
    for user, password in re.findall(r"://([^/\s:@]*)(?::([^/\s]*))?@", text):
        # If the URL has no real password, a long user name is assumed to be an access token.
        user_is_token = password in ("", "x-oauth-basic") and len(user) >= 12
        secret = user if user_is_token else password
        yield secret
        yield unquote(secret)


def find_secrets_in_dotenv_files(paths: Iterable[Path]) -> Iterator[str]:
    """Yield the secrets in each of ``paths`` that is a ``.env`` file.

    They are needed for redaction, since a script may contain or print the same values.
    """
    for path in paths:
        is_dotenv = any(fnmatchcase(path.name.lower(), pattern) for pattern in DOTENV_PATTERNS)
        if not (is_dotenv and path.is_file()):
            continue
        with suppress(BadInputError):
            lines = re.findall(r"(?m)^\s*(?:export\s+)?([\w.-]+)\s*=(.*)", read_text(path))
            variables = {name: _parse_dotenv_value(value) for name, value in lines}
            yield from find_secrets_in_variables(variables)


def _parse_dotenv_value(text: str) -> str:
    in_quotes = re.match(r"\s*([\"'])(.*?)\1", text)
    if in_quotes:
        return in_quotes[2]
    return text.partition(" #")[0].strip()


def _match_any_of(words: Sequence[str]) -> str:
    """Return a pattern that matches any of the words. With no words, it never matches."""
    alternatives = "|".join(map(re.escape, words)) or "(?!)"
    return f"(?:{alternatives})"


def _hide_group(match: re.Match[str]) -> str:
    """Return the matched text, with its first group (the secret) replaced by ``****``."""
    before = match.string[match.start() : match.start(1)]
    after = match.string[match.end(1) : match.end()]
    return before + SECRET_PLACEHOLDER + after
