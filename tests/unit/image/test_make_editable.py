"""An editable package's copy in the image has what its mounted folder offers."""

import importlib
import sys
import zipfile

from envbuild.util.resources import data_path
from tests.support.projects import write_folder
from tests.support.wheels import write_wheel


def test_undeclared_files_of_a_package_are_in_its_copy(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(data_path("templates") / "builders")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    files = {"src/app/__init__.py": "", "src/app/conf/train.yaml": "lr: 1", "notes.txt": ""}
    source = write_folder(tmp_path / "source", files)
    wheel = write_wheel(tmp_path, "app", "1.0")
    importlib.import_module("make_editable").make_editable(wheel, source, set(files), ".")
    with zipfile.ZipFile(wheel) as archive:
        assert archive.read("app/conf/train.yaml") == b"lr: 1"
        assert b'"app/conf/train.yaml",sha256=' in archive.read("app-1.0.dist-info/RECORD")
        assert "notes.txt" not in archive.namelist()
