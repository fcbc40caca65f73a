# One image for GPUs and CPUs. CUDA's libraries come with torch, and the driver from the container runtime.
FROM python:3.11.13-slim-bookworm AS base


FROM base AS build
WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY kernels kernels
COPY service service
RUN --mount=type=cache,target=/root/.cache/pip \
    python3 -m venv /opt/gatedffn \
    && /opt/gatedffn/bin/pip install --constraint constraints.txt .


FROM base
# Triton compiles its launcher at run time, with gcc and the headers of libc and Python.
# Debian serves only the latest fix of a package, so a pinned version would soon fail to install.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-log-init gatedffn
RUN install --directory --owner 10001 --group 10001 /cache/models /cache/kernels /store
COPY --from=build /opt/gatedffn /opt/gatedffn

# HOME and TMPDIR are on a volume too, so that the root may be read-only.
# GKE mounts the driver under /usr/local/nvidia, and leaves it to the image to look there.
ENV PATH=/opt/gatedffn/bin:$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    GATEDFFN_HOST=0.0.0.0 \
    HF_HOME=/cache/models \
    NUMBA_CACHE_DIR=/cache/kernels/numba \
    TRITON_CACHE_DIR=/cache/kernels/triton \
    HOME=/cache/kernels \
    TMPDIR=/cache/kernels \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /cache/models /cache/kernels
USER 10001:10001
EXPOSE 8000

# http.client, unlike urllib, ignores the proxy that may be set for downloads.
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m CMD ["python3", "-Ic", \
    "import http.client, os, sys; \
    server = http.client.HTTPConnection('127.0.0.1', os.getenv('GATEDFFN_PORT', 8000)); \
    server.request('GET', '/health/ready'); \
    sys.exit(server.getresponse().status != 200)"]
ENTRYPOINT ["gatedffn"]
CMD ["serve"]
