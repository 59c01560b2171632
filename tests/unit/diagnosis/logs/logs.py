"""Small logs of the project's own writing, and the forms in which people pass logs on."""

import html
import json
import textwrap

TOO_NEW_A_GPU = """\
/srv/app/.venv/lib/python3.11/site-packages/torch/cuda/__init__.py:235: UserWarning:
NVIDIA GeForce RTX 5080 with CUDA capability sm_120 is not compatible with the current PyTorch \
installation.
Traceback (most recent call last):
  File "/srv/app/fit.py", line 12, in <module>
RuntimeError: CUDA error: no kernel image is available for execution on the device
torch 2.6.0+cu124
| NVIDIA-SMI 575.57.08    Driver Version: 575.57.08    CUDA Version: 12.9 |
"""

WRONG_CUDNN = """\
Unable to register cuFFT factory: Attempting to register factory for plugin cuFFT
E cuda_dnn.cc:447] Loaded runtime CuDNN library: 8.1.0 but source was compiled with: 8.6.0.
Traceback (most recent call last):
  File "C:\\Users\\ann\\Python310\\lib\\site-packages\\tensorflow\\eager.py", line 52, in run
UnimplementedError: DNN library is not found.
"""

ONLY_A_WARNING = """\
W tensorflow/core/common_runtime/bfc_allocator.cc:290] Allocator (GPU_0_bfc) ran out of memory \
trying to allocate 3.10GiB with freed_by_count=0. The caller indicates that this is not a failure.
"""

OWN_BUG = """\
Traceback (most recent call last):
  File "/home/ann/fit.py", line 40, in main
    print(histroy)
NameError: name 'histroy' is not defined
"""


def _each(form):
    return lambda text: "".join(form.format(line) + "\n" for line in text.splitlines())


def _wrapped(text, width=72):
    return "\n".join(textwrap.fill(line, width) for line in text.splitlines())


def _notebook(text, indent=1):
    error = {"output_type": "error", "traceback": _each("\x1b[0;31m{}\x1b[0m")(text).splitlines()}
    cell = {"cell_type": "code", "source": ["fit()\n"], "outputs": [error]}
    return json.dumps({"cells": [cell], "nbformat": 4}, indent=indent)


def _stream(text):
    output = {"name": "stderr", "output_type": "stream", "text": text.splitlines(keepends=True)}
    return json.dumps({"cells": [{"outputs": [output]}]}, indent=1)


FORMS = {
    "wrapped": _wrapped,
    "wrapped narrowly": lambda text: _wrapped(text, 50),
    "quoted": _each("> > {}"),
    "wrapped and quoted": lambda text: _each("> {}")(_wrapped(text)),
    "collapsed": lambda text: " ".join(text.split()),
    "quoted and collapsed": lambda text: " ".join(_each("> {}")(_wrapped(text, 200)).split()),
    "between asterisks": lambda text: _each("*{}*")(_wrapped(text, 200)),
    "markdown": lambda text: f"### Help\n\n```console\n{text}\n```\n\n**Thanks!**",
    "html": lambda text: f"<html><pre><code>{html.escape(text)}</code></pre></html>",
    "html lines": lambda text: _each('<span class="l">{}</span><br>')(
        html.escape(text).replace(" ", "&nbsp;")
    ).replace("\n", ""),
    "coloured words": lambda text: text.replace(" ", "\x1b[0m \x1b[1;31m"),
    "time stamps": lambda text: _each("2026-03-01T10:22:31.1234567Z {}")(_wrapped(text)),
    "ranks": lambda text: _each("[rank3]: {}")(_wrapped(text)),
    "compose": lambda text: _each("trainer-1  | {}")(_wrapped(text)),
    "notebook": _notebook,
    "notebook on one line": lambda text: _notebook(text, None),
    "notebook stream": _stream,
    "windows line ends": lambda text: text.replace("\n", "\r\n"),
    "another language": lambda text: f"Réponses (0)\n请问这个怎么解决\n{text}\nありがとう\n",
}
