"""Choose which files go into a bundle, and the path of each inside the bundle.

``file_contents`` then reads and redacts the chosen files.
"""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from envbuild.bundles import layout
from envbuild.bundles.archive import MAX_NAME_LENGTH, is_portable_name
from envbuild.bundles.command_paths import (
    is_script,
    is_system_path,
    iter_possible_paths,
    translate_program,
)
from envbuild.projects.files.file_selection import (
    Omission,
    ProjectFiles,
    check_included_paths,
    select_project_files,
)
from envbuild.util.errors import BadInputError, quoted
from envbuild.util.progress import human_size
from envbuild.util.secret_files import is_private_path

_MAX_FILES = 5000
# 100 characters are reserved for the prefix in the archive: the top-level folder and files/.
_MAX_PATH_LENGTH = MAX_NAME_LENGTH - 100
_MAY_BE_SECRET = "it may hold credentials"
_TOO_MUCH_HINT = "Include only what the failure needs. -v mounts data without packing it."
_CLASH_HINT = "Run repro from a folder that contains both."


class FileChoice:
    """Selects the local files to copy into a bundle.

    These are the paths in ``include``, and the scripts that the command names. In the container,
    they are placed in the command's working folder.
    """

    paths: dict[str, Path]
    """The local path of each chosen file, keyed by its path in the container's working folder."""
    left_out: dict[Path, str]
    """The files that will not be put into the bundle, each with the reason."""
    omitted: dict[Path, Omission]
    """The files that an ignore rule, such as .gitignore, left out. ``--include`` can add them."""
    command: list[str]
    """The command, with local paths rewritten to the matching paths in the container."""
    not_included: list[str]
    """The paths in the command's arguments that exist on this machine, but not in the bundle."""

    def __init__(self, command: Sequence[str], include: Sequence[Path], bundle_path: Path) -> None:
        check_included_paths(include, allow_folders=True)
        self._include = include
        self._bundle_path = bundle_path.resolve()
        self._roots: dict[Path, str] = {}
        """The paths from ``--include`` and the command's scripts, before folders are expanded.

        Each maps to its path in the container's working folder.
        """
        self.paths = {}
        self.left_out = {}
        self.omitted = {}

        for path in include:
            self._add_root(path)
        words = [translate_program(command[0]), *command[1:]]
        for script in self._iter_scripts(words):
            self._add_root(script)
        self.command = [self.translate_paths(word) for word in words]

        mentioned = dict.fromkeys(path for word in words[1:] for path in iter_possible_paths(word))
        self.not_included = [
            path
            for path in mentioned
            if os.path.exists(path)
            and not self._find_bundled_path(path)
            and not is_system_path(path)
        ]
        self._check_limits()

    def translate_paths(self, argument: str) -> str:
        """Rewrite the absolute and ``..`` paths in an argument so that they work in the container.

        For example, ``--data=/project/a.csv`` becomes ``--data=./a.csv`` if that file is bundled
        and ``/project`` is the current folder.
        """
        for text in iter_possible_paths(argument):
            if not text.startswith(("/", "..")):
                continue
            path = Path(os.path.abspath(text))
            # A folder such as $PWD is not added itself, but exists if a file below it was added.
            contains_a_root = any(root.is_relative_to(path) for root in self._roots)
            if text.startswith("/") and path.is_relative_to(Path.cwd()) and contains_a_root:
                bundled_path: str | None = self._choose_bundled_path(path)
            else:
                bundled_path = self._find_bundled_path(path)
            if bundled_path:
                argument = argument.replace(text, f"./{bundled_path}".removesuffix("/."))
        return argument

    def _iter_scripts(self, words: Sequence[str]) -> Iterator[Path]:
        """Yield the scripts that a command names by path, or as a module after ``-m``."""
        for previous, word in zip(["", *words], words, strict=False):
            for path in iter_possible_paths(word):
                if os.path.isfile(path) and not is_system_path(path) and is_script(Path(path)):
                    yield Path(path)
            if previous == "-m" and re.fullmatch(r"\w+(\.\w+)*", word):
                yield from self._iter_module_files(Path(word.partition(".")[0]))

    def _iter_module_files(self, package: Path) -> Iterator[Path]:
        if os.path.isfile(f"{package}.py"):
            yield package.with_suffix(".py")
        elif os.path.isdir(package):
            listing = self._list_folder(package)
            for name in listing.files:
                # A link is bundled as a copy of its target, so the target must be allowed too.
                target = os.path.relpath((package / name).resolve(), listing.folder)
                if name.endswith(".py") and target in listing.files:
                    yield package / name

    def _list_folder(self, folder: Path) -> ProjectFiles:
        """List the files of a folder that may be bundled.

        Files that an ignore rule such as .gitignore excludes are recorded in ``self.left_out``.
        """
        listing = select_project_files(folder, self._include, project=Path.cwd())
        for name, reason in listing.left_out.items():
            path = Path(os.path.abspath(folder / name))
            if path not in self.paths.values():
                self.omitted[path] = reason
                self.left_out[path] = str(reason)
                if reason == Omission.GIT_IGNORED:
                    self.left_out[path] += ", so it must be named by itself"
        return listing

    def _add_root(self, given: Path) -> None:
        """Add a file to the bundle, or a folder together with the files in it."""
        root = Path(os.path.abspath(given))
        if root in self._roots:
            return
        if root in Path.cwd().parents:
            raise BadInputError(
                f"{given} contains the current folder, so it cannot be included below it.",
                "Run repro from there.",
            )
        bundled_path = self._choose_bundled_path(root)
        self._roots[root] = bundled_path
        # A file that is named by itself is included even if git ignores it.
        self.left_out.pop(root, None)
        self.omitted.pop(root, None)
        if any(is_private_path(_strip_common_parent(path)) for path in (root, root.resolve())):
            self.left_out[root] = _MAY_BE_SECRET
        elif root.is_dir():
            self._add_folder(root, bundled_path)
        elif root.is_file():
            self._add_file(root, bundled_path)
        else:
            raise BadInputError(
                f"{given} is neither a file nor a folder, so it cannot be included."
            )

    def _add_folder(self, folder: Path, bundled_path: str) -> None:
        listing = self._list_folder(folder)
        real_folder = folder.resolve()
        for name, status in listing.files.items():
            if stat.S_ISDIR(status.st_mode) or layout.is_desktop_metadata(name):
                continue
            path = folder / name
            target = Path(os.path.realpath(path))
            if not target.is_relative_to(real_folder) or not target.is_file():
                self.left_out[path] = "it is a link to a folder, or to something outside"
                continue
            target_name = target.relative_to(real_folder)
            if is_private_path(Path(name)) or is_private_path(target_name):
                self.left_out[path] = _MAY_BE_SECRET
            elif target_name.as_posix() not in listing.files:
                self.left_out[path] = "it is a link to a file that is left out"
            elif target != self._bundle_path:
                self._add_file(path, str(PurePosixPath(bundled_path, name)))

    def _add_file(self, path: Path, bundled_path: str) -> None:
        if not is_portable_name(bundled_path) or len(bundled_path) > _MAX_PATH_LENGTH:
            self.left_out[path] = "its name cannot be stored in an archive"
            return
        first_path = self.paths.setdefault(bundled_path, path)
        if first_path != path:
            raise BadInputError(
                f"{first_path} and {path} would both be {quoted(bundled_path)} in the bundle.",
                _CLASH_HINT,
            )

    def _find_bundled_path(self, path: str | Path) -> str | None:
        """Return where a local path will be in the container, or None if it is not in the bundle.

        The result is relative to the command's working folder. A path counts as being in the bundle
        if it was added, or lies inside a folder that was added.
        """
        absolute = Path(os.path.abspath(path))
        for root, bundled_root in self._roots.items():
            if absolute.is_relative_to(root):
                return str(PurePosixPath(bundled_root, absolute.relative_to(root)))
        return None

    def _choose_bundled_path(self, path: Path) -> str:
        """Choose where a local path will be in the container, relative to the working folder.

        A path inside the current folder or an added folder keeps its relative position. Any other
        path keeps only its last component, so ``/data/a.csv`` becomes ``a.csv``.
        """
        bundled_path = self._find_bundled_path(path)
        if bundled_path:
            return bundled_path
        # The shell's name for the current folder may go through a link.
        for folder in (Path.cwd(), Path(os.environ.get("PWD") or ".")):
            if path.is_relative_to(folder) and folder.resolve() == Path.cwd():
                return path.relative_to(folder).as_posix()
        return path.name or "."

    def _check_limits(self) -> None:
        if len(self.paths) > _MAX_FILES:
            raise BadInputError(
                f"{len(self.paths):,} files would be included, and the limit is {_MAX_FILES:,}.",
                _TOO_MUCH_HINT,
            )
        sizes = {name: path.stat().st_size for name, path in self.paths.items()}
        total_size = sum(sizes.values())
        if total_size > layout.MAX_FILES_SIZE:
            largest = max(sizes, key=sizes.__getitem__)
            raise BadInputError(
                f"The files to include are {human_size(total_size)}, and the limit is "
                f"{human_size(layout.MAX_FILES_SIZE)}. The largest is {largest}.",
                _TOO_MUCH_HINT,
            )
        clashes = layout.list_parent_folders(self.paths) & self.paths.keys()
        if clashes:
            raise BadInputError(
                f"{quoted(min(clashes))} would be both a file and a folder in the bundle.",
                _CLASH_HINT,
            )


def format_local_path(path: Path) -> str:
    """Return a path for a message: relative to the current folder if possible, and valid UTF-8."""
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return os.fsencode(path).decode(errors="replace")


def _strip_common_parent(path: Path) -> Path:
    """Remove the leading folders that a path has in common with the current folder.

    The caller looks for names such as ``secret`` in what remains. The whole project may lie in a
    folder with such a name, and that must not exclude all of its files.
    """
    return path.relative_to(os.path.commonpath([path, Path.cwd()]))
