# The image for TorchX's container schedulers. torch's wheels carry CUDA, so nodes need only a driver.
#   docker build -t xcrossnet .                          for NVIDIA GPUs
#   docker build -t xcrossnet --build-arg BUILD=cpu .    for nodes without one
# Not the slim variant, since train.compile needs a C++ compiler.
FROM python:3.11

ARG BUILD=cuda
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1

WORKDIR /app
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY xcrossnet_rec xcrossnet_rec
RUN pip install --constraint constraints.txt ".[$BUILD,s3]" \
    && pip install --constraint constraints.txt --no-deps torchrec \
    && rm -rf build xcrossnet_rec *.egg-info
COPY configs configs

CMD ["xcrossnet", "--help"]
