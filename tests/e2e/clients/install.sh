#!/usr/bin/env bash
# Installs the clients that tests/e2e/test_clients.py runs into .cache/clients. It needs Node and Python.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
target=$here/../../../.cache/clients

mkdir -p "$target"
cp "$here/package.json" "$target"
npm install --prefix "$target" --no-audit --no-fund --ignore-scripts
"${PYTHON:-python3}" -m venv "$target/python"
"$target/python/bin/python" -m pip install --quiet --disable-pip-version-check --requirement "$here/requirements.txt"
