"""The command line that the trainer examples share."""

import argparse

import torch


def parse(description: str | None, argv: list[str] | None) -> tuple[argparse.Namespace, dict]:
    """Return the arguments, and the settings that every trainer's config takes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("output", help="SAVE_DIR/<model>/<task>; for TRL, a job file too")
    parser.add_argument("--model", required=True)
    parser.add_argument("--output-dir", default="trained")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--pack", help="for lm and sft outputs")
    args = parser.parse_args(argv)
    has_gpu = torch.cuda.is_available()
    return args, {
        "output_dir": args.output_dir,
        "max_steps": args.steps,
        "per_device_train_batch_size": args.batch_size,
        "learning_rate": args.learning_rate,
        "logging_steps": 1,
        "report_to": "none",
        "use_cpu": not has_gpu,
        "bf16": has_gpu and torch.cuda.is_bf16_supported(),
    }
