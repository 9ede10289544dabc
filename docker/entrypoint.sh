#!/usr/bin/env bash
# Runs `phys2real ARGS`, or another of the image's programs, as whichever user Docker was given.
set -euo pipefail

# With --user, the account has no name and no home, and libraries want both.
export USER=${USER:-phys2real}
if [[ ! -w ${HOME:-/nonexistent} || $HOME == / ]]; then
    HOME=$(mktemp -d)
    export HOME
fi
# Isaac Lab compiles its kernels for minutes, so they are kept on the volume.
if mkdir -p .cache 2>/dev/null && [[ -w .cache ]]; then
    export XDG_CACHE_HOME=${XDG_CACHE_HOME:-$PWD/.cache}
fi

# exec, so that SIGTERM from `docker stop` reaches the program itself.
case ${1:-} in
torchrun | tensorboard | isaaclab | python | bash) exec "$@" ;;
*) exec phys2real "$@" ;;
esac
