"""Generate matrices/conda-pypi.csv, which maps conda names to names on the Python index.

The data comes from a wheel of the conda-pypi project:

    pip download --no-deps conda-pypi
    python scripts/conda_pypi_table.py conda_pypi-*.whl
"""

import json
import sys
import zipfile
from pathlib import Path

from packaging.utils import canonicalize_name

MATRICES = Path(__file__).parents[1] / "matrices"
# The conda names below are left out of the table.
# conda-pypi maps these to a different project.
WRONG_PROJECT = "cyipopt intake-accumulo lit-nlp omnisci-pytools sagemaker-mxnet-container"
# The index has only a placeholder under these names.
PLACEHOLDERS = "aisim arraylake-client ldap"
# The index has no project under these names, so anybody could publish one.
ABSENT = """
aiida-wannier90-workflows bgcargo brainbox-ibl cloud-data-connector coiled-cloud compas-occ
compas-rv2 covdrugsim datacommons datacommons-pandas dave decimal128 django-jsoneditor ds-lime
expertai-extract expertai-nlapi featuremap-learn flask-user fusepyng geomatics google-colab gulpio
hachoir-core hachoir-metadata hachoir-parser hachoir-regex hachoir-subfile hachoir-urwid
hachoir-wx intake-cmip joommf joommfutil jupyter-pivottablejs markdown-strings mljar-mercury
napari-medical-image-formats-read-write napari-pims-bioformats napari-ufish nbcx
nomad-camels-driver-keithley-220 nr-bundler nr-cli nr-parse oommfodt performance pybcpy pyelastix
pygments-style-solarized pyiron-dft pyiron-example-job pymatgen-diffusion pyqt quantiphyse-perfsim
ria saga-python sluarch smoqe spotify2musicbrainz support-developer thatool ubtsl ufish
vcversioner vtki vtkplotter
"""


def main(wheel_path: str) -> None:
    """Write the table, and copy the licence of its data next to it."""
    with zipfile.ZipFile(wheel_path) as wheel:
        entries = json.loads(wheel.read("conda_pypi/grayskull_pypi_mapping.json")).values()
        license_name = next(name for name in wheel.namelist() if name.endswith("/LICENSE"))
        (MATRICES / "conda-pypi.LICENSE").write_bytes(wheel.read(license_name))
    names = {
        canonicalize_name(entry["conda_name"]): canonicalize_name(entry["pypi_name"])
        for entry in entries
    }
    rejected = f"{WRONG_PROJECT} {PLACEHOLDERS} {ABSENT}".split()
    lines = ["conda,index"]
    for conda_name, index_name in sorted(names.items()):
        if conda_name not in rejected:
            # An empty second column means that both names are the same.
            different_name = "" if index_name == conda_name else index_name
            lines.append(f"{conda_name},{different_name}")
    (MATRICES / "conda-pypi.csv").write_text("\n".join([*lines, ""]))


if __name__ == "__main__":
    main(sys.argv[1])
