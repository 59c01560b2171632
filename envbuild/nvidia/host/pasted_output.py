"""A machine, from whatever someone pasted about it."""

import html
import re
import sys
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import TypeVar

from envbuild.matrix.causes import Cause
from envbuild.model.target import Machine
from envbuild.nvidia.host import smi_csv, smi_errors, tool_output
from envbuild.nvidia.host.description import Card, Description, Finding
from envbuild.nvidia.host.tool_output import Mention
from envbuild.util.errors import BadInputError
from envbuild.util.textfile import MAX_BYTES, read_text, text_of

T = TypeVar("T")

MAX_LINES = 100_000
MAX_MENTIONS = 1000

_TOOLS = (
    tool_output.table,
    tool_output.listing,
    tool_output.report,
    tool_output.device_query,
    tool_output.matlab,
)
_TYPOGRAPHY = str.maketrans(
    dict.fromkeys("\u201c\u201d\u201e", '"')
    | dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u2010\u2011\u2013\u2212", "-")
    | dict.fromkeys("\u2502\u2503", "|")
    | {"\u2026": "...", "\uff1a": ":", "\u3000": " ", "`": "", "*": ""}
)
_MARKUP = (
    (r"\x1b\[[0-9;?]{0,20}[A-Za-z]", ""),  # a terminal's colours
    # A notebook's JSON. In a Windows path, \nvidia-smi breaks no line.
    (r'(?:\\r)?\\n(?!v)(?:",\s{0,20}")?|"text": ?\[?\s{0,20}"|<br ?/?>', "\n"),
    (r"\\t", "\t"),
    (r"</?(?:pre|code|p|b|strong|span|div)(?: [^<>\n]{0,200})?>", ""),
    (r"\\(?=[-|._\"()\[\]])", ""),  # Markdown's escapes
    (r"[^\S\n\t]+", " "),
    # Quotes, comments, list marks, and the times in a CI log.
    (r"(?m)^(?:[ >#%]|- |//|[0-9-]{10}T[0-9:.]{8,20}Z){1,40}", ""),
)
_WHAT_TO_PASTE = (
    "Give the output of `nvidia-smi` (also -L, -q or CSV), of PyTorch's collect_env, of "
    "deviceQuery, or of MATLAB's gpuDevice."
)
_SEVERAL_DRIVERS = "Paste one machine at a time, or use --gpu and --driver."


def read_machines(path: Path) -> list[Machine]:
    """The GPUs in a paste, each with the driver if that is known. ``-`` is standard input."""
    found = read_description(path)
    if mixed := next((p for p in found.problems if p.fix == _SEVERAL_DRIVERS), None):
        raise BadInputError(mixed.message, mixed.fix)
    if not found.gpus:
        reasons = [problem.message for problem in found.problems[:1]]
        raise BadInputError(" ".join([f"{_label(path)} names no GPU.", *reasons]), found.gpu_hint())
    return found.machines()


def read_description(path: Path) -> Description:
    found = describe(_standard_input() if str(path) == "-" else read_text(path))
    if found == Description():
        raise BadInputError(f"{_label(path)} names no NVIDIA GPU or driver.", _WHAT_TO_PASTE)
    return found


def describe(pasted: str) -> Description:
    """All that a text says about one machine. It may hold the output of several tools."""
    tabbed = _unwrapped(pasted)
    text = re.sub(r" ?\n[ \n]*", "\n", re.sub(r"[ \t]+", " ", tabbed))
    rows = _limited(smi_csv.rows(tabbed))
    lists = [found for tool in _TOOLS if (found := _limited(tool(text)))]
    # A bare name on a line may be prose, so beside a tool's own output it does not count.
    listed = [
        row.gpu for row in rows if row.gpu and (row.driver or row.gpu.capability or not lists)
    ]
    lists += [listed] if listed else []
    # lspci has its own names for GPUs, which would count each of them twice.
    gpus = _merged(lists or [_limited(tool_output.lspci(text))])
    problems = smi_errors.findings(text)
    drivers = list(dict.fromkeys(tool_output.drivers(text) or [r.driver for r in rows if r.driver]))
    if len(drivers) > 1:
        message = f"The text names several drivers: {', '.join(drivers[:5])}."
        problems.append(Finding(Cause.UNKNOWN, message, _SEVERAL_DRIVERS, "warning"))
        return Description(None, None, gpus, tuple(problems))
    return Description(
        next(iter(drivers), None), tool_output.driver_cuda(text), gpus, tuple(problems)
    )


def _unwrapped(text: str) -> str:
    """The text without what mail, Markdown, a web page or a terminal put around it."""
    text = re.sub(r"&#?\w{2,6};", lambda entity: html.unescape(entity[0]), text)
    text = text.translate(_TYPOGRAPHY)
    for pattern, replacement in _MARKUP:
        text = re.sub(pattern, replacement, text)
    if text.count("\n") > MAX_LINES:
        raise BadInputError(f"The text has more lines than the limit, {MAX_LINES:,}.")
    return text


def _limited(found: Iterable[T]) -> list[T]:
    kept = list(islice(found, MAX_MENTIONS + 1))
    if len(kept) > MAX_MENTIONS:
        raise BadInputError(f"The text lists more GPUs than the limit, {MAX_MENTIONS:,}.")
    return kept


def _merged(lists: list[list[Mention]]) -> tuple[Card, ...]:
    """Each GPU once, with the fullest name and the capability that any tool gave for it."""
    everything = [mention for mentions in lists for mention in mentions]
    whole = {(m.place, _key(m.name)): m.name for m in everything if not m.name.endswith("...")}
    stated: dict[str, set[str]] = {}
    for mention in everything:
        if mention.capability:
            stated.setdefault(_key(mention.name), set()).add(mention.capability)
    cards: list[Card] = []
    for mentions in lists:
        distinct: dict[tuple[str, str], Card] = {}
        for mention in mentions:
            name = _completed(mention, whole)
            agreed = stated.get(_key(name), set())
            capability = mention.capability or (min(agreed) if len(agreed) == 1 else None)
            distinct.setdefault((mention.place, _key(name)), Card.of(name, capability))
        cards += _not_among(cards, distinct.values())
    return tuple(cards)


def _completed(mention: Mention, whole: dict[tuple[str, str], str]) -> str:
    """A cut-off name in full, if another tool has it at that place, or has only one like it."""
    if not mention.name.endswith("..."):
        return mention.name
    start = _key(mention.name).removesuffix("...")
    fitting = {where: name for where, name in whole.items() if where[1].startswith(start)}
    here = {name for (place, _), name in fitting.items() if place == mention.place}
    names = here or set(fitting.values())
    return names.pop() if len(names) == 1 else mention.name


def _not_among(known: list[Card], cards: Iterable[Card]) -> list[Card]:
    """The cards that no earlier tool listed, be it under a cut-off name."""
    unmatched = Counter(_key(card.name) for card in known)
    new = []
    for card in cards:
        name = _key(card.name)
        spellings = (name, *(f"{name[:length]}..." for length in range(len(name), 0, -1)))
        if match := next((spelling for spelling in spellings if unmatched[spelling]), None):
            unmatched[match] -= 1
        else:
            new.append(card)
    return new


def _key(name: str) -> str:
    # CUDA names a MIG slice after its GPU.
    return name.lower().removeprefix("nvidia ").partition(" mig ")[0]


def _label(path: Path) -> str:
    return "Standard input" if str(path) == "-" else str(path)


def _standard_input() -> str:
    if sys.stdin is None:
        raise BadInputError("Standard input is closed.")
    return text_of(sys.stdin.buffer.read(MAX_BYTES + 1), "Standard input")
