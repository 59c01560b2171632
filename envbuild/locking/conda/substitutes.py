"""List the ways to provide one conda package, from what was asked for to leaving it out.

A package of a well-known channel that is closed may be replaced: by another build of the same
release, or by its wheel. So may a package in an export, which often comes from another platform.
Any larger change needs the user's consent, so it becomes a suggestion in a refusal.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from envbuild.indexes.conda_channels import find_public_channel
from envbuild.indexes.conda_solver import CondaRecord
from envbuild.locking.conda.conda_request import Change, CondaRequest
from envbuild.locking.conda.listing import PackageListing
from envbuild.matrix.tables import Matrix
from envbuild.model.conda_spec import CondaSpec, conda_version_range
from envbuild.projects.conda.package_names import find_conda_names, find_index_name
from envbuild.util.errors import BadInputError

_OTHER_BUILD = "These have another build of the same release"
_OTHER_NAME = "These have another name on conda-forge"
_AS_WHEEL = "No usable channel has a build of these that fits, so they come from the Python index"
_UNPINNED = "No usable channel has a build of these versions that fits, so they are not pinned"
_LEFT_OUT = "These belong to another platform, channel or build, and are left out"
_CUDA_UNPINNED = "These pins of CUDA packages cannot be kept"
_CUDA_LEFT_OUT = (
    "No usable channel has a build of these CUDA packages that fits, so they are left out"
)
_MAX_STAND_INS = 50


class Option(NamedTuple):
    """One way to provide a package. With neither ``spec`` nor ``wheel``, it is left out."""

    spec: CondaSpec | None = None
    wheel: str | None = None
    """The requirement for pip, if a wheel stands in for the conda package ``spec``."""
    wheel_versions: tuple[str, ...] = ()
    change: Change | None = None
    needs_consent: bool = False
    preferred: CondaRecord | None = None
    """A package to keep if the others allow it. If it is kept, ``change`` does not apply."""


class Wanted(NamedTuple):
    """A package, and the ways to provide it."""

    spec: CondaSpec
    install: bool
    """If false, the chosen option applies only if another package depends on this one."""
    list_options: Callable[[], Iterator[Option]]
    """Yields the options, best first. The last one always has a solution."""


class Substitutes:
    """Lists the options for the packages of one request."""

    def __init__(self, conda: CondaRequest, listing: PackageListing, matrix: Matrix) -> None:
        self._conda = conda
        self._listing = listing
        self._matrix = matrix

    def for_package(self, spec: CondaSpec) -> Wanted:
        """Return the options for a package that is neither a framework nor part of CUDA."""
        return Wanted(spec, spec.name in self._conda.named, partial(self._package_options, spec))

    def for_cuda_package(self, spec: CondaSpec, *, keep_pin: bool) -> Wanted:
        """Return the options for one of NVIDIA's packages. These are refitted to the target."""
        options = partial(self._cuda_options, spec, keep_pin)
        return Wanted(spec, spec.name in self._conda.named, options)

    def for_wheel_limit(self, name: str, limit: Requirement, *, wheel_first: bool) -> Wanted:
        """Return the options for the conda package ``name``, which must suit a pip requirement."""
        spec = CondaSpec(name, conda_version_range(limit.specifier))
        return Wanted(spec, False, partial(self._limit_options, spec, limit, wheel_first))

    def in_open_channel(self, spec: CondaSpec) -> CondaSpec:
        """Return the spec, without its channel if that is closed."""
        return spec._replace(channel="") if spec.channel in self._listing.channels.closed else spec

    def refuse_changed_file(self, spec: CondaSpec) -> None:
        """Raise ``BadInputError`` if the spec's channel has its file, but with another hash."""
        if not (spec.checksum and spec.names_one_build) or self._listing.find_records(spec):
            return
        for record in self._listing.find_records(spec._replace(checksum="")):
            raise BadInputError(
                f"{record.file} in the channel {record.channel} does not have the hash that the "
                f"files give for it, {spec.checksum}.",
                "Check the channel's mirror. If the file was replaced, write the lock again.",
            )

    def _package_options(self, given: CondaSpec) -> Iterator[Option]:
        spec = self.in_open_channel(given)
        unpinned = CondaSpec(spec.name, channel=spec.channel)
        self.refuse_changed_file(given)
        if self._is_exported_library(given):
            # One solve then settles all of them. Trying their pins one by one takes minutes.
            find = self._listing.find_records
            same_release = find(spec) or find(spec.without_build())
            if find(unpinned):
                change = (_UNPINNED, spec.without_build().label)
                yield Option(unpinned, change=change, preferred=next(iter(same_release), None))
            yield Option(change=(_LEFT_OUT, spec.name))
            return

        yield from self._if_listed(spec)
        distribution = find_index_name(spec.name, self._matrix)
        if self._may_replace(given):
            if spec.names_one_build or spec.checksum:
                yield from self._if_listed(spec.without_build(), (_OTHER_BUILD, spec.name))
            if distribution:
                yield from self._same_software_options(spec, distribution)
            if self._is_incidental(spec, distribution):
                if spec != unpinned:
                    yield from self._if_listed(unpinned, (_UNPINNED, spec.without_build().label))
                if self._may_leave_out(spec):
                    yield Option(change=(_LEFT_OUT, spec.name))
                    return

        if spec != unpinned and self._listing.find_records(unpinned):
            yield Option(unpinned, needs_consent=True)
        yield Option(needs_consent=True)

    def _same_software_options(self, spec: CondaSpec, distribution: str) -> Iterator[Option]:
        """Yield the same releases under conda-forge's name for them, and then as a wheel."""
        if not self._listing.find_records(CondaSpec(spec.name)):
            for name in find_conda_names(distribution, self._matrix):
                renamed = CondaSpec(name, spec.version)
                if not self._listing.is_private(renamed):
                    yield from self._if_listed(renamed, (_OTHER_NAME, f"{spec.name} as {name}"))
        specifier = spec.pip_specifier()
        if specifier is None:
            return
        releases = self._listing.find_index_releases(distribution, specifier, self._conda.pythons)
        if not releases and spec.series and spec.version.startswith("=="):
            # A wheel's version may have one more part than conda's, as OpenCV's has.
            specifier = spec._replace(version=f"{spec.version[2:]}.*").pip_specifier() or specifier
            releases = self._listing.find_index_releases(
                distribution, specifier, self._conda.pythons
            )
        if releases:
            item = spec.name if distribution == spec.name else f"{spec.name} as {distribution}"
            wheel = f"{distribution}{specifier}"
            versions = tuple(releases[-_MAX_STAND_INS:])
            yield Option(CondaSpec(spec.name), wheel, versions, (_AS_WHEEL, item))

    def _cuda_options(self, given: CondaSpec, keep_pin: bool) -> Iterator[Option]:
        spec = self.in_open_channel(given)
        label = spec.without_build().label
        if keep_pin or not spec.version:
            yield from self._if_listed(spec)
            if spec.build:
                yield from self._if_listed(spec.without_build(), (_OTHER_BUILD, spec.name))
            if spec.series and spec.name in self._matrix.cuda_names:
                yield from self._if_listed(CondaSpec(spec.name, f"{spec.series}.*"))
        if spec.version:
            yield from self._if_listed(CondaSpec(spec.name), (_CUDA_UNPINNED, label))
        yield Option(change=(_CUDA_LEFT_OUT, label))

    def _limit_options(
        self, spec: CondaSpec, limit: Requirement, wheel_first: bool
    ) -> Iterator[Option]:
        options = [] if limit.url else list(self._if_listed(spec))
        if limit.url:
            releases = [limit.url.rpartition("/")[2].split("-")[1].partition("+")[0]]
        elif self._listing.is_private(spec):
            releases = []
        else:
            releases = self._listing.find_index_releases(
                limit.name, limit.specifier, self._conda.pythons
            )
        if releases:
            wheel = f"{limit.name}{limit.specifier}"
            as_wheel = Option(CondaSpec(spec.name), wheel, tuple(releases[-_MAX_STAND_INS:]))
            options.insert(0 if wheel_first else len(options), as_wheel)
        yield from options
        # The solver for the wheels then reports the conflict.
        yield Option()

    def _if_listed(self, spec: CondaSpec, change: Change | None = None) -> Iterator[Option]:
        if self._listing.has_build_for_pythons(spec, self._conda.pythons):
            yield Option(spec, change=change)

    def _may_replace(self, spec: CondaSpec) -> bool:
        closed = self._listing.channels.closed
        if self._listing.is_private(spec):
            return False
        if self._conda.is_export:
            return True
        if spec.name in self._conda.pinned or spec.channel:
            return spec.channel in closed
        return bool(closed)

    def _is_exported_library(self, spec: CondaSpec) -> bool:
        row = self._matrix.find_naming(_as_table_name(spec.name))
        if not (self._conda.is_export and row and row.kind == "library" and spec.version):
            return False
        # A build string that is one word selects a variant, as in mpi=1.0=openmpi.
        if spec.build.isalpha() or spec.checksum or self._listing.is_private(spec):
            return False
        return find_index_name(spec.name, self._matrix) is None

    def _is_incidental(self, spec: CondaSpec, distribution: str | None) -> bool:
        """Return whether a package is probably listed only because another one needed it."""
        if distribution:
            return False
        row = self._matrix.find_naming(_as_table_name(spec.name))
        if row and row.kind in ("library", "system"):
            return True
        # In an export, that is true of nearly everything that is not a Python package.
        is_python_package = spec.build.startswith("py")
        is_dependency = self._conda.is_export or spec.name not in self._conda.named
        return is_dependency and not is_python_package

    def _may_leave_out(self, spec: CondaSpec) -> bool:
        row = self._matrix.find_naming(_as_table_name(spec.name))
        if row and row.kind in ("library", "system"):
            return True
        if spec.name not in self._conda.named:
            return True
        # It may be one of the programs that the environment is for, as a tool from bioconda is.
        rows = (find_public_channel(name, self._matrix) for name in self._listing.channels.closed)
        return not row and not any(channel and channel.unique for channel in rows)


def _as_table_name(name: str) -> str:
    """Return a conda name as the matrix spells it: ``mkl-fft``, but ``_libgcc_mutex``."""
    return name if name.startswith("_") else canonicalize_name(name)
