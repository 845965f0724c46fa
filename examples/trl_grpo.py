"""TRL's GRPOTrainer on a grpo output.

python examples/trl_grpo.py OUTPUT --model MODEL
"""

from options import parse
from trl import GRPOConfig, GRPOTrainer

import prepkit


def shared_words(completions: list, answer: list[str], **_) -> list[float]:
    """Reward the words shared with the answer. TRL passes each column of the records by name."""
    texts = [c if isinstance(c, str) else c[-1]["content"] for c in completions]
    pairs = zip(texts, answer, strict=True)
    return [float(len(set(text.split()) & set(target.split()))) for text, target in pairs]


def main(argv: list[str] | None = None) -> GRPOTrainer:
    args, settings = parse(__doc__, argv)
    config = GRPOConfig(**settings, num_generations=2, max_completion_length=16)
    trainer = prepkit.trainer(
        GRPOTrainer, args.output, args.model, config, reward_funcs=shared_words
    )
    trainer.train()
    return trainer


if __name__ == "__main__":
    main()
