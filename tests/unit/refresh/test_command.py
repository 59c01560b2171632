import pytest

from tests.support.daemons import free_port
from tests.unit.refresh.vendors import add_torch


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["troch"], "Did you mean torch?"),
        (["theano"], "cannot be learnt"),
        (["--matrix", "absent"], "is not a matrix"),
        (["--find-links", "absent"], "does not exist"),
    ],
)
def test_bad_input_is_refused_before_the_index_is_asked(cli, index, arguments, words):
    reply = cli("refresh", *arguments, "--json")
    assert (reply.code, list(reply.json), index.requests) == (2, ["error"], [])
    assert words in reply.err


def test_a_framework_file_that_is_not_toml_is_named(cli, index, folder):
    (folder / "frameworks/jax.toml").write_text("[[builds")
    reply = cli("refresh", "--matrix", folder)
    assert reply.code == 2
    assert "jax.toml" in reply.err


def test_an_unreachable_index_is_exit_3(cli, index):
    reply = cli("refresh", "--index-url", f"http://127.0.0.1:{free_port()}", "--json")
    assert reply.code == 3
    assert "Cannot get" in reply.json["error"]["message"]


def test_nothing_is_written_when_a_wheel_cannot_be_had(cli, index, folder):
    before = (folder / "frameworks/torch.toml").read_text()
    add_torch(index, "2.2.0")
    index.add("jax", "2.0")
    index.put("jax-2.0-py3-none-any.whl", b"not a zip")
    reply = cli("refresh", "--matrix", folder)
    assert reply.code == 3
    assert "jax-2.0-py3-none-any.whl is damaged" in reply.err
    assert (folder / "frameworks/torch.toml").read_text() == before


def test_an_index_without_the_framework_gets_a_note(cli, index):
    reply = cli("refresh", "pytorch")
    assert reply.code == 0
    assert "The index has no wheels of torch." in reply.out
    assert "There is nothing to add." in reply.out


def test_each_new_release_is_printed(cli, index, folder):
    add_torch(index, "2.2.0")
    reply = cli("refresh", "torch", "--matrix", folder)
    assert reply.out.split()[:3] == ["Added", "torch", "2.2.0,"]
