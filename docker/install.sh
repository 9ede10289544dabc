#!/usr/bin/env bash
# The image's steps as an ordinary user, from the checkout's root: install.sh dependencies|isaacsim|project VENV.
set -euo pipefail
step=$1 venv=$2
install=(uv pip install --python "$venv" --compile-bytecode)

case $step in
dependencies)
    uv venv --quiet --allow-existing --python "${PYTHON:-python3.12}" "$venv"
    "${install[@]}" --requirement pyproject.toml --extra scan --constraint requirements.lock
    ;;
isaacsim)
    if [[ -z ${ISAACSIM_INDEX:-} ]]; then
        echo "phys2real: Isaac Sim comes from NVIDIA's own package index, under NVIDIA's terms." \
            "Add --build-arg ISAACSIM_INDEX=URL, with the address in its installation guide." >&2
        exit 2
    fi
    "${install[@]}" --requirement pyproject.toml --extra isaacsim --override requirements.lock \
        --index "$ISAACSIM_INDEX" --index-strategy unsafe-first-match --prerelease allow
    ;;
project)
    "${install[@]}" --no-deps --no-build-isolation --no-index .
    ;;
*)
    echo "phys2real: unknown step '$step'. Give dependencies, isaacsim or project." >&2
    exit 2
    ;;
esac
