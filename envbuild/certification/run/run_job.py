"""Carrying out an order: the image is built once, and then checked for each cell.

This is the program that :mod:`envbuild.certification.run.job_process` starts.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import structs

from envbuild.certification.cell import Cell
from envbuild.certification.run.build_job import ResultEvent, StepEvent, errored, explained, now
from envbuild.certification.run.gpu_scheduling import answers_for, reserved
from envbuild.certification.run.job_process import Assignment, Built, Message
from envbuild.engines.discovery import find_engine
from envbuild.engines.engine import Engine, Image
from envbuild.image.base_image import ensure_own_base
from envbuild.image.build_image import build
from envbuild.image.inventory import record_image
from envbuild.image.render_context import render
from envbuild.model.certificate import Certificate
from envbuild.model.target import Machine, Target
from envbuild.nvidia.host.gpu_selection import Selection
from envbuild.util import home
from envbuild.util.errors import UnavailableError
from envbuild.util.progress import Progress
from envbuild.verification.project_checks import run_checks, with_checks
from envbuild.verification.verify_image import Method, verify_each


class Work(Progress):
    def __init__(self, assignment: Assignment, tell: Callable[[Message], None]) -> None:
        self._assignment, self._order, self._tell = assignment, assignment.order, tell
        self._cells: Sequence[Cell] = self._order.cells
        self._log: list[str] = []
        self._title = ""
        self._began = self._last_answer = time.monotonic()

    def step(self, title: str) -> None:
        self._title = title
        self.note(title)
        self._tell(StepEvent(tuple(cell.id for cell in self._cells), title))

    def detail(self, text: str) -> None:
        self._tell(StepEvent(tuple(cell.id for cell in self._cells), self._title, text))

    def note(self, text: str) -> None:
        self._log.append(f"{time.monotonic() - self._began:6.1f} s  {text}")

    def run(self) -> None:
        try:
            with home.in_use(), find_engine(self._assignment.engine, progress=self) as engine:
                before = {image.id for image in engine.images()}
                image = self._image(engine)
                self._tell(Built(image.id, fresh=image.id not in before))
                self._check_all(engine, image)
        except Exception as error:
            self._give_up(error)

    def _image(self, engine: Engine) -> Image:
        order = self._order
        if order.lock:
            return build(render(order.lock), engine, order.places.sources(), progress=self)
        if order.pull:
            return ensure_own_base(engine, order.terms.image or "", self)
        if found := engine.image(order.terms.image or ""):
            return found
        raise UnavailableError(f"There is no image {order.terms.image} here: --pull fetches it.")

    def _check_all(self, engine: Engine, image: Image) -> None:
        slots, shared_log = self._assignment.slots, self._log
        fitting = {
            cell.id: [slot for slot in slots if answers_for(cell.target, slot.machine)]
            for cell in self._order.cells
        }
        without = [cell for cell in self._order.cells if not fitting[cell.id]]
        batches = [without] if without else []
        for cells in batches + [[cell] for cell in self._order.cells if fitting[cell.id]]:
            self._cells, self._log = cells, [*shared_log]
            try:
                if own := fitting[cells[0].id]:
                    with reserved(own, lambda: self.step("Waiting for its GPU")) as slot:
                        self._check(engine, image, Selection((slot.device,)), slot.machine)
                else:
                    other = Selection((), why_none="no GPU here is of this model and driver")
                    selection = other if slots else Selection.parse(self._assignment.gpus)
                    self._check(engine, image, selection, None)
            except Exception as error:
                self._give_up(error)
        self._cells = ()

    def _check(
        self, engine: Engine, image: Image, selection: Selection, gpu: Machine | None
    ) -> None:
        order, terms = self._order, self._order.terms
        targets = [Target.of([c.target], "given") if c.target else None for c in self._cells]
        how = Method(
            selection,
            terms.require,
            terms.workloads,
            python=terms.python_path,
            ignore_lock=terms.ignore_lock,
            reuse=order.reuse,
        )
        found = verify_each(image, engine, targets, how, self)
        # These cells have one image and one device, so the project's checks would only repeat.
        folder = Path(order.folder)
        own = run_checks(
            order.checks, folder, image, engine, found[0], selection, self, order.include
        )
        certificates = [with_checks(certificate, own) for certificate in found]
        if order.lock:
            record_image(image, status=certificates[-1].status, level=certificates[-1].level)
        self.note("Done")
        log = "\n".join(self._log)
        pairs = zip(self._cells, certificates, strict=True)
        self._answer([structs.replace(_certified(*pair), gpu=gpu, log=log) for pair in pairs])

    def _give_up(self, error: Exception) -> None:
        reason, hint = explained(error)
        self._answer([errored(cell, reason, hint, "\n".join(self._log)) for cell in self._cells])

    def _answer(self, cells: Sequence[Cell]) -> None:
        """Cells that were answered together share the time that it took."""
        spent, self._last_answer = time.monotonic() - self._last_answer, time.monotonic()
        for cell in cells:
            self._tell(ResultEvent(structs.replace(cell, seconds=round(spent / len(cells), 1))))


def _certified(cell: Cell, certificate: Certificate) -> Cell:
    failures = [check for check in certificate.checks if check.status == "failed"]
    reason = None
    if failures:
        more = f" (and {len(failures) - 1} more failed)" if failures[1:] else ""
        reason = f"{failures[0].name}: {failures[0].detail}{more}"
    return structs.replace(
        cell,
        status=certificate.status,
        stack=certificate.stack,
        reason=reason,
        cause=failures[0].cause if failures else None,
        certificate=certificate,
        finished=now(),
    )


def _stop_with_parent() -> None:
    """Standard input closes when the parent wants this to stop, or is killed."""
    while os.read(sys.stdin.fileno(), 1024):
        pass
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _tell(message: Message) -> None:
    with suppress(BrokenPipeError):
        # On a line of its own, whatever a library has left on standard error.
        sys.stdout.buffer.write(b"\n" + msgspec.json.encode(message) + b"\n")
        sys.stdout.buffer.flush()


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        assignment = msgspec.json.decode(sys.stdin.buffer.readline(), type=Assignment)
        threading.Thread(target=_stop_with_parent, daemon=True).start()
        Work(assignment, _tell).run()


if __name__ == "__main__":
    main()
