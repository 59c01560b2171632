"""As root in a new mount namespace, run a command as another user. Usage: SETTINGS COMMAND...

The user must read Python and envbuild, which may be below a folder such as /root. For this command
alone, such a folder is covered by one that holds only the paths that are needed.
"""

import json
import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path


def make_reachable(paths, scratch):
    for path in paths:
        for closed in reversed(path.parents):
            if closed.stat().st_mode & stat.S_IXOTH:
                continue
            cover = Path(tempfile.mkdtemp(dir=scratch))
            cover.chmod(0o755)
            below = [other.relative_to(closed) for other in paths if closed in other.parents]
            for name in {other.parts[0] for other in below}:
                (cover / name).mkdir()
                subprocess.run(["mount", "--rbind", closed / name, cover / name], check=True)
            subprocess.run(["mount", "--rbind", cover, closed], check=True)


if __name__ == "__main__":
    settings = json.loads(sys.argv[1])
    make_reachable([Path(path) for path in settings["paths"]], settings["scratch"])
    os.setgroups(settings["groups"])
    os.setgid(settings["id"])
    os.setuid(settings["id"])
    os.execvp(sys.argv[2], sys.argv[2:])
