#!/usr/bin/env bash
# Regenerate the Python stubs in clients/python/pelton/v1; with --check, fail if they are stale.
#
# Stubs refuse to load on a grpcio or protobuf older than their generator, so the generator is
# pinned to an old release and kept in a virtual environment of its own.
set -euo pipefail
cd "$(dirname "$0")/.."

tools=${TMPDIR:-/tmp}/pelton-protoc-$(id -u)
stubs=clients/python/pelton/v1
fresh=$(mktemp -d)
trap 'rm -rf "$fresh"' EXIT

[ -x "$tools/bin/pip" ] || python3 -m venv "$tools"
"$tools/bin/pip" install --quiet --disable-pip-version-check \
    grpcio-tools==1.71.2 mypy-protobuf==3.6.0

protoc() { PATH=$tools/bin:$PATH PYTHONPATH='' python -m grpc_tools.protoc -Iprotos "$@"; }
protoc --python_out="$fresh" --mypy_out=quiet:"$fresh" protos/pelton/v1/*.proto
protoc --grpc_python_out="$fresh" --mypy_grpc_out=quiet:"$fresh" \
    $(grep -l '^service ' protos/pelton/v1/*.proto)
echo '"""Generated from protos/pelton/v1 by protos/generate.sh."""' > "$fresh/pelton/v1/__init__.py"

if [ "${1:-}" = --check ]; then
    diff -r -x __pycache__ "$stubs" "$fresh/pelton/v1" ||
        { echo "The stubs in $stubs are stale: run protos/generate.sh" >&2; exit 1; }
else
    rm -rf "$stubs"
    cp -r "$fresh/pelton/v1" "$stubs"
fi
