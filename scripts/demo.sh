#!/usr/bin/env bash
# The README's walk-through, on a small checkpoint in a temporary directory. It needs ckptfs and its python on PATH.
set -euo pipefail

scripts=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
export CKPTFS_STATE_DIR=$work/state
clean_up() {
  ckptfs umount "$work/mnt" >/dev/null 2>&1 || true
  rm -rf --one-file-system "$work"
}
trap clean_up EXIT
cd "$work"

show() {
  printf '\n$ %s\n' "$1"
  eval "$1"
}

python "$scripts/demo_checkpoint.py" runs/bert/model.ckpt-9000
echo "Before:"
show 'ckptfs tensors runs/bert'
show 'ckptfs mount runs/bert mnt'
show 'mv mnt/bert/encoder mnt/bert/backbone'
show "python -c \"import numpy as np; p = 'mnt/bert/pooler/bias.npy'; np.save(p, np.load(p) * 0)\""
show 'rm mnt/global_step.npy'
show 'cat mnt/.ckptfs/status'
printf '\nNothing is written yet, but a loader can already open the edited model:\n'
show 'ls mnt/.ckptfs/preview mnt/.ckptfs/as/safetensors'
show "python -c \"import ckptfs; print(ckptfs.open('mnt/.ckptfs/preview')['bert/pooler/bias'])\""
show 'echo commit > mnt/.ckptfs/control'
show 'ckptfs umount mnt'
printf '\nAfter:\n'
show 'ckptfs tensors runs/bert'
show 'ckptfs cat runs/bert bert/pooler/bias'
