"""From the flags of ``certify`` to a plan, a run and an exit code.

Whatever only a real run needs is imported there, so that ``--dry-run`` starts quickly.
"""

import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import structs
from packaging.requirements import Requirement

from envbuild.certification.cell import Cell
from envbuild.certification.plan import shards
from envbuild.certification.plan.build_matrix import Plan, Terms, axes_of, make_plan
from envbuild.cli.options import workers
from envbuild.cli.options.build_inputs import check_index_flags, given_target
from envbuild.cli.output import cell_listing, printing
from envbuild.cli.output.progress_line import Lines
from envbuild.compatibility.suggested_command import target_flags
from envbuild.indexes import urls
from envbuild.indexes.settings import Sources
from envbuild.model.certificate import Level
from envbuild.model.request import Request, check_image_name
from envbuild.model.target import Machine
from envbuild.nvidia.host.gpu_selection import Selection
from envbuild.nvidia.host.local_machine import preferred_machines
from envbuild.projects.files.file_selection import REPORTS, check_included
from envbuild.projects.project_file import DEFAULT_NAME, Project, at_key, read_project
from envbuild.util.errors import BadInputError
from envbuild.util.progress import Progress

if TYPE_CHECKING:
    from envbuild.certification.run.build_job import Crew

_REPEATED = (
    "image",
    "pull",
    "python_path",
    "ignore_lock",
    "require",
    "cuda_compat",
    "include",
    "mirrors_only",
)
_SOURCES = ("index_url", "extra_index_url", "find_links", "torch_index")


def _terms(flags: dict[str, Any]) -> Terms:
    require, image, python = flags["require"], flags["image"], flags["python_path"]
    if image is None and (python or flags["ignore_lock"] or flags["pull"]):
        raise BadInputError("--pull, --python-path and --ignore-lock go with --image.")
    image = None if image is None else check_image_name(image)
    workloads = flags["workloads"].value
    return Terms(require and Level(require), workloads, image, python, flags["ignore_lock"])


class Certifying:
    def __init__(self, flags: dict[str, Any]) -> None:
        self._flags, self._notes = flags, Lines()
        self._planning = flags["dry_run"] or flags["github_matrix"]
        self._min_free = workers.parse_size(flags["min_free"])
        shard = flags["shard"] is not None and shards.Shard.parse(flags["shard"])
        selection = Selection.parse(flags["gpus"])
        self._terms = _terms(flags)
        check_index_flags(flags)
        self._project = project = self._read_project()
        index, extra, links, vendor = (flags[name] for name in _SOURCES)
        self._named: dict[str, Any] = {
            "index_url": index and urls.location(index),
            "extra_index_urls": tuple(map(urls.location, extra or ())),
            "find_links": tuple(map(urls.location, links or ())),
            "torch_index": vendor and urls.location(vendor),
            "mirrors_only": flags["mirrors_only"],
        }
        self._sources = Sources.discover(**self._named)
        if not self._planning and not self._terms.image:
            from envbuild.certification.plan.index_lookups import look_up

            with at_key(project.path):
                look_up(axes_of(project), project.request, self._sources, self._notes)
        is_elsewhere = project.machines or flags["scheduler"] or flags["github_matrix"]
        here = [] if is_elsewhere else preferred_machines(selection)
        self._whole, self._part = self._plan(here)
        if shard:
            # A shard must not depend on the GPUs of whichever machine is given it.
            neutral = self._plan(())[1] if here else self._part
            self._part = shards.only(self._part, shards.shard(neutral, shard))

    def _plan(self, here: Sequence[Machine]) -> tuple[Plan, Plan]:
        """The whole, and the cells that ``--cell`` names."""
        vendor, patterns = self._sources.vendor_allowed, self._flags["cell"]
        whole = make_plan(
            self._project, self._terms, vendor=vendor, command=self._command(), here=here
        )
        return whole, shards.only(whole, shards.named(whole, patterns)) if patterns else whole

    def finish(self) -> int:
        for note in (*self._whole.notes, *self._idle_flags()):
            self._notes.note(f"warning: {note}")
        found = list(self._part.cells) if self._planning else self._run()
        if self._flags["github_matrix"]:
            print(cell_listing.github_matrix(found))
        elif self._flags["as_json"]:
            printing.print_json({"cells": found})
        else:
            self._show(found)
        known = {cell.id: cell for cell in (*self._whole.cells, *found)}
        if all(cell.status == "incompatible" for cell in known.values()):
            print("No cell of the plan can run.", file=sys.stderr)
            return 1
        # In a matrix, a required cell has a job of its own to fail.
        return int(any(c.fails_the_run for c in found) and not self._flags["github_matrix"])

    def _idle_flags(self) -> Iterator[str]:
        flags = self._flags | {"jobs": self._flags["jobs"] > 1}
        if flags["scheduler"] is None:
            names, why = ("tls_ca_file", "tls_cert", "tls_key"), "does nothing without --scheduler"
        else:
            names, why = ("jobs", "gpus", "engine"), "does nothing here: give it to each worker"
        yield from (f"--{name.replace('_', '-')} {why}." for name in names if flags[name])

    def _read_project(self) -> Project:
        flags, path = self._flags, self._flags["file"]
        if path != Path(DEFAULT_NAME) or path.exists():
            project = read_project(path)
        elif flags["image"]:
            project = Project()
        else:
            raise BadInputError(
                f"There is no {DEFAULT_NAME} here.",
                "Name a project file with a [matrix] and [[targets]], or an --image.",
            )
        self._given = given_target(
            flags["gpu"], flags["driver"], flags["host"], None, project.machines
        )
        include = Request.parse(
            include=[*project.request.include, *(flags["include"] or ())]
        ).include
        if not self._planning:
            check_included(include)
        request = structs.replace(
            project.request, cuda_compat=flags["cuda_compat"], include=include
        )
        required = project.required
        if flags["driver"] and not (flags["gpu"] or flags["host"]):
            driver = self._given.machines[0].driver
            required = frozenset(structs.replace(m, driver=driver) for m in required)
        return replace(project, request=request, machines=self._given.machines, required=required)

    def _command(self) -> list[str]:
        """The words that give these same cells again, with no credentials."""
        flags, path = self._flags, self._project.path
        words = ["envbuild", "certify", *[str(path)] * (path != Path(DEFAULT_NAME))]
        if flags["gpu"] or flags["host"]:
            words += shlex.split(target_flags(self._given))
        elif flags["driver"]:
            words += ["--driver", flags["driver"]]
        words += ["--workloads", "full"] * (self._terms.workloads == "full")
        for name in (*_REPEATED, *_SOURCES):
            flag, given = f"--{name.replace('_', '-')}", flags[name]
            for value in given if isinstance(given, list | tuple) else [given] * bool(given):
                words += [flag] if value is True else [flag, self._public(str(value), name)]
        return [word.encode(errors="replace").decode() for word in words]

    def _public(self, value: str, name: str) -> str:
        return self._sources.redact(value).partition("?")[0] if name in _SOURCES else value

    def _run(self) -> list[Cell]:
        from envbuild.certification.reports.formats import render
        from envbuild.certification.results import Results
        from envbuild.certification.run.build_job import Places
        from envbuild.certification.run.run_plan import Run, record_plan
        from envbuild.cli.output.progress_table import board

        flags, results = self._flags, Results(self._flags["folder"], force=self._flags["force"])
        results.check()
        found = list(self._part.cells)
        if self._part.groups:
            with board(len(found)) as watcher, self._crew(watcher) as crew:
                places = Places(**self._named)
                how = {name: flags[name] for name in ("upgrade", "pull")}
                how["reuse"] = not flags["no_cache"]
                run = Run(self._project, self._terms, places, crew, results, watcher, **how)
                found = run.carry_out(self._whole, self._part)
        else:
            record_plan(self._whole, self._project, results)
        results.keep_reports({name: render(kind, found) for kind, name in REPORTS.items()})
        return found

    @contextmanager
    def _crew(self, progress: Progress) -> Iterator["Crew"]:
        from envbuild.certification.fleet.protocol import Tls, link_to
        from envbuild.certification.run.local_executor import Node
        from envbuild.engines.discovery import find_engine
        from envbuild.image.lookup import open_image

        flags = self._flags
        if flags["scheduler"] is not None:
            tls = Tls(flags["tls_ca_file"], flags["tls_cert"], flags["tls_key"])
            link = link_to(flags["scheduler"], tls, progress, self._urls_for_workers())
            from envbuild.certification.fleet.client import open_fleet

            with open_fleet(link, flags["min_workers"], flags["patience"], progress) as fleet:
                yield fleet
            return
        if self._terms.image:
            with open_image(self._terms.image, flags["engine"], progress, pull=flags["pull"]):
                pass
        with find_engine(flags["engine"], self._sources, progress) as engine:
            limits = {"jobs": flags["jobs"], "gpus": flags["gpus"], "min_free": self._min_free}
            yield Node(engine, self._sources, progress, **limits)

    def _urls_for_workers(self) -> list[str]:
        """Return the URLs of the flags and of the requirements, which travel with each order."""
        named, request = self._named, self._project.request
        found = [named["index_url"], named["torch_index"]]
        found += [*named["extra_index_urls"], *named["find_links"]]
        found += [Requirement(text).url for text in (*request.requirements, *request.overrides)]
        return [url for url in found if url]

    def _show(self, found: Sequence[Cell]) -> None:
        cell_listing.show_cells(found)
        print()
        if self._planning:
            unfit = sum(cell.status == "incompatible" for cell in found)
            images = 0 if self._terms.image else len(self._part.groups)
            printing.field("Plan", f"cells: {len(found)}, incompatible: {unfit}, images: {images}")
            return
        from envbuild.certification.reports.summary import tally

        printing.field("Result", tally(found))
        printing.command("Report", str(self._flags["folder"] / REPORTS["html"]))
