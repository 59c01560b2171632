"""Following the output of a BuildKit or Podman build, to show progress and to explain a failure."""

import re
from collections import defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from packaging.utils import canonicalize_name

from envbuild.image.build_errors import (
    add_log_path,
    make_run_step_error,
    make_source_build_error,
    make_step_error,
)
from envbuild.image.layers import DEBIAN_PACKAGES, ImageLayer
from envbuild.image.render_context import BuildContext
from envbuild.indexes.download_errors import DISK_FULL
from envbuild.model.application import ImageSettings
from envbuild.util.errors import EnvbuildError, UnavailableError
from envbuild.util.progress import Progress

_LINES_KEPT_PER_STEP = 12
_MAX_LINE_LENGTH = 300
_MAX_COMMAND_IN_TITLE = 120

# BuildKit starts each line with a step number. A line from the step's command also has a time.
_BUILDKIT_LINE = re.compile(r"#(?P<id>[0-9]+) (?:(?P<time>[0-9]+\.[0-9]+) ?)?(?P<text>.*)")
_INSTRUCTION = re.compile(r"(?:\[[^]]+\] )?(?:STEP [0-9/]+: )?((?:RUN|COPY|ADD|FROM|ENV) .*)")
_ENGINE_STATUS = re.compile(r"sha256:\w+$|DONE |CACHED$|ERROR: |CANCELED$|--> ")
_PODMAN_STEP_END = re.compile(r"--> [0-9a-f]+")
_SAVING_IMAGE = re.compile(r"exporting to image|(?:\[[0-9/]+\] )?COMMIT ")
_DOWNLOAD_LINE = re.compile(r"Downloading [0-9]+ files|\s*Downloaded (?P<name>\S+)")
_ERROR_LINE = re.compile(r"(#[0-9]+ )?(ERROR|Error|error): ")
# Podman's error has any failure of its cleanup first, then the whole instruction, then the cause.
_PODMAN_STEP_ERROR = re.compile(
    r'Error: .*?(?:building at STEP "(?P<instruction>(?:[^"\\]|\\.)*)"'
    r"|committing container for step \{.*\}): (?P<reason>.*)"
)
_CLEANUP_ERROR = re.compile(
    r'(?:time="[^"]*" level=\w+ msg=|(?:ERRO|WARN)\[[0-9]+\] )'
    r".*(?i:un?mount|clean(?:ing)? ?up|delet|detaching|removing)"
    r"|Error: .*(?i:un?mount|deleting build container)"
)
_EXIT_STATUS = re.compile(r"exit status [0-9]+$|exit code: [0-9]+$")
_ENGINE_STOPPED = re.compile(
    r"Cannot connect to the Docker daemon|failed to receive status|error reading from server"
)

# These recognise the instructions that Dockerfile.j2, Dockerfile.base and debian_stages.py write.
_DOWNLOAD_COMMAND = re.compile(r"/download(_debs)?\.sh |DOWNLOAD_TO=")
_SOURCE_BUILD_COMMAND = re.compile(r'build_wheel.py", "([\w-]+)')
_RUN_STEP_COMMAND = re.compile(r'run_step.py", "([0-9]+)')
_LAYER_MOUNT = re.compile(r"(?:source=layers/|from=(?=\w+,source=/built))(\w+)")
_SCRIPT_TITLES = {
    "setup.sh": "Installers",
    "downloads-build": "C++ compiler",
    "system.sh": "System packages",
    "source=layers/system,": "System packages",
    "restore_static.sh": "Static libraries",
    "select_inputs.py": "Sources of extensions",
}


@dataclass
class _BuildStep:
    """What is known about one instruction of the running build."""

    title: str = ""
    """The step's title in the progress display, or empty if the step is not shown."""
    layer: ImageLayer | None = None
    source_package: str | None = None
    """The name of the package that the step builds from source, if any."""
    is_run_step: bool = False
    """Whether it is one of the project's own ``run`` steps."""
    is_download: bool = False
    is_announced: bool = False
    last_lines: deque[str] = field(default_factory=lambda: deque(maxlen=_LINES_KEPT_PER_STEP))


class BuildLog:
    """Reads the output of a build, to show its progress and to explain a failure."""

    def __init__(
        self, context: BuildContext, local_wheels: Collection[str], progress: Progress
    ) -> None:
        """``local_wheels`` are the paths of the wheels in the context, which need no download."""
        self._progress = progress
        self._settings = context.application.settings if context.application else ImageSettings()
        self._layers = {
            layer.name: layer for layer in (*context.layers, *context.build_only_layers)
        }
        self._local_packages = {
            canonicalize_name(Path(path).name.partition("-")[0]) for path in local_wheels
        }
        # The key is BuildKit's step number, or the line with which Podman starts the step.
        self._steps: dict[str, _BuildStep] = defaultdict(_BuildStep)
        self._current_step = self._steps[""]
        self._unfinished_steps: list[_BuildStep] = []
        self._failed_step: _BuildStep | None = None
        # BuildKit downloads several layers at once, so their files are counted together. Each key
        # is a layer's name and a package's.
        self._download_sizes: dict[tuple[str, str], int] = {}
        self._downloaded: set[tuple[str, str]] = set()
        self._shown_title = ""
        self._last_error_line = ""
        self._engine_reason = ""
        """Why the step failed, in the engine's words."""
        self._cleanup_error = ""

    def read_line(self, line: str) -> None:
        """Process the next line of the build's output."""
        text = line.rstrip()
        podman_error = _PODMAN_STEP_ERROR.match(text)
        if podman_error:
            self._engine_reason = self._engine_reason or podman_error["reason"]
            self._failed_step = self._failed_step or self._find_step(podman_error["instruction"])
            return
        if _CLEANUP_ERROR.match(text):
            self._cleanup_error = self._cleanup_error or text
            return
        if _ERROR_LINE.match(text):
            self._last_error_line = text
        buildkit_line = _BUILDKIT_LINE.fullmatch(text)
        if buildkit_line:
            self._read_buildkit_line(buildkit_line)
        elif not self._failed_step:
            # After a step has failed, BuildKit only repeats its output in unnumbered lines.
            self._read_unnumbered_line(text)

    def explain_failure(self, log_path: Path) -> EnvbuildError:
        """Return the error to raise for this build, which has failed."""
        # If the engine itself stopped, the failed step's output may show nothing wrong.
        if _ENGINE_STOPPED.search(self._last_error_line):
            return UnavailableError(
                f"The engine stopped during the build: {self._last_error_line[:_MAX_LINE_LENGTH]}",
                add_log_path("Start it, and run the same command.", log_path),
            )
        step = self._failed_step or self._current_step
        output = "\n".join(f"  {_shorten_line(line)}" for line in self._failure_lines(step))
        if step.is_run_step:
            return make_run_step_error(step.title, output, log_path, network=self._settings.network)
        if step.source_package:
            return make_source_build_error(step.source_package, step.title, output, log_path)
        return make_step_error(step.title, output, log_path)

    def _read_buildkit_line(self, line: re.Match[str]) -> None:
        self._current_step = self._steps[line["id"]]
        text = line["text"]
        if line["time"]:
            if _SAVING_IMAGE.match(text):
                self._show_title("Saving the image")
            elif text:
                self._add_output(text)
            return
        if text.startswith("ERROR") and not self._failed_step:
            self._failed_step = self._current_step
            self._engine_reason = text
        instruction = _INSTRUCTION.fullmatch(text)
        if instruction:
            self._identify_step(self._current_step, instruction[1])
        elif _SAVING_IMAGE.match(text):
            self._show_title("Saving the image")
        elif text and not _ENGINE_STATUS.match(text):
            self._add_output(text)

    def _read_unnumbered_line(self, text: str) -> None:
        instruction = _INSTRUCTION.fullmatch(text)
        if instruction:
            self._current_step = self._steps[text]
            self._identify_step(self._current_step, instruction[1])
            if instruction[1].startswith("RUN"):
                self._unfinished_steps.append(self._current_step)
        elif _PODMAN_STEP_END.fullmatch(text):
            self._resume_waiting_step()
        elif _SAVING_IMAGE.match(text):
            self._show_title("Saving the image")
        elif text and not _ENGINE_STATUS.match(text):
            self._add_output(text)
        elif text.startswith("ERROR"):
            step = self._current_step
            if step.is_run_step or not step.last_lines:
                step.last_lines.append(text)

    def _find_step(self, instruction: str | None) -> _BuildStep | None:
        """Return the latest step that Podman started with this instruction.

        After a step has failed, Podman may start steps of another stage before it reports the
        error. So the failed step need not be the current one.
        """
        if not instruction:
            return None
        wanted = _strip_quoting(instruction)
        for first_line, step in reversed(self._steps.items()):
            if _strip_quoting(first_line).endswith(wanted):
                return step
        return None

    def _resume_waiting_step(self) -> None:
        """Podman announces a step, and may then build the stages that it mounts before it runs."""
        steps = [step for step in self._unfinished_steps if step is not self._current_step]
        self._unfinished_steps = steps
        if steps:
            self._current_step = steps[-1]

    def _identify_step(self, step: _BuildStep, instruction: str) -> None:
        if not instruction.startswith("RUN"):
            return
        run_step = _RUN_STEP_COMMAND.search(instruction)
        number = int(run_step[1]) if run_step else 0
        if 0 < number <= len(self._settings.run):
            command = " ".join(self._settings.run[number - 1].split())
            if len(command) > _MAX_COMMAND_IN_TITLE:
                command = f"{command[:_MAX_COMMAND_IN_TITLE]} ..."
            step.is_run_step = True
            step.title = f"run step {number} of [image], `{command}`"
            return
        step.is_download = _DOWNLOAD_COMMAND.search(instruction) is not None
        for script, title in _SCRIPT_TITLES.items():
            if script in instruction:
                step.title = title
                return
        source_build = _SOURCE_BUILD_COMMAND.search(instruction)
        if source_build:
            step.source_package = source_build[1]
            step.title = f"{step.source_package}, from source"
            return
        # Only the steps for Debian packages mount no layer. The name may also be unknown, since
        # on Podman a package's own output can look like an instruction.
        mount = _LAYER_MOUNT.search(instruction)
        step.layer = self._layers.get(mount[1] if mount else DEBIAN_PACKAGES.name)
        if step.layer:
            step.title = step.layer.type.title

    def _add_output(self, text: str) -> None:
        step = self._current_step
        step.last_lines.append(text)
        # A step is announced at its first output, so a cached step is never shown. It is announced
        # only once, since BuildKit runs steps in parallel and mixes their lines.
        if step.title and not step.is_announced:
            step.is_announced = True
            verb = "Downloading" if step.is_download else "Building"
            self._show_title(f"{verb}: {step.title}")
        download = _DOWNLOAD_LINE.fullmatch(text)
        if download and step.layer:
            self._count_download(step.layer, download["name"])

    def _count_download(self, layer: ImageLayer, package: str | None) -> None:
        """Add a layer's files to the total, and report ``package`` as downloaded, if given."""
        for name, size in layer.contents.file_sizes.items():
            if name not in self._local_packages:
                self._download_sizes[layer.name, name] = size
        if package and (layer.name, package) in self._download_sizes:
            self._downloaded.add((layer.name, package))
            done = sum(self._download_sizes[key] for key in self._downloaded)
            self._progress.downloaded(package, done, sum(self._download_sizes.values()))

    def _show_title(self, title: str) -> None:
        if title != self._shown_title:
            self._shown_title = title
            self._progress.step(title)

    def _failure_lines(self, step: _BuildStep) -> list[str]:
        """Return the lines that explain a failure: the step's last output and the engine's reason.

        An error from the engine's cleanup is added only if the engine gave no other reason, or if
        the error is about a full disk.
        """
        lines = list(step.last_lines)
        if self._engine_reason:
            # A bare exit status adds nothing to the step's own output.
            if not lines or not _EXIT_STATUS.search(self._engine_reason):
                lines.append(self._engine_reason)
        elif self._cleanup_error:
            lines.append(self._cleanup_error)
        # A full disk is always shown, wherever it was reported.
        for error_line in (self._last_error_line, self._cleanup_error):
            if re.search(DISK_FULL, error_line) and not re.search(DISK_FULL, "\n".join(lines)):
                lines.append(error_line)
        return lines


def _strip_quoting(instruction: str) -> str:
    """Remove the spaces and the JSON syntax, in which Podman's two copies of a step differ."""
    return re.sub(r'[\s"\\,\[\]]', "", instruction)


def _shorten_line(line: str) -> str:
    """Cut the middle out of a long line. The end is kept, since it often gives an error's cause."""
    if len(line) <= _MAX_LINE_LENGTH:
        return line
    half = _MAX_LINE_LENGTH // 2
    return f"{line[:half]} ... {line[-half:]}"
