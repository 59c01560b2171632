import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envbuild.model.image_names import check_tag
from envbuild.model.request import MAX_REQUIREMENTS, Request
from envbuild.util.errors import BadInputError
from envbuild.util.secret_files import strip_url_secrets


def test_values_are_normalised():
    request = Request.parse(
        [" Scikit_Learn >= 1.5", "scikit-learn>=1.5", "/w/My_Lib-1.0-py3-none-any.whl"],
        python="py311",
        cuda="cu126",
        cudnn="9.x",
        apt=["LibGL1", "ffmpeg", "libgl1"],
    )
    assert request == Request(
        ("scikit-learn>=1.5", "my-lib @ file:///w/My_Lib-1.0-py3-none-any.whl"),
        python="3.11",
        cuda="12.6",
        cudnn="9",
        apt=("ffmpeg", "libgl1"),
    )


def test_a_wheel_in_an_unknown_users_home_is_just_a_path():
    request = Request.parse(["~no-such-user/a-1-py3-none-any.whl"])
    assert request.requirements[0].endswith("no-such-user/a-1-py3-none-any.whl")


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"requirements": ["torch=2.7.1"]}, "not a requirement"),
        ({"requirements": ["torch", "2.7.1"]}, "a version with no package"),
        ({"requirements": ["torch\nRUN id"]}, "not a requirement"),
        ({"requirements": ["a" * 2001]}, "not a requirement"),
        ({"requirements": ["a; python_version ~= 'x'"]}, "marker"),
        ({"requirements": ["a @ hg+https://hg.example/a@main"]}, "hg.example/a@main"),
        ({"requirements": ["git+https://g.example/a#subdirectory=../b"]}, "lies outside"),
        ({"requirements": ["git+https://g.example:port/a"]}, "URL is not valid"),
        ({"build_env": ["MAX_JOBS"]}, "NAME=VALUE"),
        ({"build_env": ["A=b\nRUN id"]}, "NAME=VALUE"),
        ({"build_env": ["HF_TOKEN=correct-horse"]}, "looks like a secret"),
        ({"requirements": ["a"] * (MAX_REQUIREMENTS + 1)}, "limit"),
        ({"python": "three"}, "not a Python version"),
        ({"cuda": ""}, "not a CUDA version"),
        ({"apt": ["git curl"]}, "Debian package"),
        ({"apt": ["--allow-unauthenticated"]}, "Debian package"),
        ({"apt": ["git\nRUN id"]}, "Debian package"),
        ({"base": "debian\nRUN id"}, "not an image name"),
    ],
)
def test_bad_values(values, said):
    with pytest.raises(BadInputError, match=said):
        Request.parse(**values)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:se/cr et@host/x", "https://host/x"),
        ("https://me:a@b@host/x?token=t", "https://host/x"),
        ("git+https://token@host/a.git@main", "git+https://host/a.git@main"),
        ("me:secret@host/x", "host/x"),
        ("torch=2", "torch=2"),
    ],
)
def test_secrets_are_cut_from_text_that_did_not_parse(text, shown):
    assert strip_url_secrets(text) == shown


@pytest.mark.parametrize("tag", ["App", "a b", "a:", "-a", "a:1\n", "a" * 256])
def test_bad_tags(tag):
    with pytest.raises(BadInputError, match="not a valid tag"):
        check_tag(tag)


def test_a_tag_can_name_a_registry():
    assert check_tag("localhost:5000/team/app:1.2") == "localhost:5000/team/app:1.2"


PIECES = st.sampled_from(
    [*"[];@/~*'\n ", "a", "==", "1.0", "https://", "-1-py3-none-any.whl", "os_name", "<", "extra"]
)


@settings(max_examples=60, deadline=None, database=None)
@given(st.text(max_size=20) | st.lists(PIECES, max_size=8).map("".join))
def test_any_text_is_bad_input_or_one_line_that_reads_the_same_again(text):
    try:
        request = Request.parse([text])
    except BadInputError:
        return
    assert request.requirements[0].isprintable()
    assert Request.parse(request.requirements) == request
