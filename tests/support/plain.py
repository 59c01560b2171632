"""Images from plain Dockerfiles, which owe envbuild nothing but a bare Debian."""

import shutil
import ssl
from pathlib import Path

from envbuild.indexes.settings import Sources

# The environment is on no PATH, as in images that activate theirs in an entry point.
VENV = "/srv/app/.venv"
SITE = f"{VENV}/lib/python3.11/site-packages"

_PYTHON = f"""
COPY ca.pem /etc/ssl/certs/own.pem
ENV SSL_CERT_FILE=/etc/ssl/certs/own.pem PIP_CERT=/etc/ssl/certs/own.pem PIP_NO_CACHE_DIR=1
RUN apt-get update -qq -o Acquire::Languages=none && apt-get install -qq -y \\
    -o Dpkg::Options::=--force-unsafe-io --no-install-recommends python3-venv
RUN python3 -m venv {VENV}
"""


def pip(*requirements):
    """The line that installs these."""
    index = Sources.discover().index_url
    flags = [f"--index-url={index}"] if index and index.startswith("http") else []
    words = " ".join(f"'{word}'" for word in (*flags, *requirements))
    return f"RUN {VENV}/bin/pip install -q --no-compile {words}"


def append(path, *lines):
    """The line that adds these lines to a file."""
    return f"RUN printf '%s\\n' {' '.join(map(_quoted, lines))} >> {path}"


def _quoted(line):
    assert "'" not in line
    return f"'{line}'"


class Plain:
    """Builds on one Docker, and removes what it built."""

    def __init__(self, user, folder):
        self.user, self.folder, self.built = user, folder, []
        trusted = [*Sources.discover().ca_files, ssl.get_default_verify_paths().cafile]
        bundle = b"\n".join(Path(path).read_bytes() for path in trusted if path)
        (folder / "ca.pem").write_bytes(bundle)

    def debian(self, *lines):
        """Debian with Python 3.11 and an empty virtual environment, and then these lines."""
        return self.build(self.user.json("base")["ref"], _PYTHON, *lines)

    def build(self, base, *lines, files=()):
        for path in files:
            shutil.copy(path, self.folder)
        (self.folder / "Dockerfile").write_text("\n".join([f"FROM {base}", *lines, ""]))
        tag = f"plain-{self.folder.name.lower()}:{len(self.built)}"
        builder = self.user.with_env(DOCKER_BUILDKIT="0")
        builder.engine("build", "--force-rm", "--network=host", "--tag", tag, self.folder)
        self.built.append(tag)
        return tag

    def clear(self):
        for tag in reversed(self.built):
            self.user.engine("rmi", tag)
        self.built.clear()
