# torch's wheels bring their own CUDA libraries, so a plain Python image will do.
FROM python:3.11-slim-bookworm

# The CUDA build of torch. cu126 has kernels for Turing (sm_75) and runs on drivers from 525.
ARG CUDA=cu126
ARG TORCH_INDEX=https://download.pytorch.org/whl/${CUDA}
ARG UID=1000

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1
WORKDIR /app
COPY constraints.txt ./
RUN pip install --index-url "${TORCH_INDEX}" --constraint constraints.txt torch==2.13.0

COPY pyproject.toml README.md LICENSE train.py ./
COPY configs configs
COPY unet3d unet3d
# constraints.txt pins the versions.
# hadolint ignore=DL3013
RUN pip install --constraint constraints.txt .

RUN useradd --create-home --no-log-init --uid "${UID}" trainer \
    && install -d -o trainer /data /app/runs
USER ${UID}
ENV HOME=/home/trainer XDG_CACHE_HOME=/app/runs/.cache NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME ["/data", "/app/runs"]
CMD ["unet3d", "doctor"]
