# Set-up shared by the project's scripts, which source this file.
# Each step does nothing if it has been done before.
# shellcheck shell=bash

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-~/.cache}/chunkpoint-tests

# The Debian packages that the tests need, beyond the library's own. The first release, which they
# build, needs uthash.
# shellcheck disable=SC2034
test_packages=(libcriterion-dev libmpich-dev mpich curl g++ git iproute2 patchelf python3-venv
    qemu-user sqlite3 time fish zsh groff-base uthash-dev)
[[ $HOSTTYPE != x86_64 ]] || test_packages+=(gcc-aarch64-linux-gnu libc6-dev-arm64-cross)

heading() {
    printf '\n== %s\n' "$*"
}

die() {
    printf '%s: %s\n' "$0" "$*" >&2
    exit 1
}

# Prints the calling script's opening comment and exits, with success only if $1 asked for it.
usage() {
    sed -n '2,/^set /s/^# \?//p' "$0"
    [[ $1 == -h || $1 == --help ]] || exit 2
    exit 0
}

# Runs a command, and shows its output only if it fails.
quietly() {
    local output
    output=$("$@" 2>&1) || {
        printf '%s\n' "$output" >&2
        return 1
    }
}

# Installs whichever are missing of the packages that the library needs, and of those given.
install_packages() {
    local wanted=(gcc libc6-dev cmake ninja-build pkg-config libssl-dev libxxhash-dev libzstd-dev
        libsqlite3-dev libjansson-dev libcurl4-openssl-dev libexpat1-dev ca-certificates "$@")
    local missing=() sudo=() package installed
    if ! command -v apt-get >/dev/null; then
        echo "This system has no apt-get, so nothing is installed for you. If a step fails, install"
        echo "your system's equivalents of these Debian packages: ${wanted[*]}"
        return
    fi
    for package in "${wanted[@]}"; do
        installed=$(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null) || true
        grep -qx installed <<<"$installed" || missing+=("$package")
    done
    ((${#missing[@]})) || return 0

    heading "Installing ${missing[*]}"
    if ((EUID != 0)); then
        sudo=(sudo)
        command -v sudo >/dev/null || die "as root, run: apt-get install ${missing[*]}"
    fi
    local apt=("${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
    # One unreachable third-party source fails the update, yet the packages may still be had.
    "${apt[@]}" update || true
    quietly "${apt[@]}" install -y --no-install-recommends "${missing[@]}" ||
        die "could not install: ${missing[*]}"
}

# configure FOLDER [CMAKE OPTION]...   FOLDER is relative to the checkout.
configure() {
    CMAKE_GENERATOR=${CMAKE_GENERATOR:-Ninja} quietly cmake -S "$root" -B "$root/$1" "${@:2}" ||
        die "could not configure $root/$1; if it was made elsewhere or differently, delete it"
}

# compile FOLDER [TARGET]...
compile() {
    local folder=$1
    shift
    quietly cmake --build "$root/$folder" --parallel "$(nproc)" --target "${@:-all}" ||
        die "the build failed"
}

# Runs a command in the background, whose id is then $!, and ends it if the script exits first.
start_beside() {
    set -m # gives it a process group, so that its children end with it
    "$@" </dev/null &
    set +m
    trap end_jobs EXIT
}

end_jobs() {
    local job
    for job in $(jobs -pr); do
        kill -- "-$job" 2>/dev/null || true
    done
}

# Makes $1 an environment with tests/requirements.txt, or waits for another process that is doing so.
install_python() {
    local venv=$1 index install lists=("$root"/tests/requirements{,-no-deps}.txt)
    mkdir -p "$cache"
    (
        flock 9
        [[ -x $venv/bin/python ]] && cmp -s <(cat "${lists[@]}") "$venv/requirements.txt" && exit
        heading "Installing Python packages into $venv"
        [[ -x $venv/bin/python && -f $venv/requirements.txt ]] || python3 -m venv --clear "$venv"
        # uv unpacks in parallel, but does not read pip's choice of index.
        "$venv/bin/pip" install --quiet uv
        index=${PIP_INDEX_URL:-$("$venv/bin/pip" config get global.index-url 2>/dev/null || true)}
        install=(env UV_HTTP_TIMEOUT=300 "$venv/bin/uv" pip install --quiet --no-cache
            --python "$venv/bin/python" ${index:+--default-index "$index"})
        "${install[@]}" -r "${lists[0]}"
        "${install[@]}" --no-deps -r "${lists[1]}"
        # Compiles the modules that every test worker imports, which are a fraction of them all.
        quietly "$venv/bin/python" -c 'import lightning, pandas, peft; from transformers import Trainer'
        cat "${lists[@]}" >"$venv/requirements.txt"
    ) 9>"$cache/venv.lock"
}

# Puts a Python with tests/requirements.txt first on PATH. It is several GB, so checkouts share it.
# CHUNKPOINT_VENV names an environment of your own to use as it is.
activate_python() {
    local venv=${CHUNKPOINT_VENV:-$cache/venv}
    unset PYTHONDONTWRITEBYTECODE # every process would compile the same modules again
    if [[ -z ${CHUNKPOINT_VENV:-} ]]; then
        install_packages python3-venv
        install_python "$venv"
    fi
    [[ -x $venv/bin/python ]] || die "$venv is not a Python environment"
    export PATH=$venv/bin:$PATH
}

# conda_program PROGRAM PACKAGE   Prints the path of a program: from PATH, or else from a package of
# conda-forge that is installed into the cache. Fails if it cannot be had.
conda_program() {
    local prefix=$cache/$2 installer
    command -v "$1" && return
    mkdir -p "$cache"
    (
        flock 9
        [[ ! -x $prefix/bin/$1 ]] || exit 0
        installer=$(command -v micromamba || command -v conda) || exit 1
        heading "Installing $2 into $prefix" >&2
        quietly "$installer" create --yes --prefix "$prefix" --override-channels -c conda-forge "$2"
    ) 9>"$prefix.lock" && echo "$prefix/bin/$1"
}

# stop_server ID FOLDER   Ends a scratch server, if it was started, and removes its folder.
stop_server() {
    if [[ $1 ]] && kill -KILL "$1" 2>/dev/null; then
        wait "$1" 2>/dev/null || true
    fi
    rm -rf -- "$2"
}
