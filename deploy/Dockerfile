# Targets: tokenizer, engine-cpu, engine-cuda, loadtest. Build from the repository's root:
#   docker build -f deploy/Dockerfile --target engine-cpu -t pelton-engine-cpu .
# Each target is `runtime` plus one virtual environment, so no compiler or source tree ships.
ARG BASE=python:3.12-slim-bookworm
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04 AS cuda-toolkit

FROM ${BASE} AS venv
ENV PATH=/opt/pelton/bin:$PATH PIP_NO_CACHE_DIR=1
RUN python -m venv /opt/pelton

FROM venv AS compiler
RUN apt-get update && apt-get install -y --no-install-recommends g++
RUN pip install ninja numpy "setuptools>=70.1"

FROM venv AS tokenizer-build
COPY . /src
RUN pip install "/src[tokenizer,tracing]"

FROM venv AS loadtest-build
COPY . /src
RUN pip install "/src[loadtest]"

FROM compiler AS engine-cpu-build
# PyPI's torch brings several GB of CUDA libraries.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install ${TORCH_INDEX:+--index-url $TORCH_INDEX} torch==2.13.0
COPY . /src
RUN PYTHONPATH=/src/engine_ext python /src/deploy/build_wheel.py --device cpu
RUN pip install "$(echo /src/dist/*.whl)[engine,tracing]"

FROM compiler AS engine-cuda-build
COPY --from=cuda-toolkit /usr/local/cuda-13.0 /usr/local/cuda
# The release that is tested on a GPU. It brings the CUDA 13 libraries that the kernels link to.
RUN pip install torch==2.11.0
COPY . /src
RUN PYTHONPATH=/src/engine_ext python /src/deploy/build_wheel.py
RUN pip install "$(echo /src/dist/*.whl)[engine,tracing]"

FROM ${BASE} AS runtime
RUN useradd --uid 10001 --create-home pelton
RUN install -d -o 10001 /cache/models /cache/kernels
ENV PATH=/opt/pelton/bin:$PATH HF_HOME=/cache/models PELTON_HOST=0.0.0.0 \
    PELTON_KERNEL_CACHE=/cache/kernels
COPY deploy/healthcheck.py /opt/healthcheck.py
USER 10001
ENTRYPOINT ["pelton"]

FROM runtime AS loadtest
COPY --from=loadtest-build /opt/pelton /opt/pelton
COPY loadtest /opt/work/loadtest
WORKDIR /opt/work
EXPOSE 8089
ENTRYPOINT ["locust"]

FROM runtime AS engine-cuda
COPY --from=engine-cuda-build /opt/pelton /opt/pelton
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility CUDA_CACHE_PATH=/cache/kernels/driver
# GKE mounts the driver in /usr/local/nvidia, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
EXPOSE 50052
CMD ["engine", "--device", "cuda"]

FROM runtime AS engine-cpu
COPY --from=engine-cpu-build /opt/pelton /opt/pelton
EXPOSE 50052
CMD ["engine", "--device", "cpu"]

FROM runtime AS tokenizer
COPY --from=tokenizer-build /opt/pelton /opt/pelton
EXPOSE 50051 8000
CMD ["tokenizer"]
