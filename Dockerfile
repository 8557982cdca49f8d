FROM python:3.11-slim-bookworm

# cpu or cuda.
ARG TORCH_BUILD=cpu

# Numba's threads come from OpenMP. Triton compiles its launchers with a C compiler at run time.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 \
        $([ "$TORCH_BUILD" = cpu ] || echo gcc libc6-dev) \
    && rm -rf /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
# In a layer of its own, which a change to the source leaves alone.
RUN --mount=source=scripts/install-torch.sh,target=/install-torch.sh sh /install-torch.sh python
RUN --mount=target=/source pip install /source

# A new volume takes its owner and mode from the folder that it is mounted on.
RUN useradd --create-home --uid 10001 chairlift \
    && install -d -o chairlift -g chairlift -m 700 /cache /run/chairlift
USER 10001
WORKDIR /home/chairlift
ENV XDG_CACHE_HOME=/cache TRITON_CACHE_DIR=/cache/triton

EXPOSE 8000 50051
ENTRYPOINT ["chairlift"]
CMD ["--help"]
