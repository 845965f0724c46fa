"""The verify and check stages, and GPUs that are not what they seem. No real GPU is used."""

from contextlib import nullcontext

import pytest
import torch
from support import prose, write_jsonl
from support.tiny import saved_model

from prepkit.admin import probes
from prepkit.job.options import Job, Slurm
from prepkit.launch.start import plan_job
from prepkit.launch.status.monitor import Monitor
from prepkit.loading import model_check
from prepkit.plan.inputs import PlanContext
from prepkit.store import integrity


@pytest.fixture
def as_if_large(save_dir, tmp_path, monkeypatch):
    """Plans five small parts, each said to hold 2 GB."""
    files = [str(write_jsonl(tmp_path / f"d/{n}.jsonl", prose(9, 9 * n))) for n in range(5)]

    def as_larger(sized):
        return [each._replace(weight=2 << 30) for each in sized]

    slice_files = PlanContext.slice
    monkeypatch.setattr(PlanContext, "slice", lambda *given: as_larger(slice_files(*given)))

    def plan(slurm=None):
        job = Job(data=files, recipe="lm", name="d", format=["pt"], save_dir=str(save_dir))
        return plan_job(job, slurm)

    return plan


def test_a_large_runs_check_hashes_nothing_as_the_verify_stage_has(as_if_large, monkeypatch, cli):
    monkeypatch.setattr(integrity, "checksum", lambda _: pytest.fail("the check's process hashed"))
    run = as_if_large().run_here(1, check=True)
    status = Monitor(run).status()
    assert [(stage.name, stage.done) for stage in status.stages][-2:] == [
        ("verify", 3),
        ("check", 1),
    ]
    assert (status.state, status.outputs[0].notices[1:]) == ("done", [])

    first, second = sorted(run.save_dir.root.glob("bert/d/train/*/data.arrow"))[:2]
    clean = first.read_bytes()
    first.write_bytes(clean[:-20] + bytes([clean[-20] ^ 1]) + clean[-19:])
    second.unlink()
    (failure,) = Monitor(as_if_large().run_here(1, check=True)).status().failures
    assert f"Wrong checksum: {first}" in failure.message
    assert cli(*failure.remedy.split()[1:]).returncode == 0
    assert first.read_bytes() == clean


@pytest.mark.slow
@pytest.mark.slurm
def test_the_verify_stage_is_an_array_with_no_gpu_and_the_checks_time_is_fixed(as_if_large):
    run, _ = as_if_large(Slurm(partition="gpu", cpus=1, max_jobs=2)).queue()
    assert Monitor(run).wait().state == "done"
    verify, check = run.launch().jobs[-2:]
    assert (verify.step, verify.elements, check.minutes) == ("verify", 2, 15)
    assert "gres" not in (run.logs / "verify.sbatch").read_text()


def test_a_gpu_that_torch_has_no_kernels_for_is_not_the_outputs_fault(prepared, cli, monkeypatch):
    def ones(*_, **__):
        raise RuntimeError(
            "CUDA error: no kernel image is available for execution on the device\nx"
        )

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", ones)
    result = cli("check", prepared["classes"])
    assert result.returncode == 0
    assert "GPU not checked: torch" in result.stdout
    assert "no kernel image" in result.stdout
    assert cli("check", prepared["classes"], "--device", "cuda").returncode == 1
    finding = probes._cuda_here()
    assert (finding.level, "no kernel image" in finding.text) == ("problem", True)


def test_the_proof_sets_its_own_precision_and_puts_it_back(prepared, cli, tmp_path, monkeypatch):
    linear = torch.nn.functional.linear

    def as_tf32_would(values, *rest):
        result = linear(values, *rest)
        is_rough = torch.get_float32_matmul_precision() != "highest"
        return result * (1 + 1e-2 * torch.randn_like(result) * is_rough)

    monkeypatch.setattr(torch.nn.functional, "linear", as_tf32_would)
    arguments = ("check", prepared["short"], "--model", saved_model(tmp_path, "gpt2"))
    torch.set_float32_matmul_precision("high")
    try:
        assert "packed loss equals unpacked loss" in cli(*arguments).stdout
        assert torch.get_float32_matmul_precision() == "high"
        monkeypatch.setattr(model_check, "full_precision", nullcontext)
        assert "leaks across packed documents" in cli(*arguments).stderr
    finally:
        torch.set_float32_matmul_precision("highest")
