#!/bin/sh
# Build the wheel from the source archive, install it alone, and convert files from another folder.
set -eu

uv=$(realpath "$1")
project=$(pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"$uv" build --quiet --python "$(dirname "$uv")/python" --out-dir dist "$project"
"$uv" venv --quiet --python "$(dirname "$uv")/python" env
"$uv" pip install --quiet --python env/bin/python --constraints "$project/constraints.txt" dist/*.whl
env/bin/python "$project/examples/make_samples.py" samples
env/bin/shardmill convert samples -o out
env/bin/shardmill verify out --sources
env/bin/python -c 'import shardmill as sm; assert sm.open("out")["x"].shape == (800, 256)'
env/bin/python -c 'import kombu.transport.redis'  # A worker loads it only once it has started.
