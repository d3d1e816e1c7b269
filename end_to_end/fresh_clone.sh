#!/usr/bin/env bash
# The README's two commands on a fresh clone, as a newcomer would run them.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git clone --quiet "$(dirname "$0")/.." "$work/clone"
cd "$work/clone"

./setup.sh python -m MaxText.train configs/base.yml debug_sharding=true
./setup.sh pytest
