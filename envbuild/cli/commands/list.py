"""``envbuild list``."""

from itertools import groupby
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from envbuild.cli.options import shared

if TYPE_CHECKING:
    from envbuild.compatibility.known_builds import Listed
    from envbuild.model.request import Request

_NEWEST = 3


def listing(
    frameworks: Annotated[
        list[str] | None,
        Argument(
            metavar="[FRAMEWORK]...",
            help="A name, or a requirement such as 'torch<2'. Default: the newest of each.",
            autocompletion=shared.complete_framework,
            show_default=False,
        ),
    ] = None,
    everything: Annotated[bool, Option("--all", "-a", help="Every release of each.")] = False,
    python: shared.Python = None,
    cuda: shared.Cuda = None,
    cudnn: shared.Cudnn = None,
    as_of: shared.AsOf = None,
    gpu: shared.Gpus = None,
    driver: shared.Driver = None,
    host: shared.Host = None,
    cuda_compat: shared.CudaCompat = False,
    platform: shared.Platform = None,
    torch_index: shared.TorchIndex = None,
    mirrors_only: shared.MirrorsOnly = False,
    as_json: shared.Json = False,
) -> int:
    """List the builds that envbuild knows, or those that fit a target."""
    from envbuild.cli.options.build_inputs import given_target
    from envbuild.cli.output import printing
    from envbuild.compatibility.known_builds import builds
    from envbuild.indexes.settings import Sources, mirrors_only_from_environment
    from envbuild.model.request import Request

    request = Request.parse(
        python=python, cuda=cuda, cudnn=cudnn, as_of=as_of, cuda_compat=cuda_compat
    )
    target = given_target(gpu, driver, host, platform)
    closed = mirrors_only or mirrors_only_from_environment()
    vendor = Sources(torch_index=torch_index, mirrors_only=closed).vendor_allowed
    found = list(builds(frameworks or (), request, target, vendor=vendor))
    if as_json:
        printing.print_json([entry.best.stack() for entry in found])
    elif not found:
        print("No known build fits. `envbuild resolve` says why.")
    else:
        shown = found if frameworks or everything else _newest(found)
        header = ("FRAMEWORK", "VERSION", "RELEASED", "CUDA", "CUDNN", "PYTHON", "GPUS", "NOTE")
        printing.table([header, *(_row(entry, request) for entry in shown)])
        if hidden := len(found) - len(shown):
            print(f"\n{hidden} older builds are not shown: name a framework, or add --all.")
    return 0 if found else 1


def _newest(found: "list[Listed]") -> "list[Listed]":
    kept = []
    for _, group in groupby(found, lambda entry: entry.framework.name):
        entries = list(group)
        releases = list(dict.fromkeys(entry.build.version for entry in entries))[:_NEWEST]
        kept += [entry for entry in entries if entry.build.version in releases]
    return kept


def _row(entry: "Listed", request: "Request") -> tuple[str, ...]:
    from envbuild.compatibility.supported_targets import capability_spans
    from envbuild.matrix.versions import span

    framework, build, best, cudas = entry
    verdict = best.verdict
    notes = {
        "vendor's index": best.from_vendor,
        "needs --base": best.needs_base,
        "PTX only": verdict.ptx_warnings,
        "known fault": verdict.fault_warnings,
        "forward compatibility" if best.compat else "minor-version compatibility": (
            verdict.driver_warnings
        ),
    }
    spans = capability_spans(entry.capabilities(request))
    return (
        framework.name,
        build.version,
        f"{build.released:%Y-%m}",
        span(cudas),
        entry.cudnn,
        span(best.pythons),
        ", ".join(map(span, spans)),
        ", ".join(note for note, applies in notes.items() if applies),
    )
