"""What a traceback, or the rest of a log, says about a message that stands in it."""

import re

from envbuild.diagnosis.logs.log_cleanup import flattened

# IPython lists the lines around a failing one, and with them errors that were never raised.
_IN_A_STRING = re.compile(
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
_INSTALLED = re.compile(r"(?i)-packages|[\\/]lib(?:64)?[\\/]|<frozen|\.egg|\.pyx|^/opt/envbuild/")
# The user's code may only be reporting what it found in its environment.
_ABOUT_THE_STACK = re.compile(
    r"(?i)cuda|cudnn|gpu|nvidia|driver|nvcc|version|install|module '|\.so\b|\.dll|keyword arg"
)
_SIGN_OF_THE_STACK = re.compile(
    r"(?i)(?<![\w.'/])(?:cuda|gpus?)\b(?![:.']\w|')|cu(?:dnn|blas|solver|sparse|fft|da_?error)"
    r"|nccl|nvml|nvidia|driver|nvcc|nvrtc|ptx|triton|install|version|(?<!')module '"
    r"|\.so\b|\.dll|librar"
    r"|compil|memory|alloc|no space|permission|connect|timed out|protobuf|descriptors|backend"
    r"|sm_?[0-9]{2}|capabilit|/dev/shm|\bhttps?error|\burl|\bssl|proxy|download"
    r"|internal|failed to import|initiali[sz]ation|kernel image|list index out of range"
)
_SIGN_OF_THE_PROGRAM = re.compile(
    r"(?i)\b(?:tensors?|shapes?|dimensions?|dtype|labels?|same (?:device|context)|operands?)\b"
)
_AFTER_A_MESSAGE = re.compile(
    r"Traceback|Stack trace|During handling|The above exception|File \"|Error in |\+--|##"
    r"|\| |(?i:environment|system info|collecting|\w{1,12} version ?:)"
)
_PYTHON_WARNING = re.compile(r"UserWarning:(?: [\w']{1,20}:?){0,3}(?<!Error:)\Z")
_LEVEL = re.compile(
    r"(Warning\b|\bwarning ?:|\bWARN|\bINFO\b|\[[WI]\]"
    r"|(?<!\S)\[?[WI](?:[0-9]{4} |:onnx| \S{1,200}:[0-9]))"
    r"|Traceback|[a-z](?:Error|Exception)\b"
    r"|\b(?:ERROR|FATAL|Error [a-z]|(?<=\[)[EF](?=\])|[Ee]rror:|fatal)"
    r"|(?<!\S)\[?[EF](?:[0-9]{4} |:onnx| \S{1,200}:[0-9])"
)


def is_only_quoted(text: str, start: int) -> bool:
    """Whether a message stands in a listing of the code that might raise it, or in advice."""
    before = text[max(start - 500, 0) : start]
    return bool(_IN_A_STRING.search(before) or _IN_ADVICE.search(flattened(before[-200:])))


def is_raised_by_user(text: str, start: int, end: int) -> bool:
    """Whether the exception named here came from a file outside every installed package."""
    frames = _FRAME.findall(flattened(text[max(start - 1000, 0) : start]))
    if not frames or not text.startswith(":", end):
        return False
    message = flattened(text[end : end + 200])[:80]
    return not (_INSTALLED.search("".join(frames[-1])) or _ABOUT_THE_STACK.search(message))


def has_plain_message(text: str, start: int, end: int) -> bool:
    """Whether the exception named here complains of its input, and not of what is installed."""
    message = _AFTER_A_MESSAGE.split(flattened(text[end : end + 1000])[:200])[0]
    if text.endswith(("NameError:", "UnboundLocalError:", "SyntaxError:"), 0, end):
        # In an installed package, these follow from a failed import or the wrong Python.
        frames = _FRAME.findall(flattened(text[max(start - 1000, 0) : start]))
        if frames and _INSTALLED.search("".join(frames[-1])):
            return False
    is_telling = bool(message.strip())
    return is_telling and bool(
        _SIGN_OF_THE_PROGRAM.search(message) or not _SIGN_OF_THE_STACK.search(message)
    )


def is_in_python_warning(text: str, start: int) -> bool:
    """Whether a message is the text of a UserWarning, after which the program went on."""
    return bool(_PYTHON_WARNING.search(flattened(text[max(start - 600, 0) : start])))


def is_in_warning(text: str, start: int, end: int) -> bool:
    """Whether the last level that was named, up to this message, is that of a warning or a note."""
    levels = _LEVEL.findall(flattened(text[max(start - 1500, 0) : end])[-500:])
    return bool(levels and levels[-1])
