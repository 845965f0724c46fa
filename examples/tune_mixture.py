"""LoRA steps in SFTTrainer on a job file's mixture, with each source's validation loss.

torchrun --nproc-per-node 2 examples/tune_mixture.py JOB.toml --model MODEL
"""

from options import parse
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import prepkit


def main(argv: list[str] | None = None) -> SFTTrainer:
    args, settings = parse(__doc__, argv)
    trainer = prepkit.trainer(
        SFTTrainer,
        args.output,
        args.model,
        SFTConfig(**settings, save_strategy="no", ddp_find_unused_parameters=False),
        eval_split="validation",
        pack=args.pack,
        peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    losses = {name: value for name, value in trainer.evaluate().items() if name.endswith("_loss")}
    if trainer.is_world_process_zero():
        print(losses)
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    main()
