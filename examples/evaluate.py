"""A task's own metric for a model: GLUE and other classes, SQuAD, ner, GSM8K and MMLU.

python examples/evaluate.py OUTPUT --model MODEL [--split test]

It needs scikit-learn; torchmetrics for SQuAD, and seqeval for ner.
"""

import argparse
import json
import re
from pathlib import Path

import numpy as np
import torch
import transformers
from scipy.stats import pearsonr, spearmanr
from sklearn.metrics import accuracy_score, f1_score, matthews_corrcoef

import prepkit

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")


def load_model(head: str, args: argparse.Namespace):
    kind = getattr(transformers, f"AutoModelFor{head}")
    return kind.from_pretrained(args.model, dtype=torch.float32).to(DEVICE).eval()


def outputs_of(model, rows, args: argparse.Namespace, *names: str) -> list[list[np.ndarray]]:
    """Return the model's outputs of these names, each as a list with an array for every row."""
    outputs = [[] for _ in names]
    for batch in prepkit.loader(rows, args.batch_size, shuffle=False, world_size=1, device=DEVICE):
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
        if "token_type_ids" in batch and getattr(model.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = batch["token_type_ids"]
        result = model(**inputs)
        for collected, name in zip(outputs, names, strict=True):
            collected.extend(result[name].cpu().numpy())
    return outputs


def classification(rows, manifest: dict, args: argparse.Namespace) -> dict[str, float]:
    is_choice = manifest["recipe"]["name"] == "choice"
    model = load_model("MultipleChoice" if is_choice else "SequenceClassification", args)
    (logits,) = map(np.array, outputs_of(model, rows, args, "logits"))
    references = rows.references()
    if not rows.label_names:
        scores = logits[:, 0]
        return {
            "pearson": pearsonr(scores, references)[0],
            "spearman": spearmanr(scores, references)[0],
        }
    predicted = logits.argmax(axis=1)
    data_classes = [name.lower() for name in rows.label_names]
    model_classes = [name.lower() for _, name in sorted(model.config.id2label.items())]
    if sorted(data_classes) == sorted(model_classes):  # the model may order them differently
        predicted = [data_classes.index(model_classes[number]) for number in predicted]
    return class_metrics(references, predicted, manifest["task"])


def class_metrics(references, predicted, task: str) -> dict[str, float]:
    metrics = {
        "accuracy": accuracy_score(references, predicted),
        "correct": int(accuracy_score(references, predicted, normalize=False)),
        "rows": len(references),
    }
    if task in ("glue_mrpc", "glue_qqp"):
        metrics["f1"] = f1_score(references, predicted, labels=[1], average="micro")
    if task == "glue_cola":
        metrics["matthews_correlation"] = matthews_corrcoef(references, predicted)
    return metrics


def question_answering(rows, manifest: dict, args: argparse.Namespace) -> dict[str, float]:
    from torchmetrics.functional.text import squad

    model = load_model("QuestionAnswering", args)
    starts, ends = outputs_of(model, rows, args, "start_logits", "end_logits")
    references = rows.references()
    may_abstain = not all(references)  # as in SQuAD 2.0
    answers = rows.answers(starts, ends, null_threshold=0 if may_abstain else None)
    scores = squad(
        [{"id": str(n), "prediction_text": answer} for n, answer in enumerate(answers)],
        [{"id": str(n), "answers": {"text": texts or [""]}} for n, texts in enumerate(references)],
    )
    return {name: score.item() / 100 for name, score in scores.items()} | {"rows": len(answers)}


def tagging(rows, manifest: dict, args: argparse.Namespace) -> dict[str, float]:
    from seqeval import metrics

    model = load_model("TokenClassification", args)
    (logits,) = outputs_of(model, rows, args, "logits")
    names = [name for _, name in sorted(model.config.id2label.items())]
    has_names = not names[0].startswith("LABEL_")
    predicted = rows.tags(
        [of_row.argmax(axis=1) for of_row in logits], names if has_names else None
    )
    references = rows.references()
    return {
        "precision": metrics.precision_score(references, predicted),
        "recall": metrics.recall_score(references, predicted),
        "f1": metrics.f1_score(references, predicted),
    }


def generating_model(manifest: dict, args: argparse.Namespace):
    is_causal = manifest["tokenizer"]["family"] == "causal"
    model = load_model("CausalLM" if is_causal else "Seq2SeqLM", args)
    side = "left" if is_causal else "right"
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model, tokenizer


def generated(model, tokenizer, prompts: list[list[int]], batch_size: int, **settings):
    """Yield the ids that a model writes after each prompt."""
    for first in range(0, len(prompts), batch_size):
        unpadded = {"input_ids": prompts[first : first + batch_size]}
        batch = tokenizer.pad(unpadded, return_tensors="pt").to(DEVICE)
        ids = model.generate(
            **batch, do_sample=False, pad_token_id=tokenizer.pad_token_id, **settings
        )
        start = 1 if model.config.is_encoder_decoder else batch["input_ids"].shape[1]
        yield from ids[:, start:].tolist()


def multiple_choice(rows, manifest: dict, args: argparse.Namespace) -> dict[str, float]:
    """Score a model by which of the choices' letters it finds most likely."""
    model, tokenizer = generating_model(manifest, args)
    space = "" if model.config.is_encoder_decoder else " "
    letters = [
        tokenizer.encode(space + name, add_special_tokens=False)[-1] for name in rows.label_names
    ]
    settings = {"max_new_tokens": 1, "prefix_allowed_tokens_fn": lambda *_: letters}
    written = generated(model, tokenizer, rows.prompts()[: args.limit], args.batch_size, **settings)
    predicted = [letters.index(ids[0]) for ids in written]
    return class_metrics(rows.references()[: args.limit], predicted, manifest["task"])


def final_answer(text: str) -> str:
    """Return the number after ####, as GSM8K marks it, or else the last one."""
    _, mark, after = text.partition("####")
    numbers = NUMBER.findall(after)[:1] if mark else NUMBER.findall(text)
    return f"{float(numbers[-1].replace(',', '')):.12g}" if numbers else ""


def generation(rows, manifest: dict, args: argparse.Namespace) -> dict[str, float]:
    model, tokenizer = generating_model(manifest, args)
    prompts = rows.prompts()[: args.limit]
    written = generated(
        model, tokenizer, prompts, args.batch_size, max_new_tokens=args.max_new_tokens
    )
    answers = [tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in written]
    references = rows.references(tokenizer)[: args.limit]
    if all("####" in reference for reference in references):
        answers = [final_answer(answer) for answer in answers]
        references = [final_answer(reference) for reference in references]
    return class_metrics(references, answers, "")


def scorer_for(manifest: dict):
    recipe = manifest["recipe"]["name"]
    meanings = {column["meaning"] for column in manifest["columns"].values()}
    writes_answers = not meanings.isdisjoint(("token_labels", "target_ids"))
    if "position" in meanings:
        return question_answering
    if "token_classes" in meanings:
        return tagging
    if recipe == "choice":
        return multiple_choice if writes_answers else classification
    if recipe == "classify" and not writes_answers:
        return classification
    if recipe in ("sft", "solution", "seq2seq"):
        return generation
    raise SystemExit(f"There is no metric here for the recipe {recipe} with this kind of model.")


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="SAVE_DIR/<model>/<task>")
    parser.add_argument("--model", required=True)
    parser.add_argument("--split", help="default: the first held-out one that has labels")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--limit", type=int, help="generate for only so many rows")
    args = parser.parse_args(argv)
    manifest = json.loads((args.output / "manifest.json").read_bytes())
    held_out = (
        name
        for name, info in manifest["splits"].items()
        if (info["held_out"] or info["drawn"]) and info["labelled"]
    )
    split = args.split or next(held_out, None)
    if split is None:
        parser.error("the output has no held-out split with labels: name one with --split")
    scorer = scorer_for(manifest)
    if args.limit and scorer not in (generation, multiple_choice):
        parser.error("--limit is for generated answers: prepare fewer records instead")
    with torch.inference_mode():
        metrics = scorer(prepkit.load(args.output, split), manifest, args)
    for name, value in metrics.items():
        print(f"{split} {name}: {value:.6g}")
    return metrics


if __name__ == "__main__":
    main()
