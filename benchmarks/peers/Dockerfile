# What people would write instead: Python, then every package in one layer, on envbuild's base.
# BASE also holds uv, and sources.sh, which points each installer at this machine's mirrors.
ARG BASE
FROM ${BASE} AS python
COPY conda.txt /
RUN --mount=type=secret,id=sources --mount=type=secret,id=ca . /opt/tools/sources.sh && \
    PYTHONPATH=/opt/tools/packages /opt/tools/python/bin/python /opt/tools/conda.py /conda.txt /opt/env
ENV PATH=/opt/env/bin:/opt/tools/packages/bin:$PATH
COPY requirements.txt /

FROM python AS uv
RUN --mount=type=secret,id=sources --mount=type=secret,id=ca . /opt/tools/sources.sh && \
    uv pip install --system --no-cache -r /requirements.txt

FROM python AS uv-cached
RUN --mount=type=secret,id=sources --mount=type=secret,id=ca --mount=type=cache,target=/cache \
    . /opt/tools/sources.sh && \
    uv pip install --system --cache-dir /cache --link-mode copy -r /requirements.txt

FROM uv-cached AS application
COPY app /app

FROM python AS pip
RUN --mount=type=secret,id=sources --mount=type=secret,id=ca . /opt/tools/sources.sh && \
    python -m ensurepip && python -m pip install --no-cache-dir -r /requirements.txt
