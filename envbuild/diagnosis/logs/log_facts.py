"""What a text states about its stack and its machine. Nothing is inferred from the matrix."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice

from envbuild.diagnosis.logs.log_cleanup import flattened
from envbuild.diagnosis.logs.signatures import Fact, profile, statements
from envbuild.matrix.tables import GLOBAL
from envbuild.matrix.versions import version
from envbuild.nvidia.gpus import known_gpu
from envbuild.nvidia.host.description import Card
from envbuild.nvidia.host.pasted_output import describe
from envbuild.util.errors import BadInputError

CUES = frozenset(
    b"capability cuda cudnn driver geforce gpu nvcc nvidia nvrm packages python quadro smi tesla "
    b"traceback version".split()
)
"""The first part of a long log that holds one of these words is read for facts."""

_MOST = 200
_RELEASE = (
    r"([0-9]{1,2}\.[0-9]{1,2}(?:\.[0-9]{1,3})?(?:(?:a|b|-?rc|[.-]?dev|\.post)[0-9]{1,14}){0,2}"
    r"(?:\+[a-z0-9]{1,20}(?:\.[a-z0-9]{1,20}){0,3})?)(?![0-9*]|\.[0-9x*])"
)
# What is asked for, is said to work, or made some file is not what is installed.
_WISHED = re.compile(
    r"(?i)(?:requires?|required|requirement|needs?|expected|at least|minimum|supports?|"
    r"(?:up|down)grad(?:e|ing)(?: to)?|install|depends on|found for|since|before|prior to|"
    r"(?:deprecated|removed|added|dropped|introduced) in|(?:starting|beginning) (?:in|with|from)|"
    r"as of|(?:newer|older|later|earlier) than|(?:compiled|built) (?:with|against|for)|"
    r"(?:was|were) (?:trained|saved|exported|created|pickled) (?:with|by|using|in))"
    r":? ['\"]?(?:the |a |an |NVIDIA |GeForce ){0,3}\Z"
)
_OPEN_ENDED = re.compile(r"(?i)\+(?!\w)| (?:or|and) (?:newer|later|higher|above|up)\b| is required")
_GPU = re.compile(
    r"(?<![\w/-])(?:NVIDIA|GeForce|Geforce|Tesla|Quadro|TITAN|Titan|GRID|[RG]TX|[AHV]100(?!\d))"
    r"(?:[ -]?[A-Za-z0-9]{1,12}+){0,7}+(?: \(Pascal\))?"
)
_NOT_A_NAMES_END = re.compile(r"(?i)(?<!laptop) gpu$| (?:with|x ?[0-9]{1,2}|[0-9]|oc|fe|nvidia)$")
_RAISED, _LOGGED, _NAMED = range(3)


class Mentions:
    """Every statement of a fact so far, under the rule that found it."""

    def __init__(self) -> None:
        self._values: dict[tuple[str, int], Counter[str]] = defaultdict(Counter)

    def read(self, lines: str) -> None:
        text = flattened(lines)
        for order, row in enumerate(statements()):
            self._add(row.fact, order, (_spelled(row.fact, v) for v in _stated(row.pattern, text)))
        for name in GLOBAL.frameworks:
            for strength, pattern in _marks(name):
                self._add("framework", strength, (name for _ in re.finditer(pattern, text)))
            if name in self.all("framework"):
                for order, pattern in enumerate(_releases(name)):
                    self._add(name, order, (v for v in _stated(pattern, text) if _exists(name, v)))
        last = len(statements())
        self._add("gpu", last + 1, _gpus(text))
        # A text that lists thousands of GPUs describes no one machine.
        with suppress(BadInputError):
            host = describe(lines)
            self._add("gpu", last, (g.name for g in host.gpus if not g.name.endswith("...")))
            self._add("compute_capability", last, _stated_by(host.gpus, text))
            self._add("driver", -1, [host.driver])
            self._add("driver_cuda", -1, [host.cuda])

    def _add(self, fact: str, order: int, values: Iterable[str | None]) -> None:
        for value in islice(filter(None, values), _MOST):
            self._values[fact, order][value] += 1

    def _by_rule(self, fact: str) -> list[Counter[str]]:
        return [values for key, values in sorted(self._values.items()) if key[0] == fact]

    def all(self, fact: str) -> list[str]:
        """Best evidence first."""
        return list(dict.fromkeys(value for values in self._by_rule(fact) for value in values))

    def one(self, fact: str) -> str | None:
        """The value that the best evidence agrees on, as fully as the text spells it anywhere."""
        for values in self._by_rule(fact)[:1]:
            roots = Counter[str]()
            for value, count in values.items():
                roots[min((v for v in values if _refines(value, v)), key=len)] += count
            (best, most), *others = roots.most_common(2)
            if not others or most > others[0][1]:
                fuller = [value for value in self.all(fact) if _refines(value, best)]
                longest = max(fuller, key=len)
                return longest if all(_refines(longest, value) for value in fuller) else best
        return None

    def facts(self, raised_by: str | None) -> dict[str, str]:
        """``raised_by`` is the framework whose message the error is, where that is known."""
        framework = raised_by if raised_by in self.all("framework") else self.one("framework")
        release = self.one(framework) if framework else None
        variant = re.search(r"\+cu(?:da)?([0-9]{1,2})([0-9])(?![0-9])", release or "")
        gpu = next(iter(self.all("gpu")), None)
        found = {
            "framework": framework,
            "framework_version": release,
            "python": self.one("python"),
            "cuda": ".".join(variant.groups()) if variant else self.one("cuda"),
            "cudnn": self.one("cudnn"),
            "driver": self.one("driver"),
            "gpu": gpu,
            "compute_capability": self._capability_of(gpu),
        }
        return {name: value for name, value in found.items() if value}

    def _capability_of(self, gpu: str | None) -> str | None:
        """Of several stated ones, the one that belongs to this GPU."""
        stated, known = self.all("compute_capability"), known_gpu(gpu) if gpu else None
        if known and len(stated) > 1:
            return known.capability if known.capability in stated else None
        return self.one("compute_capability")


def release_named(framework: str, text: str) -> str | None:
    """A release in a line such as an installer's refusal, where it is wished for and no fact."""
    found = re.search(
        rf"(?<![\w-]){_names(framework)}(?:\[[\w-]{{1,20}}\])?={{1,2}}{_RELEASE}", text
    )
    return found[1] if found else None


def is_named(framework: str, text: str) -> bool:
    """As an installer spells it, which is in lower case."""
    return any(found.islower() for found in re.findall(_marks(framework)[-1][1], text))


def _exists(framework: str, release: str) -> bool:
    """In "PyTorch (11.8)" the number is CUDA's: it lies far beyond the newest release."""
    newest = version(GLOBAL.frameworks[framework].builds[0].version).major
    return version(re.split(r"[.ab]", release)[0]).major <= newest + 1


def _refines(value: str, other: str) -> bool:
    return value == other or value.startswith((f"{other}.", f"{other}+"))


def _stated(pattern: str, text: str) -> Iterator[str]:
    for found in islice(re.finditer(pattern, text), _MOST):
        wished = _WISHED.search(text[max(found.start() - 40, 0) : found.start()])
        if not (wished or _OPEN_ENDED.match(text, found.end())):
            yield ".".join(filter(None, found.groups()))


def _spelled(fact: Fact, value: str) -> str | None:
    """A value as the matrix would write it, unless no such thing exists."""
    if fact == "cudnn" and value.isdigit() and len(value) > 3:
        # 5103 is 5.1.3. From 9 on, the minor release has two digits.
        major, rest = divmod(int(value), 10_000 if len(value) > 4 else 1000)
        return f"{major}.{rest // 100}.{rest % 100}"
    if fact in ("cuda", "driver_cuda") and value.isdigit() and len(value) > 3:
        value = f"{int(value) // 1000}.{int(value) % 1000 // 10}"
    if fact in ("cuda", "driver_cuda"):
        return value if 3 <= int(value.partition(".")[0]) < 20 else None
    if fact == "python":
        return value if re.match(r"2\.[67]\b|3\.(?:[3-9]|[12][0-9])\b", value) else None
    if fact == "compute_capability":
        return value if value in GLOBAL.architectures else None
    # TensorFlow pads a driver's number to three parts.
    return re.sub(r"(?<=\.)([0-9]+)\.0$", r"\1", value) if fact == "driver" else value


def _gpus(text: str) -> Iterator[str]:
    """At each brand, the longest run of words that is a GPU's name."""
    for found in islice(_GPU.finditer(text), _MOST):
        if _WISHED.search(text[max(found.start() - 40, 0) : found.start()]):
            continue
        words = found[0].split()
        # The last word of a name that nvidia-smi cut short may be half of a number.
        if text.startswith("...", found.end()) and "-" not in words[-1]:
            words.pop()
        names = (" ".join(words[:count]) for count in range(len(words), 0, -1))
        yield next(
            (name for name in names if not _NOT_A_NAMES_END.search(name) and known_gpu(name)), ""
        )


def _stated_by(cards: Iterable[Card], text: str) -> Iterator[str]:
    """A card's capability may have come from its name. A column of CSV states it."""
    for card in cards:
        if card.compute_capability and f"{card.name}, {card.compute_capability}" in text:
            yield card.compute_capability


def _names(name: str) -> str:
    framework = GLOBAL.frameworks[name]
    names = sorted({name, *framework.aliases, *framework.packages}, key=len, reverse=True)
    return "(?i:" + "|".join(each.replace("-", "[-_]") for each in names) + ")"


@cache
def _marks(name: str) -> list[tuple[int, str]]:
    """Patterns that show a framework: in a traceback, in a line that it logged, or by its name."""
    module, own = GLOBAL.frameworks[name].module, profile(name)
    raised = (rf"-packages[\\/]{{1,2}}{module}(?![a-z_])", *own.raised)
    return [
        *((_RAISED, pattern) for pattern in raised),
        *((_LOGGED, pattern) for pattern in own.logged),
        # Not as a part of another package's name, nor as the name of someone's environment.
        (_NAMED, rf"(?<![\w/\\(-]){_names(name)}(?:-cu[0-9]{{2,3}})?(?![A-Za-z]|[-_][A-Za-z])"),
    ]


@cache
def _releases(name: str) -> list[str]:
    """Patterns for a framework's version, best first."""
    names = rf"(?<![\w/\\.-]){_names(name)}"
    return [
        *(pattern.replace("RELEASE", _RELEASE) for pattern in profile(name).versions),
        rf"{names}(?:\.__version__\)?| [Vv]ersion(?: \([a-z ]{{1,30}}\))?)"
        rf" ?(?:[:=]{{1,2}}|is)? ?['\"]?v?{_RELEASE}",
        rf"(?:-packages[\\/]|installed .{{0,200}}?\b){_names(name)}-{_RELEASE}",
        rf"{names}(?: ?(?::|==?) ?| \(|[ -])?v?{_RELEASE}",
    ]
