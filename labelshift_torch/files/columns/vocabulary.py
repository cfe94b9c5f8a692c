"""What the names of columns and labels usually mean."""

import re

from ..spelling import find_names, folded, words

LABEL_NAMES = ("label", "labels")
TRUTH_NAMES = ("y_true", "true_label", "true_class", "truth", "ground_truth", "gold_label")
# Whole numbers under these are no scores. The last three are pandas' names for a saved index.
ID_NAME = re.compile(
    r"(.*[_ .-])?(ids?|pred|prediction|predicted)|idx|index|row|#|unnamed: \d+|__index_level_\d+__|"
)
LOGIT_WORD = re.compile(r"logits?|logprobs?|log|raw|margin|decision")
SCORE_WORD = re.compile(
    rf"{LOGIT_WORD.pattern}|p|prob(s|as?|ability|abilities)?|softmax|posterior|scores?|outputs?|"
    r"pred(s|ict|icted|ictions?)?"
)
CLASS_WORD = re.compile(r"label|class")
FILLER_WORD = re.compile(r"y|y?hat|model|function|of|val|test|target")
# A column so named is a class only if a label says so.
NO_CLASS_WORD = re.compile(
    r"max|min|mean|sum|total|std|diff|margin|entropy|conf(idence)?|uncertainty|loss|weights?|age|"
    r"time(stamp)?|latency|duration"
)
# In each pair, one score is the second's.
OPPOSITES = [
    pair.split("/")
    for pair in [
        "no/yes",
        "n/y",
        "false/true",
        "f/t",
        "negative/positive",
        "neg/pos",
        "0/1",
        "-1/1",
        "1/2",
    ]
]
UNLABELLED = ("", "-1", "-100", "na", "n/a", "nan", "<na>", "none", "null")


def opposites_among(labels: list[str]) -> list[str] | None:
    """The pair of opposites that the labels belong to, in its order and in their spelling."""
    for pair in OPPOSITES:
        spelled = dict(zip(find_names(labels, pair), labels, strict=True))
        if None not in spelled and len(spelled) == len(labels):
            return [
                spelled.get(place, name) if name.isalpha() else name
                for place, name in enumerate(pair)
            ]
    return None


def is_id_name(name: str) -> bool:
    return bool(ID_NAME.fullmatch(folded(name)))


def names_no_class(name: str) -> bool:
    return any(map(NO_CLASS_WORD.fullmatch, words(name)))


def names_logits(name: str) -> bool:
    return any(map(LOGIT_WORD.fullmatch, words(name)))


def score_likeness(name: str) -> int:
    """2 for a name such as "y_score" or "LABEL_", 1 for "credit_score", and 0 for "age"."""
    telling = [word for word in words(name) if not FILLER_WORD.fullmatch(word)]
    if telling and all(SCORE_WORD.fullmatch(w) or CLASS_WORD.fullmatch(w) for w in telling):
        return 2
    return int(any(map(SCORE_WORD.fullmatch, telling)))
