#!/bin/sh
# Usage: install-torch.sh PYTHON
# Installs the build of torch that suits this machine. Left to itself, pip takes a CUDA build of
# several gigabytes on any Linux. TORCH_BUILD is in docs/configuration.md.
set -eu

python=$1
release=2.13.0
build=${TORCH_BUILD:-auto}

case $build in
    auto) if nvidia-smi -L >/dev/null 2>&1; then build=cuda; else build=cpu; fi ;;
    cpu | cuda) ;;
    *) echo "TORCH_BUILD must be auto, cpu or cuda" >&2; exit 2 ;;
esac
echo "Installing torch $release ($build build)"

# Only Linux has a separate CPU build.
if [ "$build" = cuda ] || [ "$(uname -s)" != Linux ]; then
    exec "$python" -m pip install -q "torch==$release"
fi

# Its dependencies come later, with the project's. Where pip's own sources lack the CPU build, uv
# knows where PyTorch publishes it.
"$python" -m pip install -q --no-deps "torch==$release+cpu" 2>/dev/null || {
    "$python" -m pip install -q uv
    "$python" -m uv pip install -q --python "$python" --no-deps --torch-backend cpu "torch==$release"
}
