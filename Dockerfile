# The image for TorchX's container schedulers. torch's wheels carry CUDA, so nodes need only a driver.
#   docker build -t xcrossnet .                          for NVIDIA GPUs
#   docker build -t xcrossnet --build-arg BUILD=cpu .    for nodes without one
# Not the slim variant, since train.compile needs a C++ compiler.
FROM python:3.11

ARG BUILD=cuda
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1
# Also for programs that do not import this package, such as Ray's own.
ENV ORT_DISABLE_TELEMETRY=1 MLFLOW_DISABLE_TELEMETRY=true RAY_USAGE_STATS_ENABLED=0
# GKE mounts the driver there, and sets no path to it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib PATH=$PATH:/usr/local/nvidia/bin

# Without these NCCL falls back from InfiniBand and RoCE to TCP, and says nothing.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /app
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY xcrossnet_rec xcrossnet_rec
# KubeRay submits and probes through the servers that come with ray[default].
RUN pip install --constraint constraints.txt ".[$BUILD,delta,faiss,mlflow,ray,redis,s3]" "ray[default]" \
    && pip install --constraint constraints.txt --no-deps torchrec \
    && rm -rf build xcrossnet_rec *.egg-info
COPY configs configs

CMD ["xcrossnet", "--help"]
