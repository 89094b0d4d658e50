#!/usr/bin/env bash
# Install a built wheel, and then the last commit by its git URL, into an environment outside the checkout that has
# no TensorFlow, and run the walk-through with each. Then run it, and a sweep of commands, on the lowest versions that
# pyproject.toml allows. INSTALL_PYTHON chooses the interpreter.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

python -m build --wheel --outdir dist "$checkout" >/dev/null
uv=$(command -v uv)
tools=$(command -v python)
"${INSTALL_PYTHON:-python}" -m venv venv
export PATH=$work/venv/bin:$PATH CKPTFS_STATE_DIR=$work/state

walk_through() {
  timeout 120 "$checkout/scripts/demo.sh" | sed -n '/^After:/,$p' > after
  grep -q '^bert/backbone/layer_1/kernel' after
  if grep -e encoder -e global_step after; then exit 1; fi
  echo "The walk-through works on $(python -V), $1"
}

# Prints those lists of dependencies, and those extras.
requirements() {
  "$tools" - "$checkout" "$@" <<'END'
import sys
from hatchling.metadata.core import load_toml
settings = load_toml(sys.argv[1] + "/pyproject.toml")
lists = settings["tool"]["hatch"]["metadata"]["hooks"]["custom"] | settings["project"]["optional-dependencies"]
print(*(line for name in sys.argv[2:] for line in lists[name]), sep="\n")
END
}

for source in dist/*.whl "git+file://$checkout"; do
  pip install --quiet "$source"
  python -c 'import importlib.util, sys; sys.exit(importlib.util.find_spec("tensorflow") is not None)'
  walk_through "installed from $source"
  pip uninstall --quiet --yes ckptfs
done

"$uv" venv --quiet --python venv/bin/python lowest
export PATH=$work/lowest/bin:$PATH
requirements everywhere not-on-musl gcs gguf hf http keras plot s3 zstd |
  "$uv" pip install --quiet --python lowest --no-build --resolution lowest-direct --requirement -
"$uv" pip install --quiet --python lowest --no-deps dist/*.whl
walk_through "with the lowest versions"
timeout 300 python "$checkout/scripts/sweep.py"
echo "So does the sweep of commands"

requirements everywhere not-on-musl | "$uv" pip compile --quiet --no-build --python-version 3.14 - >/dev/null
for version in 3.10 3.14; do
  requirements everywhere on-musl |
    "$uv" pip compile --quiet --no-build --python-version $version --python-platform x86_64-unknown-linux-musl - >/dev/null
done
echo "Python 3.14 and musl need no compiler"
