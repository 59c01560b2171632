"""`envbuild list`, and the page of the manual that has the same table."""

from scripts import supported_stacks


def test_the_docs_table_is_the_matrixs():
    assert supported_stacks.PAGE.read_text("utf-8") == supported_stacks.render_page(), (
        "run python scripts/supported_stacks.py"
    )


def test_with_no_name_the_newest_of_each_framework_is_shown(cli):
    reply = cli("list")
    names = {line.split()[0] for line in reply.out.splitlines() if line}
    assert {"torch", "tensorflow", "jax", "theano", "matlab"} <= names
    assert "older builds are not shown" in reply.out


def test_a_target_narrows_it_to_what_resolve_accepts(cli):
    target = ("--gpu", "GTX 1080 Ti", "--driver", "535", "--json")
    stacks = cli("list", "torch", *target).json
    assert stacks[0] == cli("resolve", "torch", *target).json["stack"]
    assert len(stacks) < len(cli("list", "torch", "--json").json)


def test_the_gpus_are_those_that_some_cudnn_serves(cli):
    row = cli("list", "tensorflow==2.21.0").out.splitlines()[1].split()
    assert row[:2] + row[-3:] == ["tensorflow", "2.21.0", "9.x", "3.10-3.13", "6.0-12.0"]


def test_nothing_fitting_is_exit_1_and_an_unknown_name_is_exit_2(cli):
    assert cli("list", "theano", "--gpu", "H100", "--json")[:2] == (1, "[]\n")
    reply = cli("list", "tensorflw")
    assert (reply.code, "Did you mean tensorflow" in reply.err) == (2, True)
