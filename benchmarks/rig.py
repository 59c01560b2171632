"""An engine of the benchmark's own, which can be put back to holding only the base."""

import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import envbuild
from envbuild.image.base_image import ensure_base
from envbuild.image.build_image import make_build_spec
from envbuild.image.render_context import BuildContext
from envbuild.util.progress import SILENT

ENVBUILD = [str(Path(sys.executable).with_name("envbuild"))]
PEERS = Path(__file__).with_name("peers") / "Dockerfile"
PEERS_BASE = "localhost/peers-base"


def timed(command: Sequence[str], env: dict[str, str] | None = None) -> tuple[float, int]:
    """A command's seconds, and the peak memory of its own process."""
    peak, start = [0], time.perf_counter()
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:

        def watch() -> None:
            with suppress(OSError, IndexError):
                while True:
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peak[0] = 1024 * int(status.partition("VmHWM:")[2].split()[0])
                    time.sleep(0.1)

        threading.Thread(target=watch, daemon=True).start()
        output = process.communicate()[0]
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{output[-4000:]}")
    return time.perf_counter() - start, peak[0]


def cpu_seconds() -> float:
    """Of the whole machine, since the engine does most of the work."""
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


class Rig:
    """Docker or the embedded engine, with a home for envbuild, all within one folder."""

    def __init__(self, folder: Path, engine: str) -> None:
        self.folder, self.engine = folder, engine
        self.state, self.pristine = folder / "state", folder / "pristine"
        self.daemon: subprocess.Popen[bytes] | None = None
        self.peak = 0
        """The most memory that envbuild's own process has held."""

    def prepare(self) -> None:
        """Build what both sides start from: Debian, g++ and the installers."""
        self.state.mkdir(parents=True)
        self._start()
        folder = self.folder / "base"
        context = envbuild.render(self.lock([]))
        envbuild.write_context(context, folder)
        with (folder / "Dockerfile").open("a") as file:
            file.write("FROM base\nCOPY --from=installers /opt/envbuild-installers /opt/tools\n")
        self._build(context, folder, PEERS_BASE, None, None)
        self.stop()
        self._forget_locking()
        subprocess.run(["cp", "-a", self.state, self.pristine], check=True)

    def reset(self) -> None:
        self.stop()
        shutil.rmtree(self.state)
        subprocess.run(["cp", "-a", self.pristine, self.state], check=True)
        self._start()

    def lock(self, requirements: Sequence[str], python: str | None = None) -> envbuild.Lock:
        """The lock that ``make`` would come to, for the peer to install the same."""
        with _variables(ENVBUILD_HOME=str(self.folder / "locking")):
            request = envbuild.Request.parse(requirements, python=python)
            return envbuild.lock(request, envbuild.Target.parse([], None))

    def make(self, *arguments: str) -> float:
        return self._envbuild("make", *arguments)

    def certify(self, plan: str, jobs: int) -> float:
        (file := self.folder / "envbuild.toml").write_text(plan)
        return self._envbuild("certify", str(file), f"--jobs={jobs}", f"-o{self.state}/results")

    def _envbuild(self, *arguments: str) -> float:
        os.sync()
        seconds, peak = timed([*ENVBUILD, *arguments, "--engine", self.engine])
        self.peak = max(self.peak, peak)
        return seconds

    def peer(self, lock: envbuild.Lock, stage: str) -> float:
        """Build a stage of the peers' Dockerfile with a lock's releases, and import torch in it."""
        os.sync()
        return self._peer(lock, stage)

    def peers(self, locks: Sequence[envbuild.Lock], stage: str, jobs: int) -> float:
        """As :meth:`peer`, for ``jobs`` locks at a time."""
        os.sync()
        start = time.perf_counter()
        with ThreadPoolExecutor(jobs) as pool:
            list(pool.map(lambda lock: self._peer(lock, stage), locks))
        return time.perf_counter() - start

    def _peer(self, lock: envbuild.Lock, stage: str) -> float:
        context, folder = envbuild.render(lock), self.folder / f"peer-{lock.digest[:12]}"
        folder.mkdir(exist_ok=True)
        shutil.copy(PEERS, folder)
        (folder / "conda.txt").write_bytes(context.files["layers/python/conda.txt"])
        pins = "".join(f"{wheel.name}=={wheel.version}\n" for wheel in lock.wheels)
        (folder / "requirements.txt").write_text(pins)
        tag = f"localhost/peer:{lock.digest[:12]}"
        seconds = self._build(context, folder, tag, PEERS_BASE, stage)
        with envbuild.find_engine(self.engine) as engine:
            command = [*engine.command, "run", "--rm", "--network=none", tag]
            return seconds + timed([*command, "python", "-c", "import torch"], engine.env)[0]

    def image_bytes(self) -> int:
        """Of all layers, each counted once. The build cache is left out."""
        with envbuild.find_engine(self.engine) as engine, engine.api() as api:
            return int(api.df()["LayersSize"])

    def stop(self) -> None:
        if self.daemon:
            self.daemon.terminate()
            self.daemon.wait()
            self.daemon = None
            # dockerd leaves the host's network mounted there.
            subprocess.run(["umount", self.folder / "run/netns/default"], capture_output=True)

    def _build(
        self,
        context: BuildContext,
        folder: Path,
        tag: str,
        base: str | None,
        stage: str | None,
    ) -> float:
        sources = envbuild.Sources.discover()
        with envbuild.find_engine(self.engine) as engine:
            base = base or ensure_base(engine, sources).ref
            spec = make_build_spec(context, folder, tag, engine, base, sources, self.folder)
            output = engine.build(replace(spec, target=stage), sources, SILENT)
            lines, start = [], time.perf_counter()
            try:
                lines.extend(output)
            except subprocess.CalledProcessError:
                sys.exit(f"{tag} did not build:\n{''.join(lines[-30:])}")
            return time.perf_counter() - start

    def _forget_locking(self) -> None:
        for name in ("conda", "uv", "metadata"):
            shutil.rmtree(self.state / "home/cache" / name, ignore_errors=True)

    def _start(self) -> None:
        os.environ["ENVBUILD_HOME"] = str(self.state / "home")
        os.environ["DOCKER_HOST"] = f"unix://{self.folder}/sock"
        if self.engine != "docker":
            return
        (settings := self.folder / "daemon.json").write_text("{}")
        command = [shutil.which("dockerd") or "/usr/sbin/dockerd", f"--config-file={settings}"]
        command += [f"--host={os.environ['DOCKER_HOST']}", f"--data-root={self.state}/docker"]
        command += [f"--exec-root={self.folder}/run", f"--pidfile={self.folder}/pid"]
        command += ["--iptables=false", "--ip-forward=false", "--ip-masq=false", "--bridge=none"]
        with (log := self.folder / "log").open("w") as output:
            self.daemon = subprocess.Popen(command, stdout=output, stderr=output)
        while "API listen on" not in log.read_text():
            if self.daemon.poll() is not None:
                sys.exit(f"dockerd does not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.1)


@contextmanager
def _variables(**values: str) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
