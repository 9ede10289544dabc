#!/usr/bin/env bash
# Runs `phys2real ARGS`, or another of the image's programs, as whichever user Docker was given.
set -euo pipefail

# With --user, the account has no name and no home, and libraries want both.
export USER=${USER:-phys2real}
if [[ ! -w ${HOME:-/nonexistent} || $HOME == / ]]; then
    HOME=$(mktemp -d)
    export HOME
fi
# Warp compiles Isaac Lab's kernels for minutes, and the driver then compiles its output. Both are kept on the volume.
if mkdir -p .cache 2>/dev/null && [[ -w .cache ]]; then
    export XDG_CACHE_HOME=${XDG_CACHE_HOME:-$PWD/.cache}
    export CUDA_CACHE_PATH=${CUDA_CACHE_PATH:-$PWD/.cache/nvidia}
    export CUDA_CACHE_MAXSIZE=${CUDA_CACHE_MAXSIZE:-4294967296} # the most that it takes
fi

# exec, so that SIGTERM from `docker stop` reaches the program itself.
case ${1:-} in
torchrun | tensorboard | isaaclab | python | bash) exec "$@" ;;
*) exec phys2real "$@" ;;
esac
