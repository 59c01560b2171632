"""From a GPU's name, as people type it, to its compute capability."""

import difflib
import re
import unicodedata
from functools import cache

from msgspec import structs

from envbuild.matrix.schema import Gpu
from envbuild.matrix.tables import GLOBAL
from envbuild.matrix.versions import version
from envbuild.util.errors import BadInputError, quoted

_NVIDIA = frozenset({"nvidia"})
_FILLER = _NVIDIA | frozenset({"tesla", "gpu", "generation", "with", "design"})
_LINES = frozenset({"geforce", "quadro", "rtx", "gtx", "gt", "gts"})
_GENERATIONS = frozenset({"pascal", "ada", "blackwell"})
_BRANDS = _FILLER | {"geforce", "quadro"}
_CAPABILITY = re.compile(
    r"(?:(?:(?:sm|compute|cc)[ _-]?)?([0-9]{1,2})[.,]([0-9])"
    r"|(?:sm|compute|cc)[ _-]?([0-9]{1,2})([0-9])|([3-9]|1[02])([0-9]))[af]?(?:\+ptx)?"
)
_LAPTOP = r"\b(mobile|laptop( gpu)?|notebook|max[ -]?q)\b"
# What tools and shops put around a name, none of which changes the chip. Applied in order.
_DECORATIONS = (
    (r".*\[(.+?)\].*", r"\1"),  # lspci
    (r"^gpu ?[0-9]*: ?|\((uuid|nvgpu).*", ""),  # nvidia-smi, Slurm
    (r"^[0-9]{1,2} ?[x*] ?|( [x*] ?|:)[0-9]{1,2}$", ""),  # how many
    (r"[ _-]mig\b.*", ""),
    (r"(?:grid )?([a-z]+[0-9]+[a-z]*?)(?:dx?|xm?|l)?(?:-[0-9]+){1,2}[abcq]$", r"\1"),  # vGPU
    (r"\b(mega|vws|lhr|lite hash rate|founders edition|fe|oc)\b", ""),
    (r"\b(asus|evga|gigabyte|msi|palit|pny|zotac)\b|quadro(?= ?rtx ?a)", ""),
    (r"(?<![0-9])([0-9]{3}) ?" + _LAPTOP, r"\1M"),  # up to Maxwell, a laptop's chip differs
    (_LAPTOP + "|/", ""),
    (r"([0-9]{4}(?: ?ti)?) ?s\b", r"\1 Super"),
    (r"rtx ?([0-9]{3,4}) (?:pro|blackwell)\b", r"RTX PRO \1"),
    (r"dgx[ -]?spark", "GB10"),
    (r"^(?=(agx )?(orin|xavier))", "Jetson "),
)
_OTHER_MAKERS = re.compile(r"\b(amd|radeon|instinct|mi[0-9]{2,3}|intel|apple|tpu)", re.IGNORECASE)
_MAX_NAME = 200
# The first CUDA generation, by the table in Wikipedia's "CUDA". gpus.csv starts at Fermi.
_FIRST_GENERATION = {
    "1.0": r"geforce 8800 (gtx|ultra)|quadro fx [45]600|tesla [cds]870",
    "1.1": r"geforce (8[4-8]00m g[st]x?|8[56]00 gts?|8800 g[st]|9[1-8][05]0m?( g[a-z2+]*)?"
    r"|gts 250|gtx 2[68][05]m|gt 1[23]0m?|g ?1[01][0-9]m)"
    r"|quadro (fx (3[67]0m?|[457]70m?|380|580|1[78]00|3700|[123][67]00m|[23]800m)"
    r"|nvs (29[05]|4[25]0|1[3-6][05]m|320m))",
    "1.2": r"geforce (g?210m?|3(05|10|15)m?|gt 2[24]0|gt 2[34]0m|gt 3[24]0|gt 3(25|30|35)m"
    r"|gts 3[56]0m)|quadro fx (380|880|1800)m|nvs (300|[235]100m)",
    "1.3": r"geforce gtx 2(60|75|80|85|95)|quadro fx [345]800"
    r"|tesla ([cm]1060|s1070|t10 processor)",
}
_BRANDED = re.compile(
    r"(?=.*(?:[0-9]|titan|graphics device|\.\.\.$))"
    r"(?:nvidia|geforce|tesla|quadro|titan|grid|nvs|[rg]tx|graphics)(?: [\w()./+-]+){1,7}"
)


def find_gpu(text: str) -> Gpu:
    """The GPU that ``text`` names. A name that could be several generations is not guessed."""
    if len(text) > _MAX_NAME:
        raise BadInputError(f"{quoted(text)} is too long to be a GPU's name.")
    if found := _find(text := _normalised(text)):
        return found
    raise BadInputError(f"Unknown GPU {quoted(text)}.", _advice(_undecorated(text)))


def known_gpu(name: str) -> Gpu | None:
    """As :func:`find_gpu`, but None for a name that is unknown or could be several GPUs."""
    try:
        return _find(_normalised(name)) if len(name) <= _MAX_NAME else None
    except BadInputError:
        return None


def looks_like_gpu(text: str) -> bool:
    """Whether this has the shape of a name that NVIDIA's driver reports, known or not."""
    name = text.lower()
    return len(name) <= 70 and (name in _spellings() or bool(_BRANDED.fullmatch(name)))


def _normalised(text: str) -> str:
    return unicodedata.normalize("NFKC", re.sub("[®™]", " ", text))


def _find(text: str) -> Gpu | None:
    if found := _CAPABILITY.fullmatch(text.strip().lower()):
        return _by_capability(".".join(part for part in found.groups() if part))
    if text.rstrip().endswith("..."):
        return _cut_off(text.strip())
    for capability, names in _FIRST_GENERATION.items():
        if re.fullmatch(names, _bare(text).strip()):
            return structs.replace(_by_capability(capability), name=text.strip())
    rows, whole = _matches(_words(typed := text))
    if not rows:
        rows, whole = _matches(_words(typed := _undecorated(text)))
    if not rows:
        return None
    kinds = {row.capability: row.name for row in reversed(rows)}
    if len(kinds) > 1:
        choices = ", ".join(f"{name} ({capability})" for capability, name in sorted(kinds.items()))
        hint = f"Give the full name, or the compute capability: --gpu {max(kinds, key=version)}"
        if all(row.platform for row in rows):
            hint = f"Each implies {rows[0].platform}, which is not supported yet."
        raise BadInputError(f"{quoted(text)} could be several GPUs: {choices}.", hint)
    row = min(rows, key=lambda row: len(row.name))
    name = row.name if whole else _common_name(typed, row)
    return Gpu(name, row.capability, row.kind, row.platform, source=row.source)


def _cut_off(text: str) -> Gpu | None:
    """A name that nvidia-smi's table cut short. It is known if all its completions agree."""
    start = _bare(text).removesuffix("...")
    rows = [row for row in GLOBAL.gpus if row.name.lower().startswith(start)]
    if len({row.capability for row in rows}) > 1:
        raise BadInputError(
            f"{quoted(text)} is cut off, and could be several GPUs.",
            "`nvidia-smi -L` prints the full name.",
        )
    # An edition that the matrix lacks, or a virtual GPU, is still its model's chip.
    row = rows[0] if rows else known_gpu(_whole_words(start))
    return row and structs.replace(row, name=text.removeprefix("NVIDIA "))


def _whole_words(start: str) -> str:
    """What is left of a cut-off name without its last word, if a model's number is in it."""
    words = re.sub(r"[^ -]*$", "", start).rstrip(" -")
    return re.sub(r"^grid ", "", words) if re.search("[0-9]", words) else ""


def _bare(name: str) -> str:
    return re.sub(r"\s+", " ", name.lower()).lstrip().removeprefix("nvidia ")


@cache
def _spellings() -> frozenset[str]:
    return frozenset(row.name.lower() for row in GLOBAL.gpus)


def sm_name(capability: str) -> str:
    """``sm_86`` for ``8.6``."""
    return "sm_" + capability.replace(".", "")


def _by_capability(capability: str) -> Gpu:
    known = GLOBAL.architectures
    if row := known.get(capability):
        return Gpu(sm_name(capability), capability, "geforce", row.platform, source=row.source)
    wanted = int(capability.replace(".", ""))
    near = sorted(known, key=lambda other: abs(int(other.replace(".", "")) - wanted))[:3]
    raise BadInputError(
        f"Unknown compute capability {capability}.",
        f"The nearest known ones are {', '.join(sorted(near, key=version))}.",
    )


def _undecorated(text: str) -> str:
    for pattern, replacement in _DECORATIONS:
        text = re.sub(pattern, replacement, text.strip(), flags=re.IGNORECASE)
    return text


def _words(text: str) -> tuple[str, ...]:
    """Split at every change between letters and digits, so that spacing makes no difference."""
    text = re.sub(r"\((r|tm)\)", " ", text.lower())
    return tuple(re.findall(r"nvidia|geforce|tesla|quadro|titan|[rg]tx|[a-z]+|[0-9]+", text))


def _without(words: tuple[str, ...], noise: frozenset[str]) -> tuple[str, ...]:
    return tuple(word for word in words if word not in noise)


@cache
def _known() -> list[tuple[tuple[str, ...], Gpu]]:
    return [(_words(row.name), row) for row in GLOBAL.gpus]


@cache
def _models() -> dict[str, list[tuple[tuple[str, ...], set[str], Gpu]]]:
    """Each row's model and product lines, filed under the model's first character."""
    found: dict[str, list[tuple[tuple[str, ...], set[str], Gpu]]] = {}
    for words, row in _known():
        model = _without(words, _FILLER | _LINES)
        found.setdefault(model[0][0], []).append((model, set(words) & _LINES, row))
    return found


def _matches(typed: tuple[str, ...]) -> tuple[list[Gpu], bool]:
    """The rows that ``typed`` can mean, and whether it is their whole model name."""
    model, lines = _without(typed, _FILLER | _LINES), set(typed) & _LINES
    if not model:
        return [], False
    names = [(words, row) for words, its, row in _models().get(model[0][0], ()) if lines <= its]
    whole = [row for words, row in names if "".join(words) == "".join(model)]
    longer = [(words, row) for words, row in names if _starts(words, model)]
    if whole:
        spelled = [row for row in whole if _words(row.name) == _without(typed, _NVIDIA)]
        if spelled:
            return spelled, True
        # NVIDIA reuses names: a bare "RTX 6000" or "TITAN X" is more than one generation.
        return whole + [row for words, row in longer if words[len(model)] in _GENERATIONS], True
    if longer:
        return [row for _, row in longer], False
    # Memory and packaging do not change the chip: "A100 40GB", "H100 SXM5", "RTX 3090 24GB".
    plain = re.sub(r" ([0-9]+ gi?b?|sxm( [0-9])?|pcie|nvl|hbm [0-9]( e)?)\b", "", " ".join(typed))
    if plain != " ".join(typed):
        return _matches(tuple(plain.split()))[0], False
    return [], False


def _starts(words: tuple[str, ...], wanted: tuple[str, ...]) -> bool:
    """Whether ``wanted`` is a model, and ``words`` one of its editions."""
    has_model = any(word.isdigit() for word in wanted) or "titan" in wanted or "jetson" in wanted
    return has_model and len(words) > len(wanted) and words[: len(wanted)] == wanted


def _common_name(text: str, row: Gpu) -> str:
    """A family's name as typed, so that a certificate names no edition that the user did not."""
    spelling = {word.lower(): word for word in re.findall(r"[A-Za-z0-9]+", row.name)}
    words = re.findall(r"[A-Za-z0-9]+", text)
    spelling["tesla"] = "Tesla"
    return " ".join(spelling.get(w.lower(), w.upper()) for w in words if w.lower() != "nvidia")


def _advice(text: str) -> str:
    """What to type in place of a name that is not known."""
    if _OTHER_MAKERS.search(text):
        return "envbuild builds for NVIDIA's GPUs only."
    if text.lower() in ("cpu", "none"):
        return "Leave --gpu out. The image runs on a machine without a GPU too."
    pieces = re.split(r"\s*[,;+]\s*", text)
    if len(pieces) > 1 and all(_matches(_words(piece))[0] for piece in pieces):
        return "Give --gpu once for each GPU."
    rows = GLOBAL.architectures.values()
    if generation := [r.capability for r in rows if text.lower() in r.name.lower().split()]:
        return f"Name the model, or its compute capability: {', '.join(generation)}."
    return _nearest(text)


@cache
def _suggestible() -> dict[str, str]:
    names: dict[str, str] = {}
    for words, row in reversed(_known()):
        names.setdefault("".join(_without(words, _BRANDS)), row.name)
        if row.kind == "datacenter" and re.match(r"(Tesla )?[A-Z]+[0-9]", row.name):
            family = re.sub(r"[- ].*", "", row.name.removeprefix("Tesla "))
            names[family.lower()] = family
    return names


def _nearest(text: str) -> str:
    names = _suggestible()
    near = difflib.get_close_matches("".join(_without(_words(text), _BRANDS)), names, 4, 0.3)
    suggestions = ", ".join(names[key] for key in near) or "T4, A100, GeForce RTX 4090"
    return f"The nearest known ones are {suggestions}. A compute capability works too: --gpu 8.6"
