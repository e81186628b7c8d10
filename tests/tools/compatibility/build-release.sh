#!/usr/bin/env bash
# Builds the command and the library of an earlier commit, once, and prints the folder that has them.
#
#   tests/tools/compatibility/build-release.sh COMMIT
set -euo pipefail
# shellcheck source=tools/setup.sh
source "$(dirname -- "$0")/../../../tools/setup.sh"
[[ $# == 1 && $1 != -* ]] || usage "${1:-}"

folder=$cache/release-$1
mkdir -p "$cache"
exec 9>"$folder.lock"
flock 9
if [[ ! -f $folder/finished ]]; then
    rm -rf "$folder"
    mkdir "$folder"
    git -C "$root" archive "$1" | tar -x -C "$folder"
    root=$folder
    # Without optimisation it compiles several times faster.
    configure build -DCMAKE_BUILD_TYPE=None -DCHUNKPOINT_GPU=OFF
    compile build chunkpoint_cli chunkpoint_shared
    touch "$folder/finished"
fi
echo "$folder/build"
