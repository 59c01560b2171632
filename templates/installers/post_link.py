"""Run the post-link scripts of the conda packages in a prefix: post_link.py PREFIX

The step that runs this has no secret and no network. So a script that downloads something fails.
The build goes on, and the package's record in conda-meta gets the script's exit status, which the
audit reports.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import rattler


def run_script(script: Path, record: rattler.PackageRecord, prefix: Path) -> int:
    """Run a script with the variables that conda gives it, and return its exit status."""
    env = os.environ | {
        "PREFIX": str(prefix),
        "PKG_NAME": record.name.source,
        "PKG_VERSION": str(record.version),
        "PKG_BUILDNUM": str(record.build_number),
    }
    # conda also runs these scripts with bash, in the activated environment.
    command = ["bash", str(Path(__file__).with_name("activate.sh")), "bash", str(script)]
    return subprocess.run(command, env=env, cwd=prefix, stdin=subprocess.DEVNULL).returncode


def main() -> None:
    prefix = Path(sys.argv[1])
    paths = {}
    records: list[rattler.PackageRecord] = []
    for path in sorted(prefix.glob("conda-meta/*.json")):
        records.append(rattler.PrefixRecord.from_path(path))
        paths[records[-1].name.source] = path

    for record in rattler.PackageRecord.sort_topologically(records):
        name = record.name.source
        script = prefix / "bin" / f".{name}-post-link.sh"
        if not script.is_file():
            continue
        print(f"Running the post-link script of {name}", flush=True)
        status = run_script(script, record, prefix)
        if status != 0:
            print(f"warning: the post-link script of {name} failed", flush=True)
            metadata = json.loads(paths[name].read_text()) | {"post_link_status": status}
            paths[name].write_text(json.dumps(metadata, indent=1, sort_keys=True))

    # The scripts leave their messages for the user in this file.
    messages = prefix / ".messages.txt"
    if messages.is_file():
        print(messages.read_text(errors="replace"), flush=True)
        messages.unlink()


if __name__ == "__main__":
    main()
