"""The private names of other libraries that prepkit uses. A failure here says which has moved."""

import inspect
import os
import re
import subprocess
import sys

import pytest
import submitit
from support import ROOT

from prepkit.launch.slurm.executor import Executor, runner


def test_submitit_still_hands_its_calls_to_the_executor_and_runs_their_pickles(tmp_path):
    """See launch/slurm/executor.py."""
    hook = inspect.signature(submitit.SlurmExecutor._internal_process_submissions)
    assert list(hook.parameters) == ["self", "delayed_submissions"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(submitit.SlurmExecutor, "affinity", classmethod(lambda _: 2))
        Executor(tmp_path, lambda: "7").map_array(os.mkdir, [tmp_path / "a", tmp_path / "b"])
    job = {"SLURM_JOB_ID": "8", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "1"}
    subprocess.run(runner([sys.executable], tmp_path), shell=True, env=os.environ | job, check=True)
    assert [(tmp_path / name).exists() for name in "ab"] == [False, True]


def test_transformers_still_compiles_chat_templates_there():
    """See recipes/chat/marks.py."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    template = _compile_jinja_template("{% generation %}{{ x | tojson }}{% endgeneration %}")
    assert template.render(x="é") == '"é"'


def test_trl_still_has_the_methods_that_are_overridden():
    """See loading/trl_hooks.py."""
    import trl

    for kind in (trl.DPOTrainer, trl.KTOTrainer):
        assert len(inspect.signature(kind._prepare_dataset).parameters) == 5
        assert len(inspect.signature(kind._precompute_ref_logps).parameters) == 4
        assert "_get_cache_file_path(" in inspect.getsource(kind._precompute_ref_logps)
    for name in ("SFT", "DPO", "KTO", "Reward", "GRPO"):
        module = inspect.getmodule(getattr(trl, f"{name}Trainer"))
        assert callable(module.create_model_from_path)
    assert list(inspect.signature(trl.GRPOTrainer._tokenize_prompts).parameters)[1] == "prompts"


def test_accelerate_still_keeps_its_mesh_there():
    """See loading/ranks.py."""
    from accelerate.state import AcceleratorState

    assert isinstance(AcceleratorState._shared_state, dict)
    assert "self.device_mesh" in inspect.getsource(AcceleratorState)


def test_there_are_no_others():
    private = re.compile(r"\b(submitit|transformers)(\.\w+)*(\._| import _)[a-z]")
    users = {p.name for p in (ROOT / "prepkit").rglob("*.py") if private.search(p.read_text())}
    assert users == {"marks.py"}
