"""Running another tool's own code, with its packages in a folder of their own."""

import json
import os
import subprocess
import sys

# Each is installed without what only its training, images or telemetry need.
PACKAGES = {
    "verl": ["verl==0.9.1", "omegaconf", "antlr4-python3-runtime==4.9.3", "pillow"],
    "axolotl": ["axolotl==0.21.0", "addict", "colorama", "pillow"],
    "llamafactory": ["llamafactory==0.9.5"],
    "torchtitan": [
        *("torchtitan==0.4.0", "grain==0.2.18", "absl-py", "etils", "array-record", "portpicker"),
        *("more-itertools", "spmd_types==0.3.1", "einops", "pillow", "tyro", "typeguard"),
        *("torch_remat==0.2.2", "torch_checkpointing==0.1.1", "attn-gym==0.0.17"),
        "renderers==0.1.12",
    ],
    "transformers 4": ["transformers==4.57.6", "tokenizers==0.22.2", "huggingface-hub==0.36.0"],
}
_START = """
import json, os, sys, types

def without_init(*packages):
    '''Lets a module be imported without all else that its packages would bring.'''
    for name in packages:
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [os.path.join(os.environ["TOOL"], *name.split("."))]

given = json.load(sys.stdin)
"""


def run_with(tool, code, given, tmp_path_factory, cwd=None):
    """Return what the code leaves in `result`."""
    folder = tmp_path_factory.getbasetemp() / tool.replace(" ", "-")
    if not folder.exists():
        pip = ("-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", folder)
        subprocess.run(
            [sys.executable, *pip, "--ignore-requires-python", *PACKAGES[tool]], check=True
        )
    settings = {"PYTHONPATH": str(folder), "TOOL": str(folder), "AXOLOTL_DO_NOT_TRACK": "1"}
    done = subprocess.run(
        [sys.executable, "-c", f"{_START}{code}\nprint('\\n' + json.dumps(result))"],
        input=json.dumps(given, default=str),
        env=os.environ | settings,
        cwd=cwd,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])
