"""Decide which of a request's conda channels to use, and which to do without."""

from typing import NamedTuple

from envbuild.indexes.conda_channels import DEFAULTS, NO_DEFAULTS, channel_name, find_public_channel
from envbuild.indexes.conda_solver import CondaSolver
from envbuild.indexes.settings import Sources
from envbuild.matrix.tables import Matrix
from envbuild.model.conda_package import CONDA_FORGE
from envbuild.model.request import Request
from envbuild.util.errors import UnavailableError


class Channels(NamedTuple):
    """What became of a request's channels, by name."""

    private: frozenset[str]
    """The channels in use that are not well known. Their packages are never replaced."""
    closed: tuple[str, ...]
    """The well-known public channels that are out of reach, or that may not be contacted."""
    groups: dict[str, tuple[str, ...]]
    """The channels behind a name that stands for several, as ``defaults`` may."""


def open_channels(
    request: Request, sources: Sources, solver: CondaSolver, matrix: Matrix
) -> Channels:
    """Give ``solver`` the request's channels that can be read, in order of priority.

    conda-forge is always among them. Raise ``UnavailableError`` if a channel that is not well known
    cannot be read, since a public package of the same name may be other software.
    """
    settings = sources.other_channels
    configured = () if NO_DEFAULTS in request.channels else settings.searched
    groups = dict(settings.groups)
    is_public: dict[str, bool] = {}
    for channel in (*request.channels, *configured, CONDA_FORGE, *request.all_channels):
        for member in groups.get(channel, [channel]):
            name = channel_name(member)
            if channel in groups and channel != DEFAULTS:
                # A group of the user's own lists names, and only a member's URL shows whose it is.
                member = dict(settings.urls).get(member, member)
            is_known = find_public_channel(member, matrix) is not None
            is_public[name] = is_public.get(name, True) and is_known
    is_public.pop(NO_DEFAULTS, None)

    urls = {}
    closed = []
    for name in is_public:
        try:
            urls[name] = _find_readable_url(name, sources, solver)
        except UnavailableError as error:
            if name == CONDA_FORGE:
                raise
            if not is_public[name]:
                hint = f"{error.hint} Its packages are not looked for anywhere else."
                raise UnavailableError(error.message, hint) from error
            closed.append(name)
    solver.channels = urls
    private = frozenset(name for name in urls if not is_public[name] and name != CONDA_FORGE)
    return Channels(private, tuple(closed), groups)


def _find_readable_url(name: str, sources: Sources, solver: CondaSolver) -> str:
    is_anacondas = name == DEFAULTS or name.startswith("pkgs/")
    if is_anacondas and name not in dict(sources.other_channels.urls):
        # Anaconda's terms of service restrict who may use these, so the user has to set them up.
        raise UnavailableError(f"conda's settings have no URL for the channel {name}.")
    url = sources.conda_channel_url(name)
    solver.check_channel(name, url)
    return url


def describe_closed_channels(request: Request, channels: Channels) -> list[str]:
    """Return a note that names the channels that were not used."""
    closed = channels.closed
    # Every environment.yml searches defaults last, even if it names only conda-forge.
    if not closed or (closed == (DEFAULTS,) and request.channels[-2:] == (CONDA_FORGE, DEFAULTS)):
        return []
    return [
        "These conda channels are out of reach or closed, so conda-forge's packages are used in "
        f"their place: {', '.join(closed)}."
    ]
