"""Every pin of torchvision and torchaudio names a wheel that PyTorch published."""

import pytest

from envbuild.compatibility.resolver import list_candidates, resolve
from envbuild.locking.stack_requirements import pin_stack
from envbuild.matrix.tables import load_matrix
from envbuild.model.request import Request
from envbuild.model.target import Target
from tests.support.offline import versions
from tests.support.wheels import Index

# The releases on PyTorch's index that have a local version, for the variants in the matrix.
# The sources are those of the matrix's rows: mostly pip's "from versions:" lists in bug reports.
PUBLISHED = {
    "torchvision": {
        "cu92": "0.4.0 0.4.1 0.4.2 0.5.0 0.6.0 0.6.1 0.7.0 0.8.1 0.8.2",
        "cu101": "0.6.0 0.6.1 0.7.0 0.8.1 0.8.2 0.9.0 0.9.1",
        "cu110": "0.8.1 0.8.2",
        "cu111": "0.9.0 0.9.1 0.10.0 0.10.1 0.11.0 0.11.1 0.11.2 0.11.3",
        "cu113": "0.11.0 0.11.1 0.11.2 0.11.3 0.12.0 0.13.0 0.13.1",
        "cu115": "0.12.0",
        "cu116": "0.13.0 0.13.1 0.14.0 0.14.1",
        "cu118": "0.15.1 0.15.2 0.16.0 0.16.1 0.16.2 0.17.0 0.17.1 0.17.2 0.18.0 0.18.1 0.19.0 "
        "0.19.1 0.20.0 0.20.1 0.21.0 0.22.0 0.22.1",
        "cu121": "0.20.0 0.20.1",
        "cu124": "0.19.0 0.19.1",
        "cu126": "0.21.0 0.23.0 0.24.0 0.24.1 0.25.0 0.26.0 0.27.0 0.27.1 0.28.0 0.29.0 0.29.1",
        "cu128": "0.22.0 0.22.1 0.26.0",
        "cu129": "0.23.0",
        "cu130": "0.24.0 0.24.1 0.25.0",
        "cu132": "0.27.0 0.27.1 0.28.0 0.29.0 0.29.1 0.29.2",
    },
    "torchaudio": {
        "cu111": "0.10.0 0.10.1",
        "cu113": "0.10.0 0.10.1 0.10.2 0.11.0 0.12.0 0.12.1",
        "cu115": "0.11.0",
        "cu116": "0.12.0 0.12.1 0.13.0 0.13.1",
        "cu118": "2.0.1 2.0.2 2.1.0 2.1.1 2.1.2 2.2.0 2.2.1 2.2.2 2.3.0 2.3.1 2.4.0 2.4.1 2.5.0 "
        "2.5.1 2.6.0 2.7.0 2.7.1",
        "cu121": "2.5.0 2.5.1",
        "cu124": "2.4.0 2.4.1",
        "cu126": "2.6.0 2.8.0 2.9.0 2.9.1 2.10.0 2.11.0",
        "cu128": "2.7.0 2.7.1 2.11.0",
        "cu129": "2.8.0",
        "cu130": "2.9.0 2.9.1 2.10.0",
        "cu132": "2.11.1",
    },
}
# These had no CUDA code, and so one wheel for every variant.
PLAIN_TORCHAUDIO = "0.3.0 0.4.0 0.5.0 0.5.1 0.6.0 0.7.0 0.7.2 0.8.0 0.8.1 0.9.0 0.9.1"

TORCH_BUILDS = load_matrix().frameworks["torch"].builds


def published_for(variant):
    pins = {f"torchaudio==={release}" for release in PLAIN_TORCHAUDIO.split()}
    for name, by_variant in PUBLISHED.items():
        pins |= {f"{name}==={r}+{variant}" for r in by_variant.get(variant, "").split()}
    return pins


def companion_pins(build, *requirements):
    request = Request.parse([f"torch=={build.version}+{build.variant}", *requirements])
    candidate = next(list_candidates(request, Target(), matrix=load_matrix()))
    constraints = pin_stack(
        candidate, request, candidate.pythons[0], matrix=load_matrix()
    ).stack_query.constraints
    return {text for text in constraints if text.startswith(tuple(PUBLISHED))}


def test_every_companion_of_every_build_on_pytorchs_index_was_published():
    unpublished = set()
    for build in TORCH_BUILDS:
        if build.index != "vendor":
            continue
        pins = companion_pins(build)
        assert len(pins) == len(build.companions)
        for name, releases in build.companions.items():
            for release in releases:
                pins |= companion_pins(build, f"{name}=={release}")
        unpublished |= pins - published_for(build.variant)
    assert unpublished == set()


@pytest.mark.parametrize(
    ("torch", "vision", "audio"),
    [("1.7.0+cu110", "0.8.1+cu110", "0.7.0"), ("1.9.1+cu111", "0.10.1+cu111", "0.9.1")],
)
def test_an_old_stack_locks_from_an_index_with_only_what_was_published(
    shelf, tmp_path, torch, vision, audio
):
    variant = torch.partition("+")[2]
    needs_torch = [f"torch=={torch.partition('+')[0]}"]
    with Index(tmp_path / "pytorch") as pytorch:
        pytorch.add("torch", torch, under=variant)
        pytorch.add("torchvision", vision, under=variant, requires=needs_torch)
        default = tmp_path / "pytorch" / "default"
        for name in ("pip", "numpy", "setuptools"):
            pytorch.add(name, "1.0", under=default)
        pytorch.add("torchaudio", audio, under=default, requires=needs_torch)
        sources = shelf.sources(
            no_index=False,
            find_links=(),
            index_url=f"{pytorch.url}/default",
            torch_index=pytorch.url,
        )
        found = versions(shelf.lock(f"torch=={torch}", *PUBLISHED, python="3.8", sources=sources))
    assert (found["torch"], found["torchvision"], found["torchaudio"]) == (torch, vision, audio)


@pytest.mark.parametrize(
    ("torch", "companion", "instead"),
    [
        ("1.7.0+cu110", "torchvision==0.8.0+cu110", "torchvision 0.8.1"),
        ("2.13.0+cu132", "torchaudio==2.11.0", "torchaudio 2.11.1"),
        # The default index's torchaudio 2.11.0 refuses, on import, any CUDA but 13.0.
        ("2.15.0", "torchaudio==2.11.0", "torchaudio 2.11.1"),
    ],
)
def test_a_release_that_does_not_exist_for_the_build_is_refused(torch, companion, instead):
    found = resolve(
        Request.parse([f"torch=={torch}", companion]), Target(), vendor=True, matrix=load_matrix()
    )
    assert f"goes with {instead}." in found.problems[0].message
