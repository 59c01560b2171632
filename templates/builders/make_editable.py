"""Turn a built wheel into an editable one, which still works where its folder is not mounted."""

import base64
import hashlib
import io
import re
import shutil
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path

MOUNT = "/work"
_MODULE = re.compile(r"((?:\w+/)*\w+)(?:\.py|(?:\.[\w-]+)?\.so)")


def make_editable(wheel: Path, source: Path, given: Collection[str], mounted: str | None) -> None:
    """``given`` names the source's own files, before the build added any."""
    with zipfile.ZipFile(wheel) as archive:
        members = set(archive.namelist())
    modules = [name for name in sorted(members) if _MODULE.fullmatch(name)]
    name = wheel.name.partition("-")[0].lower()
    roots = _roots(modules, given)
    # The mounted folder offers a package's every file, whether or not its build declares it.
    undeclared = _package_files(source, roots, given)
    added: dict[str, bytes | Path] = {n: p for n, p in undeclared.items() if n not in members}
    lines = []
    if mounted:
        hook = f"_editable_{name}"
        settings = {
            "PROJECT": str(Path(MOUNT, mounted)),
            "ROOTS": roots,
            "BUILT": _built(modules, roots, given),
        }
        code = Path(__file__).with_name("editable_hook.py").read_text()
        added[f"{hook}.py"] = f"{code}\n\ninstall(**{settings!a})\n".encode()
        lines.append(f"import {hook}")
    if not modules:
        # Many repositories declare no package, and count on their folder being on the path.
        scripts = (path for path in given if path.endswith(".py") and (source / path).is_file())
        added |= {f"{name}-source/{path}": source / path for path in scripts}
        lines.append(f"{name}-source")
    if lines:
        added[f"_editable_{name}.pth"] = "\n".join([*lines, ""]).encode()
    if added:
        _add(wheel, added)


def _package_files(
    source: Path, roots: Mapping[str, str], given: Collection[str]
) -> dict[str, Path]:
    """The source's files that lie within its packages, by their path in a wheel."""
    found = {}
    for top, root in roots.items():
        for path in given:
            if (
                path.startswith(f"{root}{top}/")
                and path.isprintable()
                and (source / path).is_file()
            ):
                found[path.removeprefix(root)] = source / path
    return found


def _roots(modules: Collection[str], given: Collection[str]) -> dict[str, str]:
    """For each top-level module, the folder of the source that holds it."""
    roots: dict[str, str] = {}
    for module in sorted(modules, key=len):
        top = re.split(r"[/.]", module)[0]
        if top not in roots and (places := [p for p in given if f"/{p}".endswith(f"/{module}")]):
            roots[top] = min(sorted(places), key=len).removesuffix(module)
    return roots


def _built(
    modules: Collection[str], roots: Mapping[str, str], given: Collection[str]
) -> dict[str, str]:
    """The modules that the build made, which only the image has."""
    return {
        module.partition(".")[0].removesuffix("/__init__").replace("/", "."): module
        for module in sorted(modules)
        if roots.get(re.split(r"[/.]", module)[0], "") + module not in given
    }


def _add(wheel: Path, files: Mapping[str, bytes | Path]) -> None:
    rows = b"".join(_row(name, content) for name, content in sorted(files.items()))
    partial = wheel.with_suffix(".partial")
    with zipfile.ZipFile(wheel) as old, zipfile.ZipFile(partial, "w") as new:
        for info in old.infolist():
            # It is installed in the next step, so compressing it again would only take time.
            copy = zipfile.ZipInfo(info.filename, info.date_time)
            copy.external_attr, copy.file_size = info.external_attr, info.file_size
            if re.fullmatch(r"[^/]+\.dist-info/RECORD", info.filename):
                new.writestr(copy, old.read(info).rstrip() + b"\n" + rows)
            elif info.filename not in files:
                with old.open(info) as content, new.open(copy, "w") as member:
                    shutil.copyfileobj(content, member)
        for name, added in sorted(files.items()):
            info = zipfile.ZipInfo(name)
            if isinstance(added, Path):
                info.external_attr = added.stat().st_mode << 16
            with _open(added) as stream, new.open(info, "w") as member:
                shutil.copyfileobj(stream, member)
    partial.replace(wheel)


def _open(content: bytes | Path) -> io.BufferedIOBase:
    return content.open("rb") if isinstance(content, Path) else io.BytesIO(content)


def _row(name: str, content: bytes | Path) -> bytes:
    with _open(content) as file:
        digest = hashlib.file_digest(file, "sha256").digest()
        size = file.seek(0, io.SEEK_END)
    encoded = base64.urlsafe_b64encode(digest).rstrip(b"=").decode()
    quoted = name.replace('"', '""')
    return f'"{quoted}",sha256={encoded},{size}\n'.encode()
