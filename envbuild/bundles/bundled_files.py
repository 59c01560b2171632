"""Gathering the files that a command needs, less what is private."""

import ast
import codecs
import os
import re
import shlex
import shutil
import stat
import tarfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO

from envbuild.bundles import archive, redaction
from envbuild.bundles.bundle import MAX_FILES_SIZE, is_litter
from envbuild.bundles.redaction import Scrubber
from envbuild.bundles.spool import MAX_IN_MEMORY, Spool
from envbuild.projects.files.file_selection import (
    Omission,
    ProjectFiles,
    check_included_paths,
    select_project_files,
)
from envbuild.util.errors import BadInputError, is_disk_full, quoted
from envbuild.util.progress import human_size

MAX_FILES = 5000
_LONGEST_SECRET = 2**15
_UTF16_MARKS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_SCRIPTS = (".py", ".sh", ".bash", ".ipynb", ".m", ".cu", ".c", ".cc", ".cpp")
_SYSTEM = ("/bin", "/usr/bin", "/usr/local/bin")
_LESS = "Include only what the failure needs. -v mounts data without packing it."


@dataclass
class Choice:
    """Which of this machine's files go where in the working folder. None has been read yet."""

    command: list[str] = field(default_factory=list)
    """With its paths as they are in the container."""
    paths: dict[str, Path] = field(default_factory=dict)
    left_out: dict[Path, str] = field(default_factory=dict)
    """With the reason."""
    unnamed: list[str] = field(default_factory=list)
    """Words of the command that name a file here, and none in the bundle."""
    include: Sequence[Path] = ()
    omitted: dict[Path, Omission] = field(default_factory=dict)
    """What ``project_files`` left out of the folders that were looked into."""
    _roots: dict[Path, str] = field(default_factory=dict)

    def files_in(self, folder: Path) -> ProjectFiles:
        """List a folder's files that may go in, and record the others."""
        found = select_project_files(folder, self.include, project=Path.cwd())
        for name, reason in found.left_out.items():
            path = Path(os.path.abspath(folder / name))
            if path not in self.paths.values():
                self.omitted[path] = reason
                self.left_out[path] = str(reason)
                if reason == Omission.GIT_IGNORED:
                    self.left_out[path] += ", so it must be named by itself"
        return found

    def add(self, given: Path, bundle: Path) -> None:
        root = Path(os.path.abspath(given))
        if root in self._roots:
            return
        if root in Path.cwd().parents:
            raise BadInputError(
                f"{given} holds the current folder, so it cannot go in below it.",
                "Run repro from there.",
            )
        place = self._roots[root] = self._place(root)
        self.left_out.pop(root, None)
        self.omitted.pop(root, None)
        if redaction.is_private(_own_part(root)) or redaction.is_private(_own_part(root.resolve())):
            self.left_out[root] = "it may hold credentials"
        elif root.is_dir():
            found = self.files_in(root)
            for name, facts in found.files.items():
                if not stat.S_ISDIR(facts.st_mode) and not is_litter(name):
                    self._add_found(root, name, found, place, bundle)
        elif root.is_file():
            self._take(place, root)
        else:
            raise BadInputError(
                f"{given} is neither a file nor a folder, so it cannot be included."
            )

    def place_of(self, word: str) -> str | None:
        path = Path(os.path.abspath(word))
        root = next((root for root in self._roots if path.is_relative_to(root)), None)
        return str(PurePosixPath(self._roots[root], path.relative_to(root))) if root else None

    def moved(self, word: str) -> str:
        """With the paths in it as they are in the container."""
        for name in _names(word):
            path = Path(os.path.abspath(name))
            holds_files = any(root.is_relative_to(path) for root in self._roots)
            is_near = path.is_relative_to(Path.cwd()) and holds_files and name.startswith("/")
            place = self._place(path) if is_near else self.place_of(name)
            if place and name.startswith(("/", "..")):
                word = word.replace(name, f"./{place}".removesuffix("/."))
        return word

    def _place(self, root: Path) -> str:
        """What lies outside the current folder goes in under its own name."""
        if known := self.place_of(str(root)):
            return known
        for folder in (Path.cwd(), Path(os.environ.get("PWD") or ".")):
            if root.is_relative_to(folder) and folder.resolve() == Path.cwd():
                return root.relative_to(folder).as_posix()
        return root.name or "."

    def _add_found(
        self, root: Path, name: str, found: ProjectFiles, place: str, bundle: Path
    ) -> None:
        path = root / name
        target, within = Path(os.path.realpath(path)), root.resolve()
        if not target.is_relative_to(within) or not target.is_file():
            self.left_out[path] = "it is a link to a folder, or to something outside"
        elif redaction.is_private(Path(name)) or redaction.is_private(target.relative_to(within)):
            self.left_out[path] = "it may hold credentials"
        elif target.relative_to(within).as_posix() not in found.files:
            self.left_out[path] = "it is a link to a file that is left out"
        elif target != bundle:
            self._take(str(PurePosixPath(place, name)), path)

    def _take(self, place: str, path: Path) -> None:
        if not archive.is_portable(place) or len(place) > archive.MAX_NAME - 100:
            self.left_out[path] = "its name cannot go into an archive"
        elif self.paths.setdefault(place, path) != path:
            raise BadInputError(
                f"{self.paths[place]} and {path} would both be {quoted(place)} in the bundle.",
                "Run repro from a folder that holds both.",
            )


@dataclass
class Contents:
    files: dict[str, bytes | Path] = field(default_factory=dict)
    """A large file is the path of its copy in ``spool``."""
    spool: Spool = field(default_factory=Spool)
    executable: list[str] = field(default_factory=list)
    edited: dict[str, str] = field(default_factory=dict)
    """What was replaced in a file's copy."""

    def add(self, place: str, content: bytes | Path, original: Path) -> None:
        self.files[place] = content
        if original.stat().st_mode & stat.S_IXUSR:
            self.executable.append(place)


def choose(command: Sequence[str], include: Sequence[Path], bundle: Path) -> Choice:
    """The paths to include, and the scripts that the command names."""
    check_included_paths(include, allow_folders=True)
    choice = Choice(include=include)
    for path in include:
        choice.add(path, bundle.resolve())
    words = [_program(command[0]), *command[1:]]
    for script in _scripts(words, choice):
        choice.add(script, bundle.resolve())
    choice.command = [choice.moved(word) for word in words]
    choice.unnamed = [
        name
        for name in dict.fromkeys(name for word in words[1:] for name in _names(word))
        if os.path.exists(name) and not choice.place_of(name) and not _is_systems(name)
    ]
    _check_limits(choice)
    return choice


def read(choice: Choice, scrubber: Scrubber) -> Contents:
    """What turns out to be private moves to ``choice.left_out``."""
    contents = Contents()
    for place, path in sorted(choice.paths.items()):
        try:
            content = _read_or_copy(path, contents.spool, scrubber)
        except OSError as error:
            if is_disk_full(error):
                raise
            raise BadInputError(f"Cannot read {path}: {error.strerror}.") from error
        if isinstance(content, Path):
            contents.add(place, content, path)
            continue
        encoding = _encoding(content)
        if redaction.is_private_key(content) or (not encoding and scrubber.finds_secret(content)):
            choice.left_out[path] = "it holds a key or a credential"
            continue
        if encoding:
            text = content.decode(encoding, "surrogateescape")
            safe = scrubber.without_secrets(text, is_python=place.endswith((".py", ".ipynb")))
            if (homeless := scrubber.without_home(safe)) != text:
                what = "a credential" if safe != text else "your home folder"
                contents.edited[place] = f"{what} on {_lines_changed(text, homeless)}"
                before, content = content, homeless.encode(encoding, "surrogateescape")
                if place.endswith(".py") and _parses(before) and not _parses(content):
                    raise BadInputError(
                        f"{path} has what seems to be {contents.edited[place]}, and would not run "
                        "without it.",
                        "Change it there, and give any secret with -e.",
                    )
        contents.add(place, content, path)
    return contents


def _read_or_copy(path: Path, spool: Spool, scrubber: Scrubber) -> bytes | Path:
    """Return a file's content, or for a large file with nothing to hide, the path of a copy."""
    if path.stat().st_size <= MAX_IN_MEMORY:
        return path.read_bytes()
    # The copy is what gets checked, run and packed, whatever happens to the file meanwhile.
    copy = shutil.copyfile(path, spool.new_path())
    return copy.read_bytes() if _may_need_editing(copy, scrubber) else copy


def _may_need_editing(path: Path, scrubber: Scrubber) -> bool:
    """Look through a large file for secrets and the home folder."""
    with path.open("rb") as file:
        for piece in _overlapping_pieces(file):
            if redaction.is_private_key(piece) or piece.startswith(tuple(_UTF16_MARKS)):
                return True
            if b"\0" in piece:
                is_found = scrubber.finds_secret(piece)
            else:
                text = piece.decode("utf-8", "surrogateescape")
                is_found = scrubber.setting(text) != text
            if is_found:
                return True
    return False


def refuse_own_secrets(package: str, source_archive: Path, scrubber: Scrubber) -> None:
    """Refuse to enclose a local package that holds one of the user's secrets.

    The lock has the archive's hash, so the secret cannot be replaced as it is in other files.
    """
    with tarfile.open(source_archive) as members:
        for member in members:
            file = members.extractfile(member) if member.isfile() else None
            if file and any(map(scrubber.finds_own_secret, _overlapping_pieces(file))):
                raise BadInputError(
                    f"{quoted(member.name.partition('/')[2])} in {package} holds a secret of your "
                    "environment or .env file, and the bundle would have it unedited.",
                    "Take the secret out, or name that file in the package's .dockerignore.",
                )


def _overlapping_pieces(file: IO[bytes]) -> Iterator[bytes]:
    """Read a file in pieces that overlap, so that any secret lies whole in one of them."""
    piece = b""
    while more := file.read(archive.CHUNK):
        piece = piece[-_LONGEST_SECRET:] + more
        yield piece


def _lines_changed(before: str, after: str) -> str:
    kept = set(after.split("\n"))
    numbers = [str(n) for n, line in enumerate(before.split("\n"), 1) if line not in kept]
    more = " and more" * (len(numbers) > 5)
    return f"line{'s' * (len(numbers) > 1)} {', '.join(numbers[:5])}{more}"


def _parses(source: bytes) -> bool:
    with (
        warnings.catch_warnings(action="ignore"),
        suppress(SyntaxError, ValueError, RecursionError),
    ):
        return bool(ast.parse(source))
    return False


def named_in(error: str, folders: Iterable[Path]) -> list[Path]:
    """The module or file here that an error says it misses."""
    found = re.search(r"(No module named|No such file or directory:) '?([\w./-]+)", error)
    if not found:
        return []
    module = found[2].replace(".", "/")
    names = [f"{module}.py", module] if found[1].endswith("named") else [found[2]]
    paths = {Path(os.path.abspath(folder / name)) for folder in folders for name in names}
    return sorted(filter(os.path.exists, paths))


def _encoding(content: bytes) -> str | None:
    """One that gives the same bytes back. None for a file that is not text."""
    if wide := _UTF16_MARKS.get(content[:2]):
        with suppress(UnicodeError):
            content.decode(wide)
            return wide
    return None if b"\0" in content else "utf-8"


def _own_part(path: Path) -> Path:
    """Less the folders above the current one: a project may well lie within one called secret."""
    cwd = Path.cwd()
    return path.relative_to(
        next(above for above in (cwd, *cwd.parents) if path.is_relative_to(above))
    )


def _program(word: str) -> str:
    """``.venv/bin/python`` means the image's Python."""
    folder = Path(os.path.abspath(word)).parent
    in_environment = any(os.path.exists(folder.parent / m) for m in ("pyvenv.cfg", "conda-meta"))
    if "/" in word and folder.name == "bin" and (in_environment or str(folder) in _SYSTEM):
        return re.sub(r"^python[0-9.]+$", "python", Path(word).name)
    return word


def _names(word: str) -> Iterator[str]:
    """What a word may name: it may be an option with a value, a pytest id, or a shell's script."""
    pieces = [word]
    if not os.path.exists(word):
        with suppress(ValueError):
            lexer = shlex.shlex(word, posix=True, punctuation_chars=True)
            lexer.whitespace_split = True
            pieces = list(lexer)
    for piece in pieces:
        name = piece if os.path.exists(piece) else piece.rpartition("=")[2]
        if name := name.partition("::")[0]:
            yield name


def _scripts(words: Sequence[str], choice: Choice) -> Iterator[Path]:
    for previous, word in zip(["", *words], words, strict=False):
        for name in _names(word):
            if os.path.isfile(name) and not _is_systems(name) and _is_script(Path(name)):
                yield Path(name)
        if previous == "-m" and re.fullmatch(r"\w+(\.\w+)*", word):
            package = Path(word.partition(".")[0])
            if os.path.isfile(f"{package}.py"):
                yield package.with_suffix(".py")
            elif os.path.isdir(package):
                found = choice.files_in(package)
                for name in found.files:
                    # A link goes in as a copy of its target, which must be fit to go in itself.
                    target = os.path.relpath((package / name).resolve(), found.folder)
                    if name.endswith(".py") and target in found.files:
                        yield package / name


def _is_script(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return path.suffix.lower() in _SCRIPTS or file.read(2) == b"#!"
    return path.suffix.lower() in _SCRIPTS


def _is_systems(name: str) -> bool:
    """The container has its own."""
    folders = (*_SYSTEM, "/dev", "/etc", "/proc", "/sys", "/run")
    return name in (".", "..", "/", "/tmp") or any(Path(name).is_relative_to(f) for f in folders)


def _check_limits(choice: Choice) -> None:
    if len(choice.paths) > MAX_FILES:
        raise BadInputError(
            f"{len(choice.paths):,} files would be included, and the limit is {MAX_FILES:,}.", _LESS
        )
    sizes = {place: path.stat().st_size for place, path in choice.paths.items()}
    if sum(sizes.values()) > MAX_FILES_SIZE:
        raise BadInputError(
            f"The files to include are {human_size(sum(sizes.values()))}, and the limit is "
            f"{human_size(MAX_FILES_SIZE)}. The largest is {max(sizes, key=sizes.__getitem__)}.",
            _LESS,
        )
    folders = {str(parent) for place in sizes for parent in PurePosixPath(place).parents}
    if both := folders & sizes.keys():
        raise BadInputError(
            f"{quoted(min(both))} would be both a file and a folder in the bundle.",
            "Run repro from a folder that holds both.",
        )
