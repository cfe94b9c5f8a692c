"""Correct a pretrained sentiment model for a target that is mostly complaints.

    python scripts/transformers_example.py

Downloads DistilBERT (270 MB) from the Hugging Face Hub, and runs on a CPU. The sentences come from
model-written, model-labelled phrases. Some phrases are used by both classes, so that the text does
not always give the label away: that is where the class mix matters.
"""

import random
import tempfile

from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
)

import labelshift_torch as ls

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SUBJECTS = ("The film", "The plot", "The acting", "The ending", "The music", "The dialogue")
NEGATIVE = ("was dull", "fell flat", "was a mess", "went nowhere", "tried my patience")
POSITIVE = ("was a delight", "moved me", "was superb", "won me over", "felt fresh")
EITHER = ("was what I expected", "was unusual", "was quiet", "was simple", "took its time")


def reviews(rows: int, positive_share: float, seed: int) -> tuple[list[str], list[int]]:
    generator, positives = random.Random(seed), round(rows * positive_share)
    labels = generator.sample([0, 1], rows, counts=[rows - positives, positives])
    phrases = [generator.choice((NEGATIVE, POSITIVE)[label] * 2 + EITHER) for label in labels]
    return [f"{generator.choice(SUBJECTS)} {phrase}." for phrase in phrases], labels


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts, labels = reviews(300, positive_share=0.5, seed=0)
    validation = [{**tokenizer(text), "labels": y} for text, y in zip(texts, labels, strict=True)]
    texts, truth = reviews(300, positive_share=0.15, seed=1)
    target = [dict(tokenizer(text)) for text in texts]

    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(
            AutoModelForSequenceClassification.from_pretrained(MODEL),
            TrainingArguments(folder, per_device_eval_batch_size=64, disable_tqdm=True),
            eval_dataset=validation,
            processing_class=tokenizer,
        )
        before = trainer.predict(target).predictions.argmax(1)

        callback = ls.TransformersCallback(trainer, target, reweight=False, correct=True)
        trainer.add_callback(callback)
        trainer.evaluate()
        after = trainer.predict(target).predictions.argmax(1)

    print(callback.report())
    print(f"True share of positives       {sum(truth) / len(truth):.1%}")
    print(f"Share predicted positive      {before.mean():.1%}")
    print(f"Estimated share               {callback.estimate.target_prior[1]:.1%}")
    print(f"Accuracy before correction    {(before == truth).mean():.1%}")
    print(f"Accuracy after correction     {(after == truth).mean():.1%}")


if __name__ == "__main__":
    main()
