# One image for the server and the sites. Build it from the repository's root:
#   docker build -f deploy/Dockerfile -t fedrad .
# docs/containers.md has the arguments, and the builds for a GPU and without internet.
ARG BASE_IMAGE=python:3.14-slim-bookworm

FROM ${BASE_IMAGE} AS build
# PyPI's torch is the CUDA build, so leave this empty for a GPU.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY constraints.txt /source/
COPY deploy/wheels /wheels
RUN python3 -m venv /opt/fedrad
ENV PATH=/opt/fedrad/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
COPY pyproject.toml README.md LICENSE /source/
COPY common /source/common
COPY client /source/client
COPY server /source/server
COPY fedrad /source/fedrad
# highdicom needs pyjpegls, which has no wheel for Python 3.14 and is compiled.
RUN set -e; \
    if ls /wheels/*.whl >/dev/null 2>&1; then \
      export PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels; \
      touch /opt/fedrad/offline-build; \
    else \
      command -v g++ || { apt-get update -qq; apt-get install -y -qq g++; }; \
      [ -z "$TORCH_INDEX" ] || pip install --no-deps --index-url "$TORCH_INDEX" \
        --constraint /source/constraints.txt torch; \
    fi; \
    pip install --quiet --constraint /source/constraints.txt /source

FROM ${BASE_IMAGE}
COPY --from=build /opt/fedrad /opt/fedrad
# Triton comes with the CUDA build of torch, and needs a compiler and Python's headers at run time.
# An offline build relies on its base image for them; without them, a site trains uncompiled.
RUN set -e; \
    if [ ! -e /opt/fedrad/offline-build ] \
        && ls -d /opt/fedrad/lib/python3*/site-packages/triton >/dev/null 2>&1; then \
      include=$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))'); \
      packages=$(command -v g++ >/dev/null || echo g++; [ -e "$include/Python.h" ] || echo python3-dev); \
      if [ -n "$packages" ]; then \
        apt-get update -qq && apt-get install -y -qq --no-install-recommends $packages \
          || echo "WARNING: torch.compile will be unavailable without:" $packages; \
        rm -rf /var/lib/apt/lists/*; \
      fi; \
    fi
# A new named volume takes its owner from these.
RUN install -d -o 10001 -g 10001 -m 700 /state /results /site \
      /demo/server /demo/hospital-a /demo/hospital-b /demo/hospital-c \
    && useradd --uid 10001 --no-create-home --home-dir /tmp fedrad
# With a read-only root, /tmp is the only place for libraries' caches.
ENV PATH=/opt/fedrad/bin:$PATH HOME=/tmp USER=fedrad PYTHONUNBUFFERED=1 FEDRAD_STATE=/state
USER 10001:10001
WORKDIR /state
HEALTHCHECK --interval=15s --timeout=10s --start-period=60s CMD ["fedrad", "health"]
ENTRYPOINT ["fedrad"]
CMD ["client", "start", "--invite", "/site/site.invite", "--data", "/site/data"]
