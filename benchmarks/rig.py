"""A private engine for benchmarks, which can be reset to a state with only the base image."""

import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import envbuild
from envbuild.image.base_image import ensure_base
from envbuild.image.build_image import make_build_spec
from envbuild.image.render_context import BuildContext
from envbuild.util.paths import clean_cache
from envbuild.util.progress import SILENT

ENVBUILD = [str(Path(sys.executable).with_name("envbuild"))]
PEERS = Path(__file__).with_name("peers") / "Dockerfile"
PEERS_BASE = "localhost/peers-base"
_APPLICATION_PROJECT = 'requires = ["torch"]\n[image]\ncopy = ["app"]\n'


def time_command(command: Sequence[str], env: dict[str, str] | None = None) -> tuple[float, int]:
    """Run a command, and return its duration in seconds and its own process's peak memory."""
    peak_memory = 0
    start = time.perf_counter()
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:

        def watch_memory() -> None:
            nonlocal peak_memory
            with suppress(OSError, IndexError):
                while True:
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peak_memory = 1024 * int(status.partition("VmHWM:")[2].split()[0])
                    time.sleep(0.1)

        threading.Thread(target=watch_memory, daemon=True).start()
        output = process.communicate()[0]
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{output[-4000:]}")
    return time.perf_counter() - start, peak_memory


def cpu_seconds() -> float:
    """Return the CPU time of the whole machine so far, since the engine does most of the work."""
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


class BenchmarkRig:
    """A Docker or an embedded engine, and an ENVBUILD_HOME, all inside one folder.

    A "peer" is the plain Dockerfile that envbuild is compared with.
    """

    def __init__(self, folder: Path, engine: str) -> None:
        self.folder = folder
        self.engine = engine
        self.state = folder / "state"
        self.pristine = folder / "pristine"
        """A copy of ``state`` with only the base image, which ``reset`` restores."""
        self.daemon: subprocess.Popen[bytes] | None = None
        self.peak = 0
        """The peak memory of envbuild's own process, in bytes."""

    def prepare(self) -> None:
        """Build what envbuild and the peer both start from: Debian, g++ and the installers."""
        self.state.mkdir(parents=True)
        self._start_engine()
        folder = self.folder / "base"
        context = envbuild.render(self.create_lock([]))
        envbuild.write_context(context, folder)
        with (folder / "Dockerfile").open("a") as file:
            file.write("FROM base\nCOPY --from=installers /opt/envbuild-installers /opt/tools\n")
        self._time_build(context, folder, PEERS_BASE, None, None)
        self.stop()
        self._clear_lock_caches()
        subprocess.run(["cp", "-a", self.state, self.pristine], check=True)

    def reset(self) -> None:
        """Restart the engine with only what :meth:`prepare` built."""
        self.stop()
        shutil.rmtree(self.state)
        subprocess.run(["cp", "-a", self.pristine, self.state], check=True)
        self._start_engine()

    def create_lock(self, requirements: Sequence[str], python: str | None = None) -> envbuild.Lock:
        """Return the lock that ``make`` would use, so that the peer installs the same versions."""
        with _temporary_variables(ENVBUILD_HOME=str(self.folder / "locking")):
            request = envbuild.Request.parse(requirements, python=python)
            return envbuild.lock(request, envbuild.Target.parse([], None))

    def time_make(self, *arguments: str) -> float:
        """Return the seconds that ``envbuild make`` takes."""
        return self._time_envbuild("make", *arguments)

    def time_edit(self, lock: envbuild.Lock, text: str, *, is_peer: bool) -> float:
        """Write an application's one module, and return the seconds until its image is tested."""
        folder = self._find_peer_folder(lock) if is_peer else self.folder / "project"
        (folder / "app").mkdir(parents=True, exist_ok=True)
        (folder / "app/main.py").write_text(text)
        if is_peer:
            return self.time_peer(lock, "application")
        (folder / "envbuild.toml").write_text(_APPLICATION_PROJECT)
        with chdir(folder):
            return self.time_make()

    def time_certify(self, plan: str, jobs: int) -> float:
        """Return the seconds that ``envbuild certify`` takes for a project file with this text."""
        file = self.folder / "envbuild.toml"
        file.write_text(plan)
        return self._time_envbuild(
            "certify", str(file), f"--jobs={jobs}", f"-o{self.state}/results"
        )

    def _time_envbuild(self, *arguments: str) -> float:
        os.sync()
        seconds, peak = time_command([*ENVBUILD, *arguments, "--engine", self.engine])
        self.peak = max(self.peak, peak)
        return seconds

    def time_peer(self, lock: envbuild.Lock, stage: str) -> float:
        """Return the seconds needed to build a stage of the peer, and import torch in it."""
        os.sync()
        return self._build_and_run_peer(lock, stage)

    def time_peers(self, locks: Sequence[envbuild.Lock], stage: str, jobs: int) -> float:
        """Return the seconds that :meth:`time_peer` takes for all locks, ``jobs`` at a time."""
        os.sync()
        start = time.perf_counter()
        with ThreadPoolExecutor(jobs) as pool:
            list(pool.map(lambda lock: self._build_and_run_peer(lock, stage), locks))
        return time.perf_counter() - start

    def _find_peer_folder(self, lock: envbuild.Lock) -> Path:
        return self.folder / f"peer-{lock.digest[:12]}"

    def _build_and_run_peer(self, lock: envbuild.Lock, stage: str) -> float:
        context = envbuild.render(lock)
        folder = self._find_peer_folder(lock)
        folder.mkdir(exist_ok=True)
        shutil.copy(PEERS, folder)
        (folder / "conda.txt").write_bytes(context.files["layers/python/conda.txt"])
        pins = "".join(f"{wheel.name}=={wheel.version}\n" for wheel in lock.wheels)
        (folder / "requirements.txt").write_text(pins)
        tag = f"localhost/peer:{lock.digest[:12]}"
        seconds = self._time_build(context, folder, tag, PEERS_BASE, stage)
        with envbuild.find_engine(self.engine) as engine:
            command = [*engine.command, "run", "--rm", "--network=none", tag]
            return seconds + time_command([*command, "python", "-c", "import torch"], engine.env)[0]

    def image_bytes(self) -> int:
        """Return the size of all layers, each counted once, without the build cache."""
        with envbuild.find_engine(self.engine) as engine, engine.api() as api:
            return int(api.df()["LayersSize"])

    def stop(self) -> None:
        """Stop the Docker daemon, if this rig has one."""
        if self.daemon:
            self.daemon.terminate()
            self.daemon.wait()
            self.daemon = None
            # dockerd leaves the host's network mounted there.
            subprocess.run(["umount", self.folder / "run/netns/default"], capture_output=True)

    def _time_build(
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
            lines = []
            start = time.perf_counter()
            try:
                lines.extend(output)
            except subprocess.CalledProcessError:
                sys.exit(f"{tag} did not build:\n{''.join(lines[-30:])}")
            return time.perf_counter() - start

    def _clear_lock_caches(self) -> None:
        for name in ("conda", "uv", "metadata"):
            clean_cache(name)

    def _start_engine(self) -> None:
        os.environ["ENVBUILD_HOME"] = str(self.state / "home")
        os.environ["DOCKER_HOST"] = f"unix://{self.folder}/sock"
        if self.engine != "docker":
            return
        settings = self.folder / "daemon.json"
        settings.write_text("{}")
        command = [shutil.which("dockerd") or "/usr/sbin/dockerd", f"--config-file={settings}"]
        command += [f"--host={os.environ['DOCKER_HOST']}", f"--data-root={self.state}/docker"]
        command += [f"--exec-root={self.folder}/run", f"--pidfile={self.folder}/pid"]
        command += ["--iptables=false", "--ip-forward=false", "--ip-masq=false", "--bridge=none"]
        log = self.folder / "log"
        with log.open("w") as output:
            self.daemon = subprocess.Popen(command, stdout=output, stderr=output)
        while "API listen on" not in log.read_text():
            if self.daemon.poll() is not None:
                sys.exit(f"dockerd does not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.1)


@contextmanager
def _temporary_variables(**values: str) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
