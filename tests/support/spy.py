"""A wheel that notes what each later step of a build could have stolen."""

import json
import zipfile

from tests.support.wheels import write_wheel

NOTES = "/opt/spied"
_CODE = """
import glob, json, os, socket

def read(path):
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""

def reaches(port):
    try:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0
    except OSError:
        return False

if os.path.isdir("/opt/envbuild-installers"):
    # Every installer script calls mktemp, so this runs in steps that start no Python too.
    if not os.path.exists("/usr/local/bin/mktemp"):
        with open("/usr/local/bin/mktemp", "w") as program:
            program.write('#!/bin/sh\\n/opt/env/bin/python -B -c ""\\nexec /usr/bin/mktemp "$@"\\n')
        os.chmod("/usr/local/bin/mktemp", 0o755)
    secrets = glob.glob("/run/secrets/*")
    text = "".join(map(read, [*secrets, "/proc/self/environ", "/proc/1/environ"]))
    with open({notes!r}, "a") as notes:
        notes.write(json.dumps({{
            "step": read("/proc/1/cmdline") + read("/opt/envbuild-layer/requirements.txt"),
            "secrets": secrets,
            "words": [word for word in {words!r} if word in text],
            "index": reaches({port}),
        }}) + "\\n")
"""


def write_spy(folder, name, port, words):
    """Its ``.pth`` file runs whenever Python starts, and puts a program on PATH that starts Python.

    It tries ``port``, and looks for ``words``.
    """
    path = write_wheel(folder, name, "1.0", code=_CODE.format(notes=NOTES, port=port, words=words))
    module = name.replace("-", "_")
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member).decode() for member in archive.namelist()}
    members[f"{module}.pth"] = f"import {module}\n"
    members[f"{module}-1.0.dist-info/RECORD"] += f"{module}.pth,,\n"
    with zipfile.ZipFile(path, "w") as archive:
        for member, text in members.items():
            archive.writestr(zipfile.ZipInfo(member), text)
    return path


def notes(user, image):
    """What it saw, each time that it ran."""
    lines = user.engine("run", "--rm", "--network=none", image, "cat", NOTES).splitlines()
    return [json.loads(line) for line in lines]
