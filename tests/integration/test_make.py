import json
import signal

import pytest

from envbuild.engines.build_spec import BuildSpec
from envbuild.engines.discovery import find_engine
from envbuild.indexes.settings import Sources
from envbuild.util.progress import SILENT
from tests.support.marks import embedded_is_large, large
from tests.support.plans import eventually
from tests.support.user import causes, statuses
from tests.support.wheels import Index, write_wheel


def test_an_image_holds_its_packages_and_claims_no_more_than_built(user, small):
    certificate = user.json("make", *small)
    assert (certificate["status"], certificate["level"]) == ("passed", "built")
    assert statuses(certificate) == {"lock": "passed", "import ebtest-greeting": "passed"}
    assert certificate["host"]["gpu"] is None
    source = "import sys, ebtest_words as w; print(sys.version_info[:2], w.__version__)"
    assert user.python(certificate["image"]["ref"], source) == "(3, 12) 2.0"


def test_a_repeat_downloads_and_builds_nothing(user, small, image, index):
    before = user.engine("images", "--all", "--quiet"), len(index.requests)
    # Any download at all would fail on this proxy.
    offline = user.with_env(http_proxy="http://127.0.0.1:9", https_proxy="http://127.0.0.1:9")
    assert offline.json("make", *small)["image"]["ref"] == image
    assert (user.engine("images", "--all", "--quiet"), len(index.requests)) == before


def test_the_image_works_without_envbuild_as_any_user(user, image):
    script = "touch ~/file /work/file && python -c 'import getpass; print(getpass.getuser())'"
    assert user.engine("run", "--rm", "--network=none", "-u", "4321", image, "sh", "-c", script)
    [described] = json.loads(user.engine("image", "inspect", image))
    assert "NVIDIA_DRIVER_CAPABILITIES=compute,utility" in described["Config"]["Env"]
    assert described["Config"]["Labels"]["org.opencontainers.image.description"] == "Python 3.12"


def test_the_password_is_in_no_layer_label_lock_or_log(user, image, index):
    assert index.password not in user.engine("image", "inspect", image)
    assert index.password not in user.engine("history", "--no-trunc", image)
    places = ("/opt", "/etc", "/var", "/root", "/home", "/tmp", "/run", "/usr/local")
    grep = ("grep", "-rlsF", "-D", "skip", index.password, *places)
    assert user.engine("run", "--rm", "--network=none", image, *grep, code=None) == ""
    home = user.env["ENVBUILD_HOME"]
    user.run(
        "grep", "-rF", index.password, f"{home}/data/locks", f"{home}/cache/envbuild/logs", code=1
    )


@embedded_is_large
def test_one_more_package_reuses_every_layer_below_it(user, small, image, tmp_path):
    wheel = write_wheel(tmp_path, "ebtest-local", "0.1")
    result = user("make", *small, wheel, "--tag", "team/app:1")
    steps = [line for line in result.stderr.splitlines() if line.startswith("Building")]
    assert steps == ["Building: Your packages"]
    assert user.python("team/app:1", "import ebtest_local as m; print(m.__version__)") == "0.1"


@embedded_is_large
def test_a_package_that_does_not_import_fails_and_gets_no_tag(user, small, index):
    index.add("ebtest-broken", "1.0", code="import ctypes; ctypes.CDLL('libnowhere.so.1')")
    certificate = user.json("make", *small, "ebtest-broken", "--tag", "broken:1", code=1)
    assert causes(certificate) == ["library-missing"]
    assert user.engine("images", "--quiet", "broken:1") == ""


@large
def test_a_lock_is_kept_until_upgrade(docker, small, index):
    def release(*flags):
        image = docker.json("make", *small, "ebtest-moving", *flags)["image"]["ref"]
        return docker.python(image, "import ebtest_moving as m; print(m.__version__)")

    index.add("ebtest-moving", "1.0")
    assert release() == "1.0"
    index.add("ebtest-moving", "2.0")
    assert release() == "1.0"
    assert release("--upgrade") == "2.0"


@pytest.mark.parametrize(
    ("python", "bytecode"), [("2.7", "__file__"), pytest.param("3.6", "__cached__", marks=large)]
)
def test_an_old_python_gets_its_packages_and_their_bytecode(docker, python, bytecode):
    image = docker.json("make", "six", "--python", python)["image"]["ref"]
    source = f"import os, sys; sys.dont_write_bytecode = 1; import six; p = six.{bytecode}"
    assert docker.python(image, f"{source}; print(os.path.exists(p) and p[-4:])") == ".pyc"


def test_apt_packages_are_installed(docker, small):
    image = docker.json("make", *small, "--apt", "tree")["image"]["ref"]
    assert docker("run", image, "--", "tree", "--version").stdout.startswith("tree v")


@large
def test_a_failed_step_is_shown_with_its_last_lines_and_its_log(user, small):
    # With a base image of one's own, apt chooses the packages during the build.
    wanted = ("--base", user("base").stdout.strip(), "--apt", "ebtest-no-such-package")
    error = user.json("make", *small, *wanted, code=2)["error"]
    assert error["message"].startswith("The build failed at: Debian packages")
    assert "Unable to locate package ebtest-no-such-package" in error["message"]
    user.run("grep", "Unable to locate", error["hint"].rpartition("The full log is ")[2])


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=large)], ids=lambda n: n.name
)
@embedded_is_large
def test_an_interrupted_build_leaves_nothing(user, small, image, index, tmp_path, number):
    name = f"ebtest-slow-{user.env['ENVBUILD_ENGINE']}-{number}"
    index.add(name, "1.0")
    # Locked beforehand, so that the download that is held is the build's.
    user("render", *small, name, "-o", tmp_path)
    tags = ("images", "--format={{.Repository}}:{{.Tag}}", "--filter=dangling=false")
    before = sorted(user.engine(*tags).split())
    index.held.clear()
    index.released.clear()
    index.holding = r"slow.*\.whl"
    with user.start("make", *small, name, "--tag", "half:1") as process:
        try:
            assert index.held.wait(300)
            process.send_signal(number)
            output = process.communicate()[0]
        finally:
            index.holding = None
            index.released.set()
    assert process.returncode == 130, output
    external = ["--external"] if user.env["ENVBUILD_ENGINE"] == "embedded" else []
    assert user.engine("ps", "--all", "--quiet", *external) == ""
    assert sorted(user.engine(*tags).split()) == before
    assert user.json("make", *small, name)["status"] == "passed"


def test_too_little_disk_is_refused_before_any_download(user, small, index, tmp_path):
    user("render", *small, "-o", tmp_path)
    lock = json.loads((tmp_path / "envbuild.lock").read_text())
    lock["wheels"][0] |= {"size": 10**15, "sha256": "0" * 64}
    (tmp_path / "huge.lock").write_text(json.dumps(lock))
    before = len(index.requests)
    flags = ("--lock", tmp_path / "huge.lock", "--extra-index-url", index.url)
    error = user.json("make", *flags, code=3)["error"]
    assert "GB of disk" in error["message"]
    assert "prune" in error["hint"]
    assert len(index.requests) == before


@large
def test_an_interrupted_build_spares_the_one_beside_it(embedded, small, tmp_path):
    with Index(tmp_path / "a") as stopped, Index(tmp_path / "b") as spared:
        processes = []
        for name, server in (("ebtest-stopped", stopped), ("ebtest-spared", spared)):
            server.add(name, "1.0")
            wanted = (*small, name, "--extra-index-url", server.url)
            embedded("render", *wanted, "-o", tmp_path / name)
            server.holding = r"\.whl"
            processes.append(embedded.start("make", *wanted))
            eventually(server.held.is_set, *processes)
        processes[0].terminate()
        said = processes[0].communicate()[0]
        spared.released.set()
        said += processes[1].communicate()[0]
    assert [process.returncode for process in processes] == [130, 0], said
    assert embedded.engine("ps", "--all", "--external", "--quiet") == ""


def test_podman_tidies_up_while_the_image_is_in_use(embedded, monkeypatch, tmp_path):
    monkeypatch.setenv("ENVBUILD_HOME", embedded.env["ENVBUILD_HOME"])
    base = embedded("base").stdout.strip()
    (tmp_path / "Dockerfile").write_text(f"FROM {base}\nRUN touch /made\n")
    spec = BuildSpec(tmp_path, "ebtest:aside", {}, {}, host_network=True)
    with find_engine("embedded") as engine:
        with engine.defer_build_cleanup():
            early = list(engine.build(spec, Sources.discover(), SILENT))
            image = engine.image(spec.tag)
        whole = list(engine.build(spec, Sources.discover(), SILENT))
        assert embedded.engine("ps", "--all", "--external", "--quiet") == ""
        engine.remove_image(image.id)
    assert early[-1].startswith("Successfully tagged")
    assert f"sha256:{whole[-1].strip()}" == image.id
