#!/usr/bin/env bash
# Fails at once on a machine whose GPU torch's CUDA 13 build could not use, so that nothing is installed or paid for.
set -euo pipefail
LEAST_DRIVER=580
LEAST_CAPABILITY=7.5

die() {
    echo "phys2real: $*" >&2
    exit 1
}

gpus=$(nvidia-smi --query-gpu=driver_version,compute_cap,name --format=csv,noheader 2>/dev/null) ||
    die "nvidia-smi finds no GPU here. Choose a machine with one, and an image with NVIDIA driver $LEAST_DRIVER."
while IFS=', ' read -r driver capability name; do
    ((${driver%%.*} >= LEAST_DRIVER)) ||
        die "the NVIDIA driver is $driver, and CUDA 13 needs $LEAST_DRIVER or later. Choose a newer image."
    ((${capability/./} >= ${LEAST_CAPABILITY/./})) ||
        die "the $name has compute capability $capability, and CUDA 13 needs $LEAST_CAPABILITY. Choose a T4 or newer."
done <<<"$gpus"
