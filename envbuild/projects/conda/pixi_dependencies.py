"""Convert the entries of pixi's dependency tables to match specs and to pip's requirements."""

from pathlib import Path
from typing import Any

from envbuild.projects.conda.conda_lock_entries import LockedCondaFile, make_conda_pin
from envbuild.projects.conda.pixi_environments import source_dependency_error
from envbuild.projects.pyproject.table_values import get_texts
from envbuild.util.errors import BadInputError, quoted

# pixi's keys, with their names in a match spec.
_MATCH_SPEC_KEYS = {
    "version": "version",
    "build": "build",
    "build-number": "build_number",
    "file-name": "fn",
    "subdir": "subdir",
    "license": "license",
    "md5": "md5",
    "sha256": "sha256",
}
_PYPI_KEYS = {"version", "extras", "index", "url", "path", "editable", "subdirectory"}
_GIT_KEYS = {"git", "rev", "tag", "branch", "lfs"}


def format_match_spec(name: str, entry: object) -> str:
    """Return the match spec for an entry of ``[dependencies]``."""
    if not isinstance(entry, dict):
        version = read_entry_text(name, entry)
        return name if version in ("", "*") else f"{name} {version}"
    if "path" in entry or "git" in entry:
        raise source_dependency_error(name)
    if "url" in entry:
        url = read_entry_text(name, entry["url"])
        if not url.endswith((".conda", ".tar.bz2")):
            raise source_dependency_error(name)
        return make_conda_pin(LockedCondaFile(url)).spec
    _refuse_unknown_keys(name, entry, {*_MATCH_SPEC_KEYS, "channel"})

    fields = []
    for key, field in _MATCH_SPEC_KEYS.items():
        if key in entry:
            fields.append(f'{field}="{read_entry_text(name, entry[key])}"')
    spec = f"{name}[{','.join(fields)}]" if fields else name
    return f"{read_entry_text(name, entry['channel'])}::{spec}" if "channel" in entry else spec


def format_requirement(name: str, entry: object, folder: Path) -> str:
    """Return a requirements file's line for an entry of ``[pypi-dependencies]`` in ``folder``."""
    table = entry if isinstance(entry, dict) else {"version": entry}
    _refuse_unknown_keys(name, table, _PYPI_KEYS | _GIT_KEYS)
    texts = {
        key: read_entry_text(name, value)
        for key, value in table.items()
        if key not in ("extras", "editable", "lfs")
    }
    extras = get_texts(table, "extras")
    requirement = f"{name}[{','.join(extras)}]" if extras else name

    if "path" in texts:
        url = (folder / texts["path"] / texts.get("subdirectory", "")).resolve().as_uri()
        return f"{'-e ' if table.get('editable') is True else ''}{requirement} @ {url}"
    if "git" in texts:
        url = "git+" + texts["git"].removeprefix("git+")
        revision = texts.get("rev") or texts.get("tag") or texts.get("branch")
        if revision:
            url += f"@{revision}"
        if "subdirectory" in texts:
            url += f"#subdirectory={texts['subdirectory']}"
        return f"{requirement} @ {url}"
    if "url" in texts:
        return f"{requirement} @ {texts['url']}"
    version = texts.get("version", "*")
    if version[:1].isdecimal():
        version = f"=={version}"
    return requirement if version == "*" else requirement + version


def read_entry_text(name: str, value: object) -> str:
    """Return a value of the entry ``name`` as one line of text, or raise if it is anything else."""
    if type(value) not in (str, int) or not str(value).isprintable():
        raise BadInputError(f"The entry for {quoted(name)} has a value that is not a line of text.")
    return str(value).strip()


def _refuse_unknown_keys(name: str, entry: dict[str, Any], known: set[str]) -> None:
    unknown = sorted(entry.keys() - known)
    if unknown:
        raise BadInputError(
            f"The entry for {quoted(name)} has the key {quoted(unknown[0])}, which is not read.",
            f"These are: {', '.join(sorted(known))}.",
        )
