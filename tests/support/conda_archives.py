"""Small conda packages that can be installed, in a channel that is a folder."""

import hashlib
import io
import json
import tarfile


def write_conda_package(
    channel, name, version, files, *, depends=(), noarch=False, scripts=(), build="0", **fields
):
    """Add a package to a channel. With ``noarch``, it is a Python package with these scripts."""
    subdir = "noarch" if noarch else "linux-64"
    record = {"name": name, "version": version, "build": build, "build_number": 0, "subdir": subdir}
    record |= {"depends": list(depends), **fields}
    members = {
        path: text.encode() if isinstance(text, str) else text for path, text in files.items()
    }
    paths = [
        {
            "_path": path,
            "path_type": "hardlink",
            "sha256": hashlib.sha256(content).hexdigest(),
            "size_in_bytes": len(content),
        }
        for path, content in members.items()
    ]
    if noarch:
        record["noarch"] = "python"
        link = {"noarch": {"type": "python", "entry_points": list(scripts)}}
        members["info/link.json"] = json.dumps(link | {"package_metadata_version": 1}).encode()
    members["info/index.json"] = json.dumps(record).encode()
    members["info/paths.json"] = json.dumps({"paths": paths, "paths_version": 1}).encode()

    for each in ("linux-64", "noarch"):
        (channel / each).mkdir(parents=True, exist_ok=True)
        if not (channel / each / "repodata.json").exists():
            empty = {"info": {"subdir": each}, "packages": {}, "packages.conda": {}}
            (channel / each / "repodata.json").write_text(json.dumps(empty))
    path = channel / subdir / f"{name}-{version}-{build}.tar.bz2"
    with tarfile.open(path, "w:bz2") as archive:
        for member, content in sorted(members.items(), key=lambda item: item[0][:5] != "info/"):
            info = tarfile.TarInfo(member)
            info.size = len(content)
            info.mode = 0o755 if member.startswith("bin/") else 0o644
            archive.addfile(info, io.BytesIO(content))

    content = path.read_bytes()
    record |= {"sha256": hashlib.sha256(content).hexdigest(), "size": len(content)}
    record["md5"] = hashlib.md5(content).hexdigest()
    repodata = json.loads((channel / subdir / "repodata.json").read_text())
    repodata["packages"][path.name] = record
    (channel / subdir / "repodata.json").write_text(json.dumps(repodata))
    return record


def write_conda_module(channel, name, version, *, depends=(), code=""):
    """Add a noarch Python package, with a .dist-info folder and a script of its name."""
    module = name.replace("-", "_")
    info = f"site-packages/{module}-{version}.dist-info"
    files = {
        f"site-packages/{module}/__init__.py": (
            f"__version__ = {version!r}\ndef main(): print(__version__)\n{code}"
        ),
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/RECORD": "",
    }
    scripts = [f"{name} = {module}:main"]
    depends = ["python", *depends]
    return write_conda_package(
        channel, name, version, files, depends=depends, noarch=True, scripts=scripts
    )
