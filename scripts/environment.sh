# Sourced by scripts/run, scripts/test and .ci/run: makes sure that .venv matches the checkout.
# It talks on standard error only, and costs one checksum when nothing has changed.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
venv=$root/.venv
tools=$root/.tools
UV_VERSION=0.13.15

say() { echo "phys2real: $*" >&2; }
die() { say "$*"; exit 1; }

# Open3D links these. `phys2real doctor` checks the same list.
install_system_libraries() {
    local known entry missing=() sudo=() patience=-oDPkg::Lock::Timeout=120 # a new machine is often busy updating
    known=$(PATH=$PATH:/sbin:/usr/sbin ldconfig -p 2>/dev/null) || return 0
    for entry in libusb-1.0.so.0:libusb-1.0-0 libEGL.so.1:libegl1 libGL.so.1:libgl1 libgomp.so.1:libgomp1; do
        [[ $known == *"${entry%:*}"* ]] || missing+=("${entry#*:}")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || sudo=(sudo -n)
    say "installing ${missing[*]}"
    if ! { "${sudo[@]}" apt-get update -qq && "${sudo[@]}" apt-get install -y -qq "$patience" "${missing[@]}"; } &>/dev/null; then
        say "could not install them. Only import and scan need them; to add them: sudo apt-get install ${missing[*]}"
    fi
}

find_uv() {
    uv=$(command -v uv || echo "$tools/bin/uv")
    "$uv" --version &>/dev/null && return
    uv=$tools/bin/uv
    "$uv" --version &>/dev/null && return
    say "fetching uv into .tools"
    python3 -m pip install --quiet --upgrade --target "$tools" "uv==$UV_VERSION" &>/dev/null ||
        curl -LsSf "https://astral.sh/uv/$UV_VERSION/install.sh" | UV_UNMANAGED_INSTALL=$tools/bin sh || true
    "$uv" --version &>/dev/null || die "could not fetch uv. Check the network, or install it: pipx install uv"
}

# Each candidate is run, because pyenv's shim is on the PATH even when it cannot start that version.
find_python() {
    for python in python3.12 python3 /usr/bin/python3.12 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12*/bin/python; do
        python=$("$python" -c 'import sys; assert sys.version_info[:2] == (3, 12); print(sys.executable)' 2>/dev/null) &&
            return
    done
    say "fetching Python 3.12"
    "$uv" python install --no-bin 3.12 && python=$("$uv" python find --managed-python --no-project 3.12) && return
    die "could not fetch Python 3.12. Install it (on Ubuntu: sudo apt-get install python3.12) and try again."
}

is_current() { [[ -x $venv/bin/python && -f $venv/.stamp && $(<"$venv/.stamp") == "$stamp" ]]; }

# The arguments say which packages uv installs beside the project.
set_up() {
    mkdir -p "$tools"
    exec 9>"$tools/lock" # two commands started together must not both install
    flock 9
    is_current && return
    [[ $(uname -s) == Linux ]] || die "Isaac Lab needs Linux. On Windows, use WSL 2."
    [[ ${venv_is_optional:-} ]] || install_system_libraries
    find_uv
    # A virtual environment holds its own path, so one that was moved is made again.
    if ! { "$venv/bin/python" -c 'import sys; assert sys.version_info[:2] == (3, 12)' && grep -qF "$venv" "$venv/bin/activate"; } &>/dev/null; then
        find_python
        "$uv" venv --quiet --clear --python "$python" "$venv"
    fi
    say "installing into ${venv#"$root/"} (up to 8 GB and a few minutes, the first time)"
    local install=("$uv" pip install --python "$venv" --compile-bytecode)
    { "${install[@]}" "$@" && "${install[@]}" --no-deps --editable "$root"; } ||
        die "the install failed. Check the network and the free disk space, then run the same command again."
    echo "$stamp" >"$venv/.stamp"
}

stamp=$({ echo "$root"; cat "$root"/{requirements.lock,pyproject.toml,setup.py}; } | cksum)
[[ ${venv_is_optional:-} ]] || is_current || (set_up --requirement "$root/requirements.lock") >&2
