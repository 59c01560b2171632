"""Judge a matched message by its context: the traceback before it, and its log level.

Each function takes the log's text and the offsets of the match.
"""

import re

from envbuild.diagnosis.logs.log_cleanup import flatten_text

# IPython lists the source around a failing line, including messages that were never raised.
_IN_LISTED_SOURCE = re.compile(
    r"(?:\braise [\w.]{1,60}\(|\b(?:warn|warning|print|skip)\(|\b(?:if|elif|and|or|msg =) )"
    r"""(?:[\s0-9>|\u2502-]{0,60}+f?(?:"[^"]{0,200}+"|'[^']{0,200}+')){0,4}+"""
    r"""[\s0-9>|\u2502-]{0,60}+f?(?:"[^"\n]{0,200}+|'[^'\n]{0,200}+)\Z"""
    r"|\b(?:except|raise) \(?[\w.]{0,60}\Z"
)
_IN_ADVICE = re.compile(r"(?i)\bif you (?:get|see|encounter|run into)(?: [^\s.,]{1,20}){0,5}\Z")
_FRAME = re.compile(
    r'File "([^"]{1,300})", line [0-9]'
    r"|(Cell In ?\[|<ipython-input-)"
    r"|(?<!\S)(\S{1,300}\.py)(?::[0-9]{1,6}[,:]?)? in "
)
_INSTALLED_PATH = re.compile(
    r"(?i)-packages|[\\/]lib(?:64)?[\\/]|<frozen|\.egg|\.pyx|^/opt/envbuild/"
)
# The user's code may only be reporting what it found in its environment.
_REPORTS_ON_STACK = re.compile(
    r"(?i)cuda|cudnn|gpu|nvidia|driver|nvcc|version|install|module '|\.so\b|\.dll|keyword arg"
)
_STACK_WORDS = re.compile(
    r"(?i)(?<![\w.'/])(?:cuda|gpus?)\b(?![:.']\w|')|cu(?:dnn|blas|solver|sparse|fft|da_?error)"
    r"|nccl|nvml|nvidia|driver|nvcc|nvrtc|ptx|triton|install|version|(?<!')module '"
    r"|\.so\b|\.dll|librar"
    r"|compil|memory|alloc|no space|permission|connect|timed out|protobuf|descriptors|backend"
    r"|sm_?[0-9]{2}|capabilit|/dev/shm|\bhttps?error|\burl|\bssl|proxy|download"
    r"|internal|failed to import|initiali[sz]ation|kernel image|list index out of range"
)
_PROGRAM_WORDS = re.compile(
    r"(?i)\b(?:tensors?|shapes?|dimensions?|dtype|labels?|same (?:device|context)|operands?)\b"
)
_MESSAGE_END = re.compile(
    r"Traceback|Stack trace|During handling|The above exception|File \"|Error in |\+--|##"
    r"|\| |(?i:environment|system info|collecting|\w{1,12} version ?:)"
)
_PYTHON_WARNING = re.compile(r"UserWarning:(?: [\w']{1,20}:?){0,3}(?<!Error:)\Z")
# The group captures only the levels of warnings and notes. An error level matches with it empty.
_LOG_LEVEL = re.compile(
    r"(Warning\b|\bwarning ?:|\bWARN|\bINFO\b|\[[WI]\]"
    r"|(?<!\S)\[?[WI](?:[0-9]{4} |:onnx| \S{1,200}:[0-9]))"
    r"|Traceback|[a-z](?:Error|Exception)\b"
    r"|\b(?:ERROR|FATAL|Error [a-z]|(?<=\[)[EF](?=\])|[Ee]rror:|fatal)"
    r"|(?<!\S)\[?[EF](?:[0-9]{4} |:onnx| \S{1,200}:[0-9])"
)


def is_only_quoted(text: str, start: int) -> bool:
    """Return whether the message at ``start`` is only quoted, and did not really occur.

    It may be in source code that a traceback lists, or follow words such as "if you get".
    """
    before = text[max(start - 500, 0) : start]
    return bool(_IN_LISTED_SOURCE.search(before) or _IN_ADVICE.search(flatten_text(before[-200:])))


def is_raised_by_user(text: str, start: int, end: int) -> bool:
    """Return whether the matched exception was raised by the user's own code.

    It was if the last frame of its traceback is outside every installed package. An exception does
    not count if its message mentions the environment, such as CUDA or a version, because the user's
    code may only be reporting a problem that it found.
    """
    frame = _find_last_frame(text, start)
    if frame is None or not text.startswith(":", end):
        return False
    message = flatten_text(text[end : end + 200])[:80]
    return not (_INSTALLED_PATH.search(frame) or _REPORTS_ON_STACK.search(message))


def is_about_program_input(text: str, start: int, end: int) -> bool:
    """Return whether the matched exception is about the program's data, not its environment.

    For example, a message about a tensor's shape is about the data, and one about a CUDA library is
    about the environment.
    """
    if text.endswith(("NameError:", "UnboundLocalError:", "SyntaxError:"), 0, end):
        # In an installed package, these follow from a failed import or from the wrong Python.
        frame = _find_last_frame(text, start)
        if frame and _INSTALLED_PATH.search(frame):
            return False
    following = flatten_text(text[end : end + 1000])[:200]
    message = _MESSAGE_END.split(following)[0]
    if not message.strip():
        return False
    return bool(_PROGRAM_WORDS.search(message) or not _STACK_WORDS.search(message))


def is_in_python_warning(text: str, start: int) -> bool:
    """Return whether a message is the text of a UserWarning, after which the program went on."""
    before = flatten_text(text[max(start - 600, 0) : start])
    return bool(_PYTHON_WARNING.search(before))


def is_in_warning(text: str, start: int, end: int) -> bool:
    """Return whether a message is part of a warning or a note, and not of an error.

    The last log level (such as ``WARN``, ``INFO`` or ``ERROR``) before offset ``end`` decides.
    """
    context = flatten_text(text[max(start - 1500, 0) : end])[-500:]
    warning_levels = _LOG_LEVEL.findall(context)
    return bool(warning_levels and warning_levels[-1])


def _find_last_frame(text: str, start: int) -> str | None:
    """Return the file name in the last traceback frame shortly before offset ``start``, or None."""
    frames = _FRAME.findall(flatten_text(text[max(start - 1000, 0) : start]))
    return "".join(frames[-1]) if frames else None
