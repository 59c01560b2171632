"""Collect what a log shows of GPU packages such as vLLM: which of them ran, and their versions.

A package *ran* if the log has one of its files in a traceback, a line that it printed, or its
failed build. A package that is only named, as in the output of ``pip list``, did not.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache

from envbuild.diagnosis.logs.log_cleanup import flatten_text
from envbuild.diagnosis.logs.signatures import PackageProfile, load_package_profiles
from envbuild.diagnosis.logs.stated_values import PACKAGE_RELEASE, find_installed_values

_PATH = re.compile(r"(?<![\w.+-])[\w.+-]{1,100}+(?:[\\/]{1,2}[\w.+-]{1,100}+){1,30}+")
_CODE_FILE = re.compile(r"\.(?:pyx?|so|pyd|dll|cuh?|cc|cpp|h)(?:\.[0-9]{1,3})?\.?\Z")
_WARNING_AFTER_PATH = re.compile(r":[0-9]{1,6}: \w{0,40}Warning")
_CUDA_SUFFIX = r"(?:[-_](?:cu[0-9]{2,3}|gpu)){0,2}"


class PackageCollector:
    """Collects the GPU packages that ran, and the versions that a log states for any of them."""

    def __init__(self) -> None:
        # Both lists are in the order of the log.
        self._in_tracebacks: list[str] = []
        self._logging: list[str] = []
        # For each package, the counts of its versions, by the priority of the pattern.
        self._versions: dict[str, dict[int, Counter[str]]] = defaultdict(dict)

    def add_text(self, text: str) -> None:
        """Search one part of the log, which must have been joined into one line."""
        self._in_tracebacks = _keep_last([*self._in_tracebacks, *_find_package_files(text)])
        self.add_messages(text)
        for profile in _profiles_named_in(text):
            for priority, pattern in enumerate(_version_patterns(profile)):
                versions = list(find_installed_values(pattern, text))
                if versions:
                    self._versions[profile.name].setdefault(priority, Counter()).update(versions)

    def add_messages(self, text: str) -> None:
        """Search a text only for what packages print.

        The text may still have its line prefixes, which can be the only sign of a package.
        """
        self._logging = _keep_last([*self._logging, *_find_package_messages(text)])

    def packages_that_ran(self) -> list[str]:
        """Return the packages that ran, starting with the one that is deepest in a traceback."""
        return list(dict.fromkeys([*reversed(self._in_tracebacks), *reversed(self._logging)]))

    def versions(self) -> dict[str, str]:
        """Map each package to its version, except where equally good evidence gives two."""
        versions = {}
        for name, by_priority in sorted(self._versions.items()):
            (winner, votes), *runner_up = by_priority[min(by_priority)].most_common(2)
            if not runner_up or runner_up[0][1] < votes:
                versions[name] = winner
        return versions


def list_package_keywords() -> list[bytes]:
    """Return the first word of each package's name, to find the parts of a log that mention it."""
    return [name.partition("-")[0].encode() for name in load_package_profiles()]


def find_packages_in_error(line: str) -> list[str]:
    """Return the packages whose files or wording are in an error message, the last one first."""
    text = flatten_text(line)
    names = [*_find_package_messages(text), *_find_package_files(text, in_warnings=True)]
    return list(dict.fromkeys(reversed(names)))


def _keep_last(names: list[str]) -> list[str]:
    """Remove duplicates, keeping the last occurrence of each name."""
    return list(dict.fromkeys(reversed(names)))[::-1]


def _profiles_named_in(text: str) -> Iterator[PackageProfile]:
    """Yield the profiles whose patterns are worth trying on a text."""
    lowered = text.lower()
    for profile in load_package_profiles().values():
        if any(name.lower() in lowered for name in (profile.name, *profile.modules)):
            yield profile


def _find_package_files(text: str, *, in_warnings: bool = False) -> Iterator[str]:
    """Yield the package that each source file or library in a text belongs to."""
    for path in _PATH.finditer(text):
        if not _CODE_FILE.search(path[0]):
            continue
        if not in_warnings and _WARNING_AFTER_PATH.match(text, path.end()):
            continue
        name = _find_owner(path[0])
        if name:
            yield name


def _find_owner(path: str) -> str | None:
    """Return the package that a file belongs to, or None if it is no known GPU package."""
    # The folders above site-packages say nothing: an environment is often named after a package.
    _, is_installed, inner_path = path.rpartition("-packages")
    *folders, file_name = re.split(r"[\\/]+", inner_path.lstrip("\\/"))
    names = [folder for folder in folders if not folder.endswith(".egg")]
    if not file_name.endswith(".py"):
        names.append(file_name.partition(".")[0])
    if is_installed:
        names = names[:1]
    elif any(folder.startswith(("python2", "python3")) for folder in folders):
        return None
    owners = _packages_by_module()
    return next((owners[name] for name in names if name in owners), None)


@cache
def _packages_by_module() -> dict[str, str]:
    profiles = load_package_profiles().values()
    return {module: profile.name for profile in profiles for module in profile.modules}


def _find_package_messages(text: str) -> list[str]:
    """Return the packages that printed something or failed to install, in the order of the text."""
    positions: dict[str, int] = {}
    for profile in load_package_profiles().values():
        position = max(map(text.rfind, profile.logged), default=-1)
        if position >= 0:
            positions[profile.name] = position
    for profile in _profiles_named_in(text):
        for match in re.finditer(_activity_pattern(profile), text):
            positions[profile.name] = max(match.start(), positions.get(profile.name, -1))
    return sorted(positions, key=positions.__getitem__)


def _names_pattern(profile: PackageProfile) -> str:
    """Return a regular expression for the package's names on the index and in prose."""
    names = dict.fromkeys([profile.name, profile.name.removesuffix("-gpu"), *profile.modules[:1]])
    spellings = "|".join(re.sub("[-_]", "[-_]", name) for name in names)
    return f"(?i:{spellings}){_CUDA_SUFFIX}"


def _activity_pattern(profile: PackageProfile) -> str:
    """Return a regular expression for a package's exceptions, imports and failed installations."""
    names = _names_pattern(profile)
    modules = "|".join(profile.modules)
    return (
        rf"(?<![\w./\\-])(?:{modules})\.[\w.]{{0,80}}(?:Error|Exception)\b"
        rf"|\b(?:import|from) (?:{modules})\b"
        r"|(?:Failed (?:to build|building wheel for)|Could not build wheels for"
        rf"|Building wheel for|No matching distribution found for|find wheel for) {names}(?![\w-])"
        rf"|Collecting {names}(?![\w-])(?:(?!Collecting ).){{0,600}}?subprocess-exited-with-error"
    )


def _version_patterns(profile: PackageProfile) -> list[str]:
    """Return the patterns for a package's version, strongest evidence first."""
    names = _names_pattern(profile)
    whole_name = rf"(?<![\w/\\.-]){names}"
    return [
        *(pattern.replace("RELEASE", PACKAGE_RELEASE) for pattern in profile.versions),
        rf"{whole_name}(?:\.__version__\)?| [Vv]ersion) ?(?:[:=]{{1,2}}|is)? ?"
        rf"['\"]?v?{PACKAGE_RELEASE}",
        # Installed: pip's and uv's reports, or a folder in site-packages.
        rf"(?:-packages[\\/]|Successfully installed .{{0,2000}}?(?<= )|\+ )"
        rf"{names}(?:-|==){PACKAGE_RELEASE}",
        rf"already satisfied: {names}(?![\w-])\S{{0,60}} in \S{{1,300}} "
        rf"(?:\(from [^()]{{1,300}}(?:\([^()]{{1,20}}\))?\) )?\({PACKAGE_RELEASE}\)",
        # Listed: pip list, pip freeze, conda list, collect_env, or prose.
        rf"{whole_name}(?: ?(?::|==?) ?| \(| )v?{PACKAGE_RELEASE}",
        # A wheel's file name.
        rf"(?<![\w.-]){names}-{PACKAGE_RELEASE}",
    ]
