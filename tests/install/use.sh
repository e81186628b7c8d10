# use.sh PYTHON CHUNKPOINT NAME: what an installed Chunkpoint must do, on a disk and on S3.
# shellcheck shell=bash
set -euo pipefail
python=$1 chunkpoint=$2 name=$3
trap 'echo "failed: $BASH_COMMAND" >&2' ERR
((EUID != 0))

"$python" /opt/job.py "$name" 0
"$python" /opt/job.py "$name" 3
"$python" /opt/job.py "s3://scratch/$name" 0
"$chunkpoint" verify "s3://scratch/$name"
"$chunkpoint" export "$name" sft@6 "$name.safetensors"
"$chunkpoint" import "$name.safetensors" "s3://scratch/$name" copy@1
[[ $("$chunkpoint" sql "s3://scratch/$name" "SELECT run FROM checkpoints") == *copy* ]]

"$python" - "$name" <<'PYTHON'
import sys, chunkpoint, sqlite3, ssl
from chunkpoint._engine._library import lib

catalog = sqlite3.connect(f"file:{sys.argv[1]}/catalog.db?mode=ro", uri=True)
assert catalog.execute("SELECT max(step) FROM checkpoints").fetchone() == (6,)
assert ssl.create_default_context()
lib.ckpt_device_check()
assert "libchunkpoint-gpu.so" in open("/proc/self/maps").read()
PYTHON

# With no Python on PATH, the command gets as far as the package's own import of PyTorch.
! said=$(PATH=/nowhere "$chunkpoint" export "$name" sft@6 "$name.pt" 2>&1) || false
[[ $said == *"says \"No module named 'torch'\""* ]] || { echo "$said" >&2 && false; }
