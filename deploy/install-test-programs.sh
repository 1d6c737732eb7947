#!/bin/sh
# Install the programs that the tests drive, with the system's package manager, if they are missing.
set -eu

programs="redis-server openssl chromium"
[ "$(uname)" != Linux ] || programs="$programs shellcheck systemd-analyze tini"
missing=""
for program in $programs; do
    command -v "$program" >/dev/null || missing="$missing ${program%-analyze}"
done
# Debian keeps PostgreSQL's programs off PATH.
command -v initdb >/dev/null || ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1 || missing="$missing postgresql"
[ -n "$missing" ] || exit 0

echo "The tests need:$missing. Installing with the system's package manager, which may ask for your password."
sudo=$([ "$(id -u)" = 0 ] || echo sudo)
if command -v apt-get >/dev/null; then
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends $missing >/dev/null
elif command -v brew >/dev/null; then
    brew install $(echo "$missing" | sed s/redis-server/redis/)
else
    echo "Neither apt-get nor brew is here. Put$missing on PATH and run make test again." >&2
    exit 1
fi
