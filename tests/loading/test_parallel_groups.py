"""Ranks that share a model's tensors get the same batches, in real process groups."""

import json
import subprocess
import sys

PROGRAM = """
import json, os, sys
import torch.distributed as distributed
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from megatron.core import parallel_state
from torch.distributed.device_mesh import init_device_mesh
import prepkit

output, folder = sys.argv[1:]

def first_rows(**options):
    batches = prepkit.loader(prepkit.load(output), 2, shuffle=False, indices=True, **options)
    return next(iter(batches))["row"].tolist()

def rows_by_setting():
    yield "plain", first_rows()
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp_shard", "tp"))
    yield "group", first_rows(group=mesh["dp_shard"].get_group())
    Accelerator(cpu=True).state.device_mesh = mesh
    yield "accelerate", first_rows()
    AcceleratorState._reset_state()
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    yield "megatron", first_rows()

rank = os.fork() and 1
os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
os.environ.update(LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
with open(f"{folder}/{rank}.json", "w") as file:
    json.dump(dict(rows_by_setting()), file)
distributed.barrier()
"""


def test_tensor_parallel_peers_get_the_same_rows(prepared, tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM, prepared["pairs"], tmp_path],
        capture_output=True,
        text=True,
        timeout=200,
        check=False,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    first, second = (json.loads((tmp_path / f"{rank}.json").read_bytes()) for rank in (0, 1))
    assert (first.pop("plain"), second.pop("plain")) == ([0, 1], [2, 3])
    assert first == second == {name: [0, 1] for name in ("group", "accelerate", "megatron")}
