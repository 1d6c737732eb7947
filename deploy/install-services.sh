#!/bin/sh
# Install the servers that `make test-services` starts. Those that are already there are left alone.
# Each gets a folder of its own in SHARDMILL_SERVICES, a cache that every checkout shares.
set -eu

services="${SHARDMILL_SERVICES:-$HOME/.cache/shardmill/services}"

# provide micromamba|npm PACKAGE VERSION
provide() {
    folder="$services/$2"
    [ ! -e "$folder/installed-$3" ] || return 0
    if ! command -v "$1" >/dev/null; then
        echo "The tests of services need $2, which $1 installs. Put $1 on PATH and try again." >&2
        exit 1
    fi
    echo "Installing $2 $3 in $folder."
    rm -rf "$folder"
    case "$1" in
    micromamba) micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge "$2=$3" ;;
    npm) npm install --loglevel=error --no-audit --no-fund --global --prefix "$folder" "$2@$3" ;;
    esac
    touch "$folder/installed-$3"
}

provide micromamba minio-server 2025.01
provide micromamba mongodb 8.3
provide micromamba mysql-server 9.6
provide npm azurite 3.35
