"""Build a changed lock from its new files. Everything that does not have to change is kept."""

from msgspec import structs

from envbuild.compatibility.candidates import Candidate
from envbuild.compatibility.cuda_providers import links_nccl
from envbuild.indexes.conda_solver import CondaSolver
from envbuild.locking.conda_packages import (
    COMPAT_DRIVER_PACKAGE,
    solve_python_packages,
    solve_toolkit_packages,
)
from envbuild.locking.debian.debian_lock import add_debian_packages
from envbuild.locking.gpu_packages.cpu_only import add_cpu_only_notes, is_cpu_only_note
from envbuild.locking.gpu_packages.locked_packages import (
    list_locked_stack_packages,
    read_locked_scans,
)
from envbuild.locking.lock_assembly import (
    assemble_lock,
    find_cudnn_version,
    find_vendor_image,
    find_vendor_variant,
    framework_variables,
)
from envbuild.locking.lock_entries import choose_layer, make_lock_entries
from envbuild.locking.sdists.build_recipes import (
    add_build_tools,
    is_abi_dependency,
    make_source_entry,
)
from envbuild.locking.solvers.dependency_resolver import DependencyResolver
from envbuild.locking.solvers.interface import ConflictError
from envbuild.locking.update.requested_changes import locked_python_release
from envbuild.locking.update.wheels import UpdatedFiles, WheelUpdate
from envbuild.locking.without_compiler import check_without_compiler
from envbuild.matrix.versions import parse_version
from envbuild.model.conda_package import CondaPackage
from envbuild.model.lock import Lock, LockedFile
from envbuild.model.target import Machine, Target
from envbuild.util.errors import BadInputError


def build_updated_lock(
    update: WheelUpdate, solved: UpdatedFiles, target: Target, new_notes: tuple[str, ...]
) -> Lock:
    """Build the changed lock from the old lock in ``update`` and the new files in ``solved``."""
    old, candidate, python = update.lock, solved.candidate, update.python
    matrix = update.matrix
    entries = _update_entries(update, solved)

    # A package that was only a dependency does not become a requested one when it is changed.
    named = {requirement.name for requirement in update.changes.requirements}
    named |= {build.package for _, build in candidate.parts}
    added = named - {entry.name for entry in old.distributions}
    requested = solved.files.keys() & {*old.requested, *added}

    is_same_stack = candidate is update.current
    if is_same_stack:
        stack = structs.replace(old.stack, python=python)
        toolkit, cuda_compat = old.toolkit, old.cuda_compat
        base, cuda_from_base, vendor_variant = old.base, old.cuda_from_base, old.vendor_variant
    else:
        stack = candidate.stack(python)
        cuda_compat = _choose_compat_driver(candidate, old)
        toolkit = _update_toolkit_packages(update, candidate._replace(compat=cuda_compat))
        users_base = None if old.uses_vendor_base(matrix) else old.base
        base = users_base or find_vendor_image(candidate.parts)
        cuda_from_base = candidate.needs_base
        vendor_variant = find_vendor_variant(candidate.parts)
    cudnn = find_cudnn_version(entries, matrix)
    if cudnn and (not is_same_stack or cudnn != find_cudnn_version(old.wheels, matrix)):
        stack = structs.replace(stack, cudnn=cudnn)

    notes = old.notes
    if not is_same_stack or python != old.stack.python:
        # The old notes explain the choice of the old stack.
        on_wheels = [note for note in notes if is_cpu_only_note(note, matrix)]
        notes = (*candidate.python_warnings(python), *on_wheels)

    lock = assemble_lock(
        platform=old.image_platform,
        stack=stack,
        entries=entries,
        requested=requested,
        conda=_update_python_packages(update, candidate),
        toolkit=toolkit,
        variables=_update_variables(update, candidate, requested),
        apt=old.apt_requested,
        base=base,
        cuda_from_base=cuda_from_base,
        vendor_variant=vendor_variant,
        cuda_compat=cuda_compat,
        notes=notes + new_notes,
        devel=old.devel,
        compiler=old.compiler,
        without_compiler=old.without_compiler,
        environment=old.environment,
    )
    lock = check_without_compiler(lock, matrix)
    lock = add_cpu_only_notes(lock, update.resolver.index, matrix, unchanged=old.wheels)
    lock = structs.replace(lock, apt=old.apt, cuda_architectures=old.cuda_architectures)
    if old.apt and lock.has_build_only_compiler != old.has_build_only_compiler:
        lock = add_debian_packages(lock, update.resolver.sources, old)
    stack = structs.replace(stack, packages=old.stack.packages)
    lock = _update_build_tools(structs.replace(lock, stack=stack), old, target, update.resolver)
    packages = list_locked_stack_packages(lock, read_locked_scans(lock, (), None, matrix), matrix)
    return structs.replace(lock, stack=structs.replace(stack, packages=packages))


def _update_entries(update: WheelUpdate, solved: UpdatedFiles) -> list[LockedFile]:
    """Return the entries of the new files, sorted by name. An unchanged file keeps its entry."""
    resolver, python = update.resolver, update.python
    old_entries = {entry.name: entry for entry in update.lock.distributions}
    direct_urls = {item.name: item.url for item in update.changes.packages if item.url}
    files, sources = resolver.split_off_stubs(solved.files)

    entries = {}
    new_files = {}
    for name, file in files.items():
        old = old_entries.get(name)
        if old and old.recipe and not file.url:
            entries[name] = old
        elif old and old.file == file.file and name not in direct_urls:
            layer = choose_layer(name, file, solved.stack_packages, python, update.matrix)
            entries[name] = structs.replace(old, layer=layer)
        else:
            new_files[name] = file
    for entry in make_lock_entries(
        new_files, python, solved.stack_packages, direct_urls, resolver.index.http, update.matrix
    ):
        entries[entry.name] = entry

    # A package stays in its layer, so that the other layers stay cached. But Python 2.7 images
    # have different layers, and so do sdists.
    if (python == "2.7") == (update.lock.stack.python == "2.7"):
        for name, entry in entries.items():
            old = old_entries.get(name)
            if old and not old.recipe and old.is_source == entry.is_source:
                entries[name] = structs.replace(entry, layer=old.layer)

    for name, source in sources.items():
        old_recipe = update.lock.recipes.get(name)
        variables = old_recipe.variables if old_recipe else {}
        entries[name] = make_source_entry(name, source, files, variables)
    return [entries[name] for name in sorted(entries)]


def _update_variables(
    update: WheelUpdate, candidate: Candidate, requested: set[str]
) -> dict[str, str]:
    """Return the lock's environment variables, updated for the frameworks of the new stack.

    Each stack has default values for some variables. A variable is changed only if its default
    differs between the old and the new stack.
    """
    old_defaults = framework_variables(update.current.parts, update.lock.requested)
    new_defaults = framework_variables(candidate.parts, requested)
    variables = dict(update.lock.variables)
    for name in old_defaults.keys() - new_defaults.keys():
        variables.pop(name, None)
    for name, value in new_defaults.items():
        if old_defaults.get(name) != value:
            variables[name] = value
    return variables


def _choose_compat_driver(candidate: Candidate, old: Lock) -> str | None:
    """Return the version of the forward-compatibility driver for the changed lock, if any.

    The old lock's driver is kept if it supports the new CUDA.
    """
    if old.cuda_compat and parse_version(candidate.cuda or "0") <= parse_version(old.cuda_compat):
        return old.cuda_compat
    return candidate.compat


def _update_python_packages(update: WheelUpdate, candidate: Candidate) -> tuple[CondaPackage, ...]:
    def conda_needs(stack: Candidate) -> tuple[bool, set[str]]:
        builds = [build for _, build in stack.parts]
        specs = {spec for build in builds for spec in build.conda}
        return any(build.links_driver for build in builds), specs

    if not update.changes.python and conda_needs(candidate) == conda_needs(update.current):
        return update.lock.conda
    python = update.changes.python or locked_python_release(update.lock)
    try:
        with CondaSolver(update.resolver.sources, update.resolver.system) as solver:
            return solve_python_packages(candidate, python, solver)
    except BadInputError as error:
        raise ConflictError(error.message, error.hint) from error


def _update_toolkit_packages(update: WheelUpdate, candidate: Candidate) -> tuple[CondaPackage, ...]:
    def toolkit_needs(stack: Candidate) -> tuple[object, ...]:
        if stack.provider.origin != "conda":
            return (stack.cuda,)
        cudnn = stack.stack().cudnn if stack.provider.adds_cudnn else None
        return stack.cuda, cudnn, links_nccl(stack.parts)

    old_packages = update.lock.toolkit
    is_same_driver = candidate.compat == update.current.compat
    if is_same_driver and toolkit_needs(candidate) == toolkit_needs(update.current):
        return old_packages
    try:
        with CondaSolver(update.resolver.sources, update.resolver.system) as solver:
            packages = solve_toolkit_packages(candidate, solver)
    except BadInputError as error:
        raise ConflictError(error.message, error.hint) from error
    if not is_same_driver:
        return packages
    old_driver = {p.name: p for p in old_packages if p.name == COMPAT_DRIVER_PACKAGE}
    return tuple(old_driver.get(package.name, package) for package in packages)


def _update_build_tools(
    lock: Lock, old: Lock, target: Target, resolver: DependencyResolver
) -> Lock:
    """Return ``lock`` with its build tools chosen again, if the tools of ``old`` may not fit.

    That is the case if the stack, a source package, NumPy, a framework or a companion has changed.
    """

    def build_inputs(each: Lock) -> tuple[object, ...]:
        abi_wheels = [w for w in each.wheels if is_abi_dependency(w.name, resolver.matrix)]
        return each.stack, each.files_in_layer("built"), abi_wheels

    if build_inputs(lock) == build_inputs(old):
        return lock
    # The new builds must still run on the GPUs that the old ones were compiled for.
    old_capabilities: set[str] = set()
    for recipe in old.recipes.values():
        if recipe.architectures:
            old_capabilities.update(
                filter(None, recipe.architectures.replace("+PTX", "").split(";"))
            )
    if old_capabilities:
        old_machines = [Machine(compute_capability=each) for each in sorted(old_capabilities)]
        target = structs.replace(target, machines=(*target.machines, *old_machines), origin="given")
    return add_build_tools(lock, target, resolver)
