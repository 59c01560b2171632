import json
import os
import time
import urllib.request

from tests.support.daemons import free_port
from tests.support.marks import large


def test_the_exit_code_is_the_commands(user, image):
    assert user("run", image, "--", "sh", "-c", "echo out; exit 42", code=42).stdout == "out\n"


def test_it_has_this_folder_this_user_and_a_home_that_lasts(user, image):
    user("run", image, "--", "sh", "-c", "echo kept > ~/note; echo made > result")
    assert (user.folder / "result").read_text() == "made\n"
    assert (user.folder / "result").stat().st_uid == os.getuid()
    assert user("run", image, "--", "sh", "-c", "cat ~/note").stdout == "kept\n"


def test_arguments_variables_and_volumes_arrive_as_typed(user, image, tmp_path):
    (tmp_path / "data").write_text("mounted")
    source = "import os, sys; print(sys.argv[1:], os.environ['A'], open('/in/data').read())"
    flags = ("-e", "A=b c", "-v", f"{tmp_path}:/in:ro")
    result = user("run", *flags, image, "--", "python", "-c", source, "$(id); x", "--json")
    assert result.stdout == "['$(id); x', '--json'] b c mounted\n"


def test_a_licence_is_passed_at_run_time_to_the_framework_that_needs_it(docker, small, tmp_path):
    plain = docker.json("make", *small)["image"]["ref"]
    stack = {"frameworks": {"matlab": "R2024b"}, "python": "3.12", "cuda": "12.2", "cudnn": None}
    docker.engine("create", "--name=labelled", plain)
    label = f"--change=LABEL io.envbuild.stack='{json.dumps(stack)}'"
    docker.engine("commit", label, "labelled", "licensed:1")
    docker.engine("rm", "labelled")
    (tmp_path / "my.lic").write_text("key")
    user = docker.with_env(MLM_LICENSE_FILE=f"27000@server:{tmp_path / 'my.lic'}")
    source = "import os; print(os.environ.get('MLM_LICENSE_FILE'))"
    assert user.python(plain, source) == "None"
    server, file = user.python("licensed:1", source).split(":")
    assert (server, user("run", "licensed:1", "--", "cat", file).stdout) == ("27000@server", "key")
    docker.engine("rmi", "licensed:1")


def test_shared_memory_is_enough_for_a_data_loader(user, image):
    assert int(user.python(image, "import shutil; print(shutil.disk_usage('/dev/shm')[0])")) > 1e9


@large
def test_a_published_port_answers_and_ending_envbuild_ends_the_container(user, image):
    port = free_port()
    (user.folder / "page").write_text("served")
    server = ("python", "-m", "http.server", port)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with user.start("run", "-p", f"{port}:{port}", image, "--", *server) as process:
        try:
            while process.poll() is None:
                try:
                    assert opener.open(f"http://127.0.0.1:{port}/page").read() == b"served"
                    break
                except OSError:
                    time.sleep(0.2)
        finally:
            process.terminate()
        output = process.communicate()[0]
    assert process.returncode == 130, output
    assert user.engine("ps", "--all", "--quiet") == ""


def test_a_gpu_that_is_asked_for_and_not_passed_through_is_an_error(user, image, no_gpu):
    result = user("run", "--gpus", "all", image, "--", "true", code=3)
    assert "NVIDIA Container Toolkit" in result.stderr
