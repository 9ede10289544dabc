#!/usr/bin/env bash
# The image's only step as root: system.sh UID [PACKAGE...]. It gives that user the folders that the other steps fill.
set -euo pipefail
UV_VERSION=0.13.15
user=$1
shift

export DEBIAN_FRONTEND=noninteractive
apt-get update -qq
# The libraries are those that Open3D links. Isaac Lab's own commands record the state of git.
apt-get install -y -qq --no-install-recommends ca-certificates git python3-pip python3.12 \
    libegl1 libgl1 libgomp1 libusb-1.0-0 "$@"
rm -rf /var/lib/apt/lists/*
[[ -x /opt/uv/bin/uv ]] || python3 -m pip install --quiet --no-cache-dir --target /opt/uv "uv==$UV_VERSION"
install -d -o "$user" -g "$user" /opt/phys2real /opt/source /work
