"""Reading a build's output, BuildKit's or Podman's: its steps, its downloads, and why it failed."""

import re
from collections import defaultdict, deque
from collections.abc import Collection
from pathlib import Path

from packaging.utils import canonicalize_name

from envbuild.image.render_context import Context
from envbuild.indexes.download_errors import DISK_FULL, DISK_HINT, advice
from envbuild.util.errors import BadInputError, EnvbuildError, UnavailableError
from envbuild.util.progress import Progress

_TAIL = 12
_BUILDKIT = re.compile(r"#(?P<id>[0-9]+) (?:(?P<time>[0-9]+\.[0-9]+) ?)?(?P<text>.*)")
_INSTRUCTION = re.compile(r"(?:\[[^]]+\] )?(?:STEP [0-9/]+: )?((?:RUN|COPY|FROM|ENV) .*)")
_NOISE = re.compile(r"sha256:\w+$|DONE |CACHED$|ERROR: |CANCELED$|--> ")
_LINE_WIDTH = 300
# Podman puts the whole instruction before the cause, and before that any failure of its cleanup.
_PODMAN_STEP_ERROR = re.compile(
    r'Error: .*?(?:building at STEP "(?:[^"\\]|\\.)*"|committing container for step \{.*\}): (.*)'
)
_CLEANUP_FAILURE = re.compile(
    r'(?:time="[^"]*" level=\w+ msg=|(?:ERRO|WARN)\[[0-9]+\] )'
    r".*(?i:un?mount|clean(?:ing)? ?up|delet|detaching|removing)"
    r"|Error: .*(?i:un?mount|deleting build container)"
)
# The step's own output says more than these do.
_EXIT_STATUS = re.compile(r"exit status [0-9]+$|exit code: [0-9]+$")

_NETWORK_HINT = (
    "Check the network and the proxy, then run the same command: finished steps are kept."
)
_FAILURES: tuple[tuple[str, type[EnvbuildError], str], ...] = (
    (DISK_FULL, UnavailableError, DISK_HINT),
    (
        r"[Hh]ash mismatch|DO NOT MATCH THE HASHES",
        EnvbuildError,
        "A file is not the one that was locked. If it was damaged on its way, run the same "
        "command. If it changed on purpose, use --upgrade.",
    ),
    (
        r"Unable to locate package|no installation candidate|Version '.*' for '.*' was not found",
        BadInputError,
        "Check the names given to --apt.",
    ),
    (
        r"No solution found|No matching distribution|404 Not Found",
        UnavailableError,
        "The package sources lack a locked file. Name its source (--find-links, --index-url), "
        "or lock afresh with --upgrade.",
    ),
    (
        r"[Ff]ailed to (fetch|download)|Request failed|error sending request"
        r"|Could not (resolve|connect)|timed out|nothing has arrived|Connection (refused|reset)"
        r"|\b(401|403|429|50[0-4]) [A-Z]",
        UnavailableError,
        _NETWORK_HINT,
    ),
)
_ENGINE_GONE = re.compile(
    r"Cannot connect to the Docker daemon|failed to receive status|error reading from server"
)
_DOWNLOAD_STEP = re.compile(r"/download\.sh |DOWNLOAD_TO=")
_FROM_SOURCE = ", from source"
_ANY_STEPS = "|".join(_FAILURES[place][0] for place in (0, 1))
_SOURCE_FAILURES = (
    (
        r"name resolution|Name or service not|Network is unreachable|Could not resolve|gaierror",
        "Its build has no network. To let it download what the lock then does not cover, add "
        "--build-network {name}",
    ),
    (r"cannot take the network", "To build it with the network open, add --build-network {name}"),
    (r"has no nvcc", "Give --base an image that has it, such as one of NVIDIA's -devel images."),
    (r"PyArray_Descr|numpy\.distutils", "It is older than NumPy 2. Add 'numpy<2' to the request."),
    (r"No module named", "If its script imports that from a package, add that to the request."),
    (r"\.h(pp)?: No such file|cannot find -l", "Add the Debian package that has it with --apt."),
    (r"\bKilled\b|out of memory", "It ran out of memory. Try --build-env MAX_JOBS=1"),
)


def _shortened(line: str) -> str:
    """Programs put the cause last, after long paths and commands, so the middle is left out."""
    half = _LINE_WIDTH // 2
    return line if len(line) <= _LINE_WIDTH else f"{line[:half]} ... {line[-half:]}"


def _source_failure(name: str, tail: str, log: Path) -> EnvbuildError:
    """What a package's own script prints says nothing about the package sources."""
    hint = next((hint for pattern, hint in _SOURCE_FAILURES if re.search(pattern, tail)), "")
    causes = tail.rpartition(" did not build:")[2].strip("\n") or tail
    return EnvbuildError(
        f"{name} did not build from source:\n{causes}",
        f"{hint.format(name=name)}\nThe full log is {log}".strip(),
    )


class BuildLog:
    """Turns the lines of one build into progress, and keeps the last lines of each step."""

    def __init__(self, context: Context, local: Collection[str], progress: Progress) -> None:
        self._progress = progress
        self._layers = {layer.name: layer for layer in (*context.layers, *context.passing)}
        self._local = {canonicalize_name(Path(name).name.partition("-")[0]) for name in local}
        self._titles: dict[str, str] = {}
        self._lines: dict[str, deque[str]] = defaultdict(lambda: deque(maxlen=_TAIL))
        self._current = self._shown = ""
        self._failed: str | None = None
        self._download_steps: set[str] = set()
        self._started_steps: set[str] = set()
        self._done: dict[str, int] = defaultdict(int)
        self._own_error = ""
        self._cause = ""
        """Why the step failed, in the engine's words."""
        self._cleanup_failure = ""

    def feed(self, line: str) -> None:
        text = line.rstrip()
        if step_error := _PODMAN_STEP_ERROR.match(text):
            self._cause = self._cause or step_error[1]
            return
        if _CLEANUP_FAILURE.match(text):
            self._cleanup_failure = self._cleanup_failure or text
            return
        if re.match(r"(#[0-9]+ )?(ERROR|Error|error): ", text):
            self._own_error = text
        if numbered := _BUILDKIT.fullmatch(text):
            self._current, text = numbered["id"], numbered["text"]
            if text.startswith("ERROR") and not numbered["time"] and not self._failed:
                self._failed, self._cause = self._current, text
        elif self._failed:
            return
        from_command = bool(numbered and numbered["time"])
        if not from_command and (instruction := _INSTRUCTION.fullmatch(text)):
            self._current = self._current if numbered else text
            self._titles[self._current] = self._title(instruction[1])
            if _DOWNLOAD_STEP.search(instruction[1]):
                self._download_steps.add(self._current)
        elif text.startswith(("exporting to image", "COMMIT ")) or " COMMIT " in text[:14]:
            self._show("Saving the image")
        elif text and (from_command or not _NOISE.match(text)):
            self._lines[self._current].append(text)
            # A cached step says nothing, and so is never shown.
            if title := self._titles.get(self._current):
                self._show_step(title)
                self._count(title, text)
        elif text.startswith("ERROR") and not numbered and not self._lines[self._current]:
            self._lines[self._current].append(text)

    def failure(self, log: Path) -> EnvbuildError:
        step = self._failed or self._current
        tail = "\n".join(f"  {_shortened(line)}" for line in self._last_lines(step))
        title = self._titles.get(step)
        where = f"The full log is {log}"
        # The engine's last word is not among the step's lines, which may show nothing wrong.
        if _ENGINE_GONE.search(self._own_error):
            message = f"The engine stopped during the build: {self._own_error[:300]}"
            return UnavailableError(message, f"Start it, and run the same command.\n{where}")
        if title and title.endswith(_FROM_SOURCE) and not re.search(_ANY_STEPS, tail):
            return _source_failure(title.removesuffix(_FROM_SOURCE), tail, log)
        message = f"The build failed at: {title}\n{tail}" if title else f"The build failed.\n{tail}"
        kind, hint = next(
            ((kind, hint) for pattern, kind, hint in _FAILURES if re.search(pattern, tail)),
            (EnvbuildError, ""),
        )
        if hint == _NETWORK_HINT:
            hint = advice(tail) or hint
        return kind(message, f"{hint}\n{where}".strip())

    def _last_lines(self, step: str) -> list[str]:
        """The step's output and the engine's reason. A failed cleanup never displaces them."""
        lines = list(self._lines[step])
        if self._cause and not (lines and _EXIT_STATUS.search(self._cause)):
            lines.append(self._cause)
        elif not self._cause and self._cleanup_failure:
            lines.append(self._cleanup_failure)
        for complaint in (self._own_error, self._cleanup_failure):
            if re.search(DISK_FULL, complaint) and not re.search(DISK_FULL, "\n".join(lines)):
                lines.append(complaint)
        return lines

    def _title(self, instruction: str) -> str:
        if not instruction.startswith("RUN"):
            return ""
        if "setup.sh" in instruction:
            return "Installers"
        if "system.sh" in instruction:
            return "C++ compiler"
        if source := re.search(r'build_wheel.py", "([\w-]+)', instruction):
            return source[1] + _FROM_SOURCE
        if "select_inputs.py" in instruction:
            return "Sources of extensions"
        # On Podman a package's own output can look like an instruction.
        named = re.search(r"(?:source=layers/|from=(?=\w+,source=/built))(\w+)", instruction)
        layer = self._layers.get(named[1] if named else "apt")
        return layer.title if layer else ""

    def _show_step(self, title: str) -> None:
        """BuildKit downloads beside other steps and mixes their lines, so each is shown once."""
        if self._current not in self._started_steps:
            self._started_steps.add(self._current)
            verb = "Downloading" if self._current in self._download_steps else "Building"
            self._show(f"{verb}: {title}")

    def _show(self, text: str) -> None:
        if text != self._shown:
            self._shown = text
            self._progress.step(text)

    def _count(self, title: str, text: str) -> None:
        found = re.fullmatch(r"\s*Downloaded (\S+)", text)
        layer = next((each for each in self._layers.values() if each.title == title), None)
        if found and layer and found[1] in layer.downloads:
            sizes = {n: size for n, size in layer.downloads.items() if n not in self._local}
            self._done[self._current] += sizes.get(found[1], 0)
            self._progress.downloaded(found[1], self._done[self._current], sum(sizes.values()))
