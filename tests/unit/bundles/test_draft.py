"""What is gathered from this machine for a bundle, and what stays behind."""

import os
import subprocess
from pathlib import Path

import pytest

from envbuild.bundles.draft import ReproOptions, draft_bundle
from envbuild.bundles.redaction import Redactor
from envbuild.bundles.sandbox import SandboxPermissions
from envbuild.indexes.settings import Sources
from envbuild.matrix.tables import load_matrix
from envbuild.util.errors import BadInputError
from tests.support.bundles import SAMPLE

# Put together here, so that no scanner takes this file for a leak.
KEY = "-----BEGIN OPENSSH PRIVATE" + " KEY-----\nb3BlbnNzaA==\n-----END OPENSSH PRIVATE KEY-----\n"
TOKEN = "hf" + "_" + "aB3" * 11


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def drafted(*command, include=(), variables=None, indexes=None):
    permissions = SandboxPermissions(variables=variables or {})
    paths = list(map(Path, include))
    options = ReproOptions(Path("bug.tgz"), command or ["true"], paths, permissions, 9)
    return draft_bundle(options, indexes or Sources(), load_matrix())


@pytest.mark.parametrize(
    ("command", "included"),
    [
        (["python", "a.py", "--config", "data.yaml"], ["a.py"]),
        (["python", "./tools/b.py"], ["tools/b.py"]),
        (["pytest", "a.py::test_it[1]"], ["a.py"]),
        (["sh", "-c", "python a.py&&python 'tools/b.py'"], ["a.py", "tools/b.py"]),
        (["python", "-m", "a"], ["a.py"]),
        (["python", "-m", "tools.b"], ["tools/b.py"]),
        (["./go"], ["go"]),
        (["python", "my script.py"], ["my script.py"]),
        (["python", "-c", "print(\"it's)"], []),
    ],
)
def test_scripts_that_the_command_names_go_in_and_data_does_not(command, included):
    write(dict.fromkeys(["a.py", "tools/b.py", "tools/t.csv", "data.yaml", "my script.py"], ""))
    write({"go": "#!/bin/sh\n"})
    found = drafted(*command)
    assert list(found.contents.files) == included
    assert found.call.command == tuple(command)
    assert ["data.yaml" in hint for hint in found.warnings] == [True] * ("data.yaml" in command)


def test_paths_of_this_machine_become_the_containers(blank_machine):
    write({"a.py": "", "../home/b.py": "", "../data/x.npy": "", ".venv/pyvenv.cfg": ""})
    words = [Path("a.py").absolute(), blank_machine / "home/b.py", "--in=../data/x.npy"]
    found = drafted(".venv/bin/python3.11", *map(str, words), include=["../data"])
    assert found.call.command == ("python", "./a.py", "./b.py", "--in=./data/x.npy")
    assert list(found.contents.files) == ["a.py", "b.py", "data/x.npy"]


def test_absolute_paths_in_options_and_variables():
    write({"sub/d.csv": ""})
    here = Path.cwd()
    words = ["run", f"data={here}/sub/d.csv", "--out", f"{here}/sub/new.txt", "/elsewhere"]
    found = drafted(*words, include=["sub"], variables={"PYTHONPATH": f"{here}:{here}/sub"})
    assert found.call.command == ("run", "data=./sub/d.csv", "--out", "./sub/new.txt", "/elsewhere")
    assert found.call.variables == {"PYTHONPATH": ".:./sub"}


def test_private_files_stay_even_when_they_are_named():
    private = [".env", "sub/.ENV.local", "prod.env", ".git/config", ".aws/credentials", "id_rsa"]
    private += ["tls.pem", ".netrc", "kaggle.json", "conf/secrets.yaml"]
    kept = ["model.py", "secrets.py", "tokenizer.json", "sub/keys.npy"]
    write(dict.fromkeys(private + kept, "x") | {"deploy": KEY, "../home/notes.txt": "x"})
    os.symlink(".env", "settings")
    os.symlink("../home/notes.txt", "notes")
    os.symlink("model.py", "alias.py")
    for include in (["."], [*private, *kept, "deploy", "settings", "alias.py"]):
        found = drafted(include=include)
        assert sorted(found.contents.files) == sorted([*kept, "alias.py"])
        assert {".env", "deploy", "settings"} <= found.left_out.keys()
    assert "link" in drafted(include=["."]).left_out["notes"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_known_secrets_leave_a_copy_and_the_rest_is_untouched(monkeypatch, encoding):
    monkeypatch.setenv("WANDB_API_KEY", "from-the-environment")
    write(
        {
            ".env": "export DB_PASSWORD='from-the-file' # x\r\nMODEL=resnet-fifty\r\n".encode(
                encoding
            )
        }
    )
    text = "# é\r\nf('{}', '{}', '{}', 'resnet-fifty')\r\n"
    script = text.format("from-the-environment", "from-the-file", "from the index").encode(encoding)
    write({"a.py": script, "clean.py": text.encode(encoding), "w.bin": b"\0from-the-file"})
    indexes = Sources(index_url="https://me:from%20the%20index@index.example/simple")
    found = drafted(include=["."], indexes=indexes)
    assert found.contents.files == {
        "a.py": text.format("****", "****", "****").encode(encoding),
        "clean.py": text.encode(encoding),
    }
    assert found.contents.edited == {"a.py": "a credential on line 2"}
    assert Path("a.py").read_bytes() == script


@pytest.mark.parametrize(
    ("text", "safe"),
    [
        (f"login('{TOKEN}')", "login('****')"),
        (f'key = """{KEY}"""', 'key = """****\n"""'),
        ("get('https://me:p%40ss@host.example/x')", "get('https://****@host.example/x')"),
        ("https://host.example/a?token=abcdefgh1&x=1", "https://host.example/a?token=****&x=1"),
        ('{"Authorization": "Bearer abc.def.ghi"}', '{"Authorization": "Bearer ****"}'),
        ('os.environ["MY_API_KEY"] = "0123abcd9"', 'os.environ["MY_API_KEY"] = "****"'),
        ("password: hunter2hunter\n", "password: ****\n"),
        ("DB_PASSWORD=supersecret\npassword: Hunter2#x", "DB_PASSWORD=****\npassword: ****"),
        (r'"api_key = \"abcd1234\"\n"', r'"api_key = \"****\"\n"'),
        (f"login(key='{'0a' * 20}')", "login(key='****')"),
        ("train --api-key=abcdefg --lr 1", "train --api-key=**** --lr 1"),
    ],
)
def test_secrets_that_nothing_else_names(text, safe):
    assert Redactor([]).hide_secrets(text) == safe


@pytest.mark.parametrize(
    "text",
    [
        "pad_token = '<extra_id_0>'; eos_token='endoftext'; token = tokens12345\n",
        "tokenizer = 'bert-base-uncased2'; max_tokens = '12345678'",
        "hf_hub_download_with_retries_and_backoff(x); import sk-learn",
        "git clone ssh://git@host.example/x; --pad-token '[PAD]'",
        "password = getpass(); password=None",
        'print("password:",len(x),"chars"); from m import hf_convertCheckpointToPytorch',
        """url = "db://%s:%s@%s/x" % a or f"db://{user}:{word}@{host}/x" """,
        """pad_token="extra_id_0"; row = {"token": "covid-19"}; "run --no-password a.yaml" """,
    ],
)
def test_ordinary_code_is_left_alone(text):
    assert Redactor([]).hide_secrets(text, is_python=True) == text


def test_a_common_word_is_no_secret_and_a_script_is_never_packed_broken(monkeypatch):
    write({"../.env": "DB_PASSWORD=password\nSORT_KEY=length\nMY_TOKEN=from_above_1\n"})
    monkeypatch.setenv("DATABASE", "postgresql://postgres@localhost")
    write({"a.py": "def postgres(password, max_length='from_above_1'): pass", "w": f"\0{TOKEN}"})
    assert drafted(include=["."]).contents.files == {
        "a.py": b"def postgres(password, max_length='****'): pass"
    }
    write({"a.py": "\nfrom_above_1 = 2"})
    with pytest.raises(BadInputError, match="a credential on line 2, and would not run"):
        drafted(include=["."])


def test_what_git_ignores_is_listed_and_can_be_named(monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    write({".gitignore": "*.npy", "pkg/a.py": "", "pkg/w.npy": ""})
    subprocess.run(["git", "init", "--quiet"], check=True)
    assert "git ignores" in drafted(include=["pkg"]).left_out["pkg/w.npy"]
    for include in (["pkg", "pkg/w.npy"], ["pkg/w.npy", "pkg"]):
        found = drafted(include=include)
        assert (list(found.contents.files), found.left_out) == (["pkg/a.py", "pkg/w.npy"], {})


def test_the_home_folder_and_the_name(monkeypatch):
    monkeypatch.setenv("HOME", "/home/alice")
    monkeypatch.setenv("USER", "alice")
    text = "/home/alice/x /home/alice. /home/alice2 /scratch/alice/y cache_alice malice alice@"
    assert Redactor([]).redact_output(text) == (
        "/home/user/x /home/user. /home/alice2 /scratch/<user>/y cache_<user> malice <user>@"
    )


def test_only_variables_that_steer_the_stack_travel(monkeypatch):
    taken = {"CUDA_LAUNCH_BLOCKING": "1", "TF_DETERMINISTIC_OPS": "1", "JAX_ENABLE_X64": "1"}
    left = {"CUDA_HOME": "/usr/cuda", "CUDA_VISIBLE_DEVICES": "3", "TF_VAR_region": "x"}
    left |= {"CUDA_API_TOKEN": "abcdef", "TF_TOKEN_app": "ghijkl", "EDITOR": "vi", "USER": "alice"}
    for name, value in (taken | left | {"THEANO_FLAGS": "base_compiledir=/big/alice"}).items():
        monkeypatch.setenv(name, value)
    given = {"SEED": "1", "HF_TOKEN": "mnopq7"}
    found = drafted("run", "--password", "stuvwx", "mnopq7", variables=given)
    assert found.call.variables == taken | {
        "THEANO_FLAGS": "base_compiledir=/big/user",
        "SEED": "1",
    }
    assert found.call.command == ("run", "--password", "****", "****")
    assert (found.call.withheld, found.permissions.variables) == (
        ("HF_TOKEN",),
        {"HF_TOKEN": "mnopq7"},
    )


def test_an_earlier_bundle_is_replaced_and_not_included():
    write({"bug.tgz": SAMPLE.read_bytes(), "a.py": ""})
    assert list(drafted(include=["."]).contents.files) == ["a.py"]


def test_files_past_the_limit_are_refused_unread():
    with Path("weights.bin").open("wb") as file:
        file.truncate(10**10)
    with pytest.raises(BadInputError, match=r"limit is 256 MB\. The largest is weights\.bin"):
        drafted(include=["."])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("numpy -o b.tgz", "no command"),
        ("numpy -o b.tgz python a.py", "no command"),
        ("numpy -o a.py -- true", "not an earlier bundle"),
        ("numpy -o . -- true", "not an earlier bundle"),
        ("numpy -o absent/b.tgz -- true", "folder is missing"),
        ("numpy -o b.tgz --include absent -- true", "absent does not exist"),
        ("numpy -o b.tgz --include .. -- true", "contains the current folder"),
        ("numpy -o b.tgz -e 1x=2 -- true", "not a variable's name"),
        ("numpy -o b.tgz -v absent:/data -- true", "cannot be mounted"),
        ("numpy -o b.tgz --time-limit nan -- true", "--time-limit must be"),
        ("-o b.tgz -- true --json", "Nothing was asked for"),
    ],
)
def test_bad_input_is_refused_before_an_engine_is_looked_for(cli, arguments, cause):
    write({"a.py": "mine"})
    reply = cli("repro", *arguments.split())
    assert (reply.code, reply.out) == (2, "")
    assert cause in reply.err
    assert (os.listdir(), Path("a.py").read_text()) == (["a.py"], "mine")
