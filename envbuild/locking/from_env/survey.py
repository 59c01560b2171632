"""An environment, and the files that come nearest to it. Each departure gets a sentence."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from packaging.requirements import Requirement
from packaging.version import Version

from envbuild.locking.from_env import installed_frameworks
from envbuild.locking.from_env.installed_conda import TOOLKIT, Conda
from envbuild.locking.from_env.installed_frameworks import StandIn
from envbuild.locking.from_env.installed_packages import Installed, installed_in, unexplained
from envbuild.locking.from_env.interpreter import Interpreter, folders_of
from envbuild.locking.from_env.matching_files import Finder
from envbuild.locking.lock_entries import is_library
from envbuild.locking.solvers.query import Query
from envbuild.locking.solvers.resolvelib_solver import parsed
from envbuild.locking.solvers.solver import Solver
from envbuild.matrix.tables import GLOBAL
from envbuild.model.request import applies
from envbuild.util.errors import BadInputError

_ROUTES = {
    "user": "came from the user's own site folder, and went into the image like any other",
    "path": "came through PYTHONPATH, and went into the image like any other",
    "system": "came with the operating system, and the image has published wheels",
}
_STRAYS = {
    "path": "PYTHONPATH is set, and the code that it adds is left out unless it is a package.",
    "link": "A .pth file adds a folder to the import path, and its code is left out.",
}
# Earlier ones lack the options that an image's build gives them.
_INSTALLER = "pip>=10"
_SHOWN = 8


class Survey:
    def __init__(self, interpreter: Interpreter, python: str, solver: Solver) -> None:
        self.interpreter, self.python, self.solver = interpreter, python, solver
        self.folders = folders_of(interpreter)
        self.conda = Conda(interpreter.prefix if interpreter.sees_prefix else None)
        self.packages = installed_in(self.folders, self.conda)
        with ThreadPoolExecutor(12) as pool:
            found = pool.map(Finder(python, solver).match, self.packages.values())
            self.matches = dict(zip(self.packages, found, strict=True))
        self.files = {name: m.found for name, m in self.matches.items() if m.found}
        self.remarks = {name: m.remark for name, m in self.matches.items() if m.remark}
        """By the package that each is about."""
        self.stand_ins: list[StandIn] = []

    @property
    def platform(self) -> str | None:
        """Where it is from, unless that is x86-64 Linux."""
        tagged = {tag.platform for package in self.packages.values() for tag in package.tags}
        signs = {"macosx": "macOS", "win_": "Windows", "aarch64": "aarch64", "ppc64": "ppc64le"}
        hinted = (label for sign, label in signs.items() if any(sign in tag for tag in tagged))
        # Some wheels that serve every platform carry the tag of the one that built them.
        return self.interpreter.platform or (
            None if self.interpreter.starts else next(hinted, None)
        )

    @property
    def variant(self) -> str | None:
        found = [*(s.variant for s in self.stand_ins), *(m.variant for m in self.matches.values())]
        return next(filter(None, found), None)

    def replace_frameworks(self, asked_cuda: str | None) -> None:
        """Take a published build, with its CUDA libraries, for each that cannot be had as it is."""
        versions = {name: found.version for name, found in self.files.items()}
        bare = not (installed_frameworks.runtimes_in(versions) or self.conda.cuda)
        fitted = {found.package for found in installed_frameworks.present(self.files, self.folders)}
        for name, package in self.packages.items():
            match, foreign = self.matches[name], self.platform is not None
            wanted = installed_frameworks.needs_stand_in(package, match, self.conda.cuda, foreign)
            if wanted or (asked_cuda and bare and name in fitted and not package.origin):
                own = installed_frameworks.cuda_of_variant(package.version) or self.conda.cuda
                self._replace(package, asked_cuda or own)

    def add_builders(self) -> None:
        """Python 2's wheels are installed by the image's own pip, and so are source packages."""
        sources = any(found.is_source for found in self.files.values())
        wanted = [_INSTALLER, "setuptools", "wheel"] if sources else [_INSTALLER]
        for item in parsed(wanted if sources or self.python == "2.7" else ()):
            had = self.files.get(item.name)
            if not (had and item.specifier.contains(had.version, prereleases=True)):
                solved = self.solver.compile(Query([str(item)], [], self.python))
                for name in {item.name} | (solved.keys() - self.files.keys()):
                    self.files[name] = solved[name]
                    self.remarks[name] = (
                        f"The image has {name} {solved[name].version}, to install packages with."
                    )

    def needed_by(self, roots: Iterable[Requirement]) -> set[str]:
        """What these need in turn, as the installed packages state it."""
        waiting, seen, found = list(roots), set(), set()
        while waiting:
            item = waiting.pop()
            package, key = self.packages.get(item.name), (item.name, frozenset(item.extras))
            if package and item.name in self.files and key not in seen:
                seen.add(key)
                needs = [n for n in self._active(package, item.extras) if n.name != item.name]
                found |= {need.name for need in needs}
                waiting += needs
        return found

    def general_remarks(self) -> Iterator[str]:
        """On how the packages that were carried over got into the environment."""
        if self.platform:
            yield f"The environment is for {self.platform}, and the image is for x86-64 Linux."
        if self.interpreter.kind:
            yield f"Its Python is {self.interpreter.kind}, and the image has the usual CPython."
        carried = [package for name, package in self.packages.items() if name in self.files]
        if names := [package.name for package in carried if package.conda]:
            yield (
                f"{_some(names)} came from conda, and the image has published wheels, "
                "which may be built with other libraries."
            )
        for via, words in _ROUTES.items():
            if names := [package.name for package in carried if package.via == via]:
                yield f"{_some(names)} {words}."
        strays = unexplained(self.folders, self.packages.values())
        yield from (text for via, text in _STRAYS.items() if via in strays)
        # conda and the operating system change files, and leave their records as they were.
        own = (package for package in carried if not package.conda and package.via != "system")
        for package in filter(Installed.is_altered, own):
            yield f"Files of {package} were changed or removed, and the image has the originals."

    def conda_remarks(self, carried: Iterable[str]) -> Iterator[str]:
        replaced = TOOLKIT if self.has_wheels_cuda else ()
        for record in self.conda.others({*carried, *replaced}):
            yield f"{record.name} {record.version} is conda's alone, and is left out."

    @property
    def has_wheels_cuda(self) -> bool:
        """Whether wheels have taken the place of conda's CUDA."""
        return any(s.candidate.supply.origin in ("framework", "wheels") for s in self.stand_ins)

    def _active(self, package: Installed, extras: Iterable[str]) -> Iterator[Requirement]:
        for item in parsed(package.requires):
            with suppress(BadInputError):
                if any(applies(item, self.python, extra) for extra in ("", *extras)):
                    yield item

    def _libraries_of(self, package: Installed) -> list[str]:
        needed = self.needed_by(self._active(package, ()))
        needed |= {item.name for item in self._active(package, ())}
        return [n for n, found in self.files.items() if n in needed and is_library(n, found.file)]

    def _replace(self, package: Installed, cuda: str | None) -> None:
        framework = GLOBAL.framework_named(package.name)
        assert framework
        carried = (p for name, p in self.packages.items() if name in self.files)
        beside = {p.name: p for p in carried if p.name in framework.companions and not p.origin}
        pins = [f"{name}=={p.version.base_version}" for name, p in beside.items() if p.version]
        if new := installed_frameworks.stand_in(package, pins, cuda, self.python, self.solver):
            self.stand_ins.append(new)
            taken = self._take(new, package, beside, cuda != new.candidate.cuda)
            added = sorted(taken - beside.keys() - {new.part.build.package})
            self.remarks[package.name] = _told(new, package, cuda, added)

    def _take(
        self, new: StandIn, old: Installed, beside: Mapping[str, Installed], other_cuda: bool
    ) -> set[str]:
        """Of a stand-in's files, those that the environment has nothing in place of."""
        # Another CUDA needs its own libraries, and the old ones would overwrite their files.
        for name in (old.name, *(self._libraries_of(old) if other_cuda else ())):
            self.files.pop(name, None)
        taken = {
            name: found
            for name, found in new.files.items()
            if name not in ("pip", *new.part.framework.requires)
            if name not in self.files
            or name in beside
            or (other_cuda and is_library(name, found.file))
        }
        self.files |= taken
        for name, found in taken.items():
            self.remarks.pop(name, None)
            had = self.packages.get(name)
            if had and had.version != Version(found.version) and not is_library(name, found.file):
                self.remarks[name] = f"The image has {name} {found.version} in place of {had}."
            elif had and had.origin:
                self.remarks[name] = f"The image has the published {had} in place of a local one."
        return set(taken)


def _told(new: StandIn, old: Installed, cuda: str | None, added: list[str]) -> str:
    package = new.part.build.package
    now = f"{package} {new.files[package].version}"
    text = f"The image has {now} for CUDA {new.candidate.cuda}"
    if old.conda or now != str(old):
        text += " in place of " + "conda's " * bool(old.conda) + str(old)
        text += f" for CUDA {cuda}" if cuda not in (None, new.candidate.cuda) else ""
    return text + (f", with its own {_some(added)}." if added else ".")


def _some(names: list[str]) -> str:
    if len(names) > _SHOWN + 1:
        names = [*names[:_SHOWN], f"{len(names) - _SHOWN} more packages"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
