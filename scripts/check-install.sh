#!/usr/bin/env bash
# Install a built wheel, and then the last commit by its git URL, into an environment outside the checkout that has
# no TensorFlow, and run the walk-through with each. INSTALL_PYTHON chooses the interpreter.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

python -m build --wheel --outdir dist "$checkout" >/dev/null
"${INSTALL_PYTHON:-python}" -m venv venv
export PATH=$work/venv/bin:$PATH

for source in dist/*.whl "git+file://$checkout"; do
  pip install --quiet "$source"
  python -c 'import importlib.util, sys; sys.exit(importlib.util.find_spec("tensorflow") is not None)'
  timeout 120 "$checkout/scripts/demo.sh" | sed -n '/^After:/,$p' > after
  grep -q '^bert/backbone/layer_1/kernel' after
  if grep -e encoder -e global_step after; then exit 1; fi
  echo "The walk-through works on $(python -V), installed from $source"
  pip uninstall --quiet --yes ckptfs
done
