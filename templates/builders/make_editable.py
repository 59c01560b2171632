"""Turn a built wheel into an editable one, which still works if its folder is not mounted."""

import base64
import hashlib
import io
import re
import shutil
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path

MOUNT_POINT = "/work"
_MODULE = re.compile(r"((?:\w+/)*\w+)(?:\.py|(?:\.[\w-]+)?\.so)")


def make_editable(
    wheel: Path, source: Path, original_paths: Collection[str], mounted: str | None
) -> None:
    """Rewrite a wheel in place so that it imports from the mounted project folder.

    ``original_paths`` are the source's own files, before the build added any. ``mounted`` is the
    project's path inside the folder that ``envbuild run`` mounts.
    """
    with zipfile.ZipFile(wheel) as archive:
        members = set(archive.namelist())
    modules = [name for name in sorted(members) if _MODULE.fullmatch(name)]
    name = wheel.name.partition("-")[0].lower()
    roots = _find_import_roots(modules, original_paths)
    # The mounted folder has all of a package's files, so the wheel gets the undeclared ones too.
    package_files = _find_package_files(source, roots, original_paths)
    added: dict[str, bytes | Path] = {
        member: path for member, path in package_files.items() if member not in members
    }
    pth_lines = []
    if mounted:
        hook = f"_editable_{name}"
        settings = {
            "PROJECT": str(Path(MOUNT_POINT, mounted)),
            "ROOTS": roots,
            "BUILT": _find_built_modules(modules, roots, original_paths),
        }
        code = Path(__file__).with_name("editable_hook.py").read_text()
        added[f"{hook}.py"] = f"{code}\n\ninstall(**{settings!a})\n".encode()
        pth_lines.append(f"import {hook}")
    if not modules:
        # Many repositories declare no package, and rely on their folder being on sys.path.
        scripts = (
            path for path in original_paths if path.endswith(".py") and (source / path).is_file()
        )
        added |= {f"{name}-source/{path}": source / path for path in scripts}
        pth_lines.append(f"{name}-source")
    if pth_lines:
        added[f"_editable_{name}.pth"] = "\n".join([*pth_lines, ""]).encode()
    if added:
        _add_to_wheel(wheel, added)


def _find_package_files(
    source: Path, roots: Mapping[str, str], original_paths: Collection[str]
) -> dict[str, Path]:
    """Return the source's files that are inside its packages, by their path in a wheel."""
    files = {}
    for top_level, root in roots.items():
        for path in original_paths:
            if (
                path.startswith(f"{root}{top_level}/")
                and path.isprintable()
                and (source / path).is_file()
            ):
                files[path.removeprefix(root)] = source / path
    return files


def _find_import_roots(modules: Collection[str], original_paths: Collection[str]) -> dict[str, str]:
    """Return the source folder that contains each top-level module, such as ``src/``."""
    roots: dict[str, str] = {}
    for module in sorted(modules, key=len):
        top_level = re.split(r"[/.]", module)[0]
        if top_level in roots:
            continue
        matches = [path for path in original_paths if f"/{path}".endswith(f"/{module}")]
        if matches:
            roots[top_level] = min(sorted(matches), key=len).removesuffix(module)
    return roots


def _find_built_modules(
    modules: Collection[str], roots: Mapping[str, str], original_paths: Collection[str]
) -> dict[str, str]:
    """Return the wheel path of each module that the build generated, by import name."""
    built = {}
    for module in sorted(modules):
        top_level = re.split(r"[/.]", module)[0]
        if roots.get(top_level, "") + module not in original_paths:
            import_name = module.partition(".")[0].removesuffix("/__init__").replace("/", ".")
            built[import_name] = module
    return built


def _add_to_wheel(wheel: Path, files: Mapping[str, bytes | Path]) -> None:
    rows = b"".join(_record_row(name, content) for name, content in sorted(files.items()))
    partial = wheel.with_suffix(".partial")
    with zipfile.ZipFile(wheel) as original, zipfile.ZipFile(partial, "w") as rewritten:
        for info in original.infolist():
            # The next step installs the wheel, so compressing it again would only waste time.
            copy = zipfile.ZipInfo(info.filename, info.date_time)
            copy.external_attr = info.external_attr
            copy.file_size = info.file_size
            if re.fullmatch(r"[^/]+\.dist-info/RECORD", info.filename):
                rewritten.writestr(copy, original.read(info).rstrip() + b"\n" + rows)
            elif info.filename not in files:
                with original.open(info) as content, rewritten.open(copy, "w") as member:
                    shutil.copyfileobj(content, member)
        for name, added in sorted(files.items()):
            info = zipfile.ZipInfo(name)
            if isinstance(added, Path):
                info.external_attr = added.stat().st_mode << 16
            with _open_content(added) as stream, rewritten.open(info, "w") as member:
                shutil.copyfileobj(stream, member)
    partial.replace(wheel)


def _open_content(content: bytes | Path) -> io.BufferedIOBase:
    return content.open("rb") if isinstance(content, Path) else io.BytesIO(content)


def _record_row(name: str, content: bytes | Path) -> bytes:
    with _open_content(content) as file:
        digest = hashlib.file_digest(file, "sha256").digest()
        size = file.seek(0, io.SEEK_END)
    encoded = base64.urlsafe_b64encode(digest).rstrip(b"=").decode()
    quoted = name.replace('"', '""')
    return f'"{quoted}",sha256={encoded},{size}\n'.encode()
