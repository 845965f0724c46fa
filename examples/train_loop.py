"""A plain PyTorch loop that resumes exactly, on any number of GPUs.

torchrun --nproc-per-node 2 examples/train_loop.py OUTPUT --model gpt2 --checkpoint run.pt
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as distributed
from transformers import AutoModelForCausalLM

import prepkit


def save(path: Path, model, optimizer, batches, step: int) -> None:
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    partial = path.with_name(f"{path.name}.partial")
    torch.save(state | {"batches": batches.state_dict(), "step": step}, partial)
    partial.replace(path)  # so that a kill leaves the last checkpoint whole


def train(args: argparse.Namespace, device: torch.device) -> list[float]:
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate, weight_decay=0)
    rows = prepkit.load(args.output, seq_len=args.seq_len, pack=args.pack)
    batches = prepkit.loader(rows, global_batch_size=args.batch_size, device=device)
    step = 0
    losses = []
    if args.checkpoint.exists():
        state = torch.load(args.checkpoint, map_location=device)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        batches.load_state_dict(state["batches"])
        step = state["step"]

    is_distributed = distributed.is_initialized()
    network = torch.nn.parallel.DistributedDataParallel(model) if is_distributed else model
    ranks = distributed.get_world_size() if is_distributed else 1

    is_rank_zero = not is_distributed or distributed.get_rank() == 0
    if is_rank_zero:
        print(
            f"From step {step}, on {ranks} {'process' if ranks == 1 else 'processes'}", flush=True
        )

    def sum_over_ranks(value: torch.Tensor) -> torch.Tensor:
        if is_distributed:
            distributed.all_reduce(value)
        return value

    while step < args.steps:  # each pass is the next epoch
        for batch in batches:
            # The mean over all ranks' tokens, which does not depend on the number of ranks.
            tokens = sum_over_ranks((batch["labels"][:, 1:] != -100).sum()).clamp(min=1)
            loss = network(**batch, num_items_in_batch=tokens).loss
            (loss * ranks).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            losses.append(sum_over_ranks(loss.detach()).item())
            if is_rank_zero:
                print(f"step {step} loss {losses[-1]:.6f}", flush=True)
                if step % args.save_every == 0 or step == args.steps:
                    save(args.checkpoint, model, optimizer, batches, step)
                    rows.write_provenance(args.checkpoint.parent)
            if step == args.steps:
                break
    return losses


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", help="an lm or sft output")
    parser.add_argument("--model", required=True)
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=8, help="rows of all ranks together")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--seq-len", type=int)
    parser.add_argument("--pack")
    args = parser.parse_args(argv)

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        return train(args, device)
    finally:
        if distributed.is_initialized():
            distributed.destroy_process_group()


if __name__ == "__main__":
    main()
