"""Choose an environment of a pixi workspace. The manifest's and the lock's readers share this."""

from collections.abc import Collection, Sequence

from envbuild.util.errors import BadInputError, did_you_mean, quoted

DEFAULT_ENVIRONMENT = "default"


def choose_environment(selected: Sequence[str], environments: Collection[str]) -> str:
    """Return the environment that was selected, as in ``pixi.toml[cuda]``, or else the default."""
    if len(selected) > 1:
        raise BadInputError(
            f"An image holds one environment of pixi's, and {len(selected)} are named.",
            "Define an environment that has the features of both.",
        )
    name = selected[0] if selected else DEFAULT_ENVIRONMENT
    if name not in environments:
        raise BadInputError(
            f"It has no environment {quoted(name)}.", did_you_mean(name, environments)
        )
    return name


def unsupported_platform_error(environment: str, subdir: str) -> BadInputError:
    """Return the error for an environment that is not locked for the image's platform."""
    return BadInputError(
        f"Its environment {quoted(environment)} has no packages for {subdir}.",
        f"Run `pixi workspace platform add {subdir}`, or set the lock aside with --upgrade.",
    )


def source_dependency_error(name: str) -> BadInputError:
    """Return the error for a conda package that pixi builds from a folder or a repository."""
    return BadInputError(
        f"pixi builds the conda package {quoted(name)} from source, which envbuild cannot do.",
        "Move it to pypi-dependencies, or publish it in a channel.",
    )
