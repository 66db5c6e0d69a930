# From the repository's root:
#   docker build -f deploy/Dockerfile -t feedline:cpu .
#   docker build -f deploy/Dockerfile -t feedline:cuda --target cuda .
# BASE must have the trainers' minor version of Python. PACKAGES are what their datasets import:
#   --build-arg BASE=python:3.11-slim-bookworm --build-arg PACKAGES="torch torchvision"
# EXTRAS are Feedline's own, for what the workers read:
#   --build-arg EXTRAS=s3,tables,video,audio
ARG BASE=python:3.12-slim-bookworm

FROM ${BASE} AS wheel
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ make libjpeg62-turbo-dev libdeflate-dev libwebp-dev
COPY . /source
RUN python -m pip wheel --no-cache-dir --no-deps --wheel-dir /wheels /source

FROM ${BASE} AS runtime
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libjpeg62-turbo libdeflate0 libwebp7 tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home feedline \
    && python -m venv /opt/feedline
ENV PATH=/opt/feedline/bin:$PATH XDG_CACHE_HOME=/tmp/cache
COPY --from=wheel /wheels /wheels
ARG PACKAGES=""
ARG EXTRAS=""
# Feedline installs without its native code too, so the import is what fails a slow image.
RUN pip install --no-cache-dir "$(echo /wheels/*.whl)${EXTRAS:+[$EXTRAS]}" ${PACKAGES} \
    && python -c "import feedline.transforms.backends.native._engine"
WORKDIR /home/feedline
# The dispatcher, a pool's batches, metrics.
EXPOSE 7410 7411 7412
# tini reaps what jobs leave behind, and passes SIGTERM to the pool alone, which then drains.
ENTRYPOINT ["tini", "--", "feedline"]
CMD ["serve", "--bind", "tcp://0.0.0.0:7410", "--pool-port", "7411"]

# CUDA's libraries come as wheels, and the driver from NVIDIA's container toolkit.
FROM runtime AS cuda
ARG CUDA=13
RUN pip install --no-cache-dir "$(echo /wheels/*.whl)[cuda${CUDA}]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility CUPY_CACHE_DIR=/tmp/cupy
USER 10001:10001

FROM runtime AS cpu
USER 10001:10001
