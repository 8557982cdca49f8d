"""Wheels for an offline host that has torch, Triton and transformers, and perhaps nothing else.

python -m benchmarks.gpu_check.wheels 3.12
"""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib

from benchmarks.gpu_check import ROOT

WHEELS = ROOT / "build" / "gpu-wheels"
SITE = ROOT / "build" / "gpu-site"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# The host's own and what they bring with them, and Numba, which only the CPU's kernels use.
LEFT_OUT = {
    "torch", "triton", "transformers",
    "huggingface-hub", "numpy", "pyyaml", "safetensors", "tokenizers", "tqdm",
    "numba",
}  # fmt: skip
REQUIREMENTS = [
    requirement
    for requirement in PROJECT["dependencies"] + PROJECT["optional-dependencies"]["test"]
    if re.split(r"[^\w.-]", requirement)[0] not in LEFT_OUT
]
# torch's own wheels need glibc 2.28. pip matches each tag exactly.
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 29))]


def gather(python_version: str) -> None:
    """One set that agrees with itself, since gRPC's packages and protobuf must match."""
    shutil.rmtree(WHEELS, ignore_errors=True)
    host = [f"--python-version={python_version}", *(f"--platform={tag}" for tag in PLATFORMS)]
    _pip("download", "--only-binary=:all:", *host, f"--dest={WHEELS}", *REQUIREMENTS)
    sizes = [wheel.stat().st_size for wheel in WHEELS.iterdir()]
    print(f"{len(sizes)} wheels, {sum(sizes) / 2**20:.1f} MiB, in {WHEELS.relative_to(ROOT)}")


def install_missing() -> None:
    """Lets this process and its children run the checkout. The host's packages are not touched."""
    if any(importlib.metadata.distributions(name=PROJECT["name"])):
        return
    if not WHEELS.is_dir():
        sys.exit("gpu-check: run `make install` first, or `make gpu-wheels` for an offline host.")
    # pip keeps each package of the host's that will do, and lists the wheels that are needed.
    plan = _pip(
        "install", "--dry-run", "--report=-", "--no-index", f"--find-links={WHEELS}", *REQUIREMENTS
    )
    shutil.rmtree(SITE, ignore_errors=True)
    if needed := [wheel["download_info"]["url"] for wheel in json.loads(plan)["install"]]:
        _pip("install", "--no-index", "--no-deps", "--no-compile", f"--target={SITE}", *needed)
    # `chairlift` reads its version from here.
    metadata = SITE / f"{PROJECT['name']}-{PROJECT['version']}.dist-info" / "METADATA"
    metadata.parent.mkdir(parents=True)
    metadata.write_text(f"Name: {PROJECT['name']}\nVersion: {PROJECT['version']}\n")
    sys.path.insert(0, str(SITE))
    paths = [str(ROOT), str(SITE), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def _pip(*arguments: str) -> str:
    command = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"pip {arguments[0]} failed:\n{done.stderr}")
    return done.stdout


if __name__ == "__main__":
    gather(sys.argv[1])
