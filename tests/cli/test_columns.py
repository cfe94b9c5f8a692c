"""Score columns are told from all others, or the command names the option that would tell."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax

import labelshift_torch as ls

PROBABILITIES = ("--inputs", "probabilities")
ANIMALS = ["dog", "sea bird", "cat"]
RNG = np.random.default_rng(0)


class Model:
    """Logits of a fair classifier, and the library's weights for them."""

    def __init__(self, classes, rows=400, absent=None):
        rng = np.random.default_rng(classes)
        self.labels = np.sort(np.arange(rows) % classes)
        self.labels = self.labels[self.labels != absent]
        self.truth = rng.choice(classes, 500, p=softmax(-np.arange(classes) / 2))
        self.logits = [
            2.5 * np.eye(classes)[y] + rng.normal(size=(len(y), classes))
            for y in (self.labels, self.truth)
        ]
        self.margins = [z[:, 1] - z[:, 0] for z in self.logits]
        found = ls.estimate(self.logits[0], self.labels, self.logits[1], method="bbse")
        self.weights = found.weights.tolist()

    def save(self, columns, labels=None, label="label"):
        """`columns` makes a table from logits; `labels` spells each class."""
        validation, target = (pd.DataFrame(columns(z)) for z in self.logits)
        validation[label] = self.labels if labels is None else np.array(labels)[self.labels]
        validation.to_csv("val.csv", index=False)
        target.to_csv("target.csv", index=False)

    def check(self, result, classes):
        found = dict(zip(result["classes"], result["weights"], strict=True))
        assert found == pytest.approx(dict(zip(classes, self.weights, strict=True)), abs=1e-4)


TWO, THREE, TWELVE = Model(2), Model(3), Model(12, 1200)


def named(values, pattern="{}", names=ANIMALS):
    return {pattern.format(name): column for name, column in zip(names, values.T, strict=True)}


def margin(z):
    return z[:, 1] - z[:, 0]


EXTRAS = {
    "age": lambda z: RNG.uniform(20, 80, len(z)),
    "height": lambda z: RNG.normal(170, 10, len(z)),
    "longitude": lambda z: RNG.normal(-95, 10, len(z)),
    "sample": lambda z: np.arange(len(z)),
    "fold": lambda z: np.arange(len(z)) % 3,
    "flag": lambda z: np.zeros(len(z)),
    "threshold": lambda z: np.full(len(z), 0.5),
    "confidence": lambda z: softmax(z, 1).max(1),
    "sample_weight": lambda z: RNG.uniform(size=len(z)),
    "income": lambda z: np.where(RNG.random(len(z)) < 0.3, np.nan, RNG.lognormal(10, 1, len(z))),
}


@pytest.mark.parametrize("extra", EXTRAS)
@pytest.mark.parametrize("labels", [ANIMALS, None, [1, 2, 3]], ids=["names", "from 0", "from 1"])
@pytest.mark.parametrize("inputs", ["logits", "probabilities"])
def test_another_numeric_column_is_no_class(command, extra, labels, inputs):
    scores = (lambda z: z) if inputs == "logits" else (lambda z: softmax(z, 1))
    THREE.save(lambda z: {extra: EXTRAS[extra](z), **named(scores(z))}, labels)
    THREE.check(command.json("--inputs", inputs), ANIMALS)


@pytest.mark.parametrize("extra", EXTRAS)
def test_two_classes_beside_another_column(command, extra):
    TWO.save(lambda z: {extra: EXTRAS[extra](z), "score": margin(z)})
    TWO.check(command.json(), ["0", "1"])
    TWO.save(lambda z: {**named(z, names=["ham", "spam"]), extra: EXTRAS[extra](z)})
    TWO.check(command.json(), ["ham", "spam"])


@pytest.mark.parametrize("labels", [ANIMALS, None])
def test_a_column_like_the_scores_stops_until_it_is_named(command, labels):
    THREE.save(lambda z: {"fox": RNG.normal(size=len(z)), **named(z)}, labels)
    assert "--scores" in command.refusal()
    THREE.check(command.json("--id", "fox"), ANIMALS)
    THREE.check(command.json("--scores", *ANIMALS), ANIMALS)


@pytest.mark.parametrize("labels", [ANIMALS, None])
def test_a_prefix_alone_makes_no_class(command, labels):
    def columns(z):
        return named(z, "score_{}") | {"score_credit": RNG.normal(700, 50, len(z))}

    THREE.save(columns, labels)
    assert command.json()["weights"] == pytest.approx(THREE.weights, abs=1e-4)


def test_a_class_with_no_validation_row_is_kept(command):
    model = Model(3, absent=2)
    for columns, options in [
        (lambda z: named(z, "logit_{}"), ()),
        (lambda z: named(softmax(z, 1)), PROBABILITIES),
        (lambda z: named(np.log(softmax(z, 1))), ()),
        (named, ("--scores", *ANIMALS)),
    ]:
        model.save(columns, ANIMALS)
        result = command.json(*options)
        model.check(result, ANIMALS)
        assert result["unestimated"] == ["cat"]


@pytest.mark.parametrize(
    "pattern", ["prob_{}", "{}_prob", "P({})", ".pred_{}", "prediction_score_{}", "Score: {}"]
)
def test_a_shared_affix_marks_the_scores(command, pattern):
    def columns(z):
        spelled = [name.replace(" ", ".") for name in ANIMALS]  # as R does
        probabilities = softmax(z, 1)
        return named(probabilities, pattern, spelled) | {
            pattern.format("max"): probabilities.max(1),
            "x": RNG.random(len(z)),
        }

    THREE.save(columns, ANIMALS)
    THREE.check(command.json(*PROBABILITIES), ANIMALS)


def test_inputs_chooses_between_logits_and_probabilities(command):
    THREE.save(lambda z: named(z, "logit_{}") | named(softmax(z, 1), "prob_{}"), ANIMALS)
    for options, prefix in (((), "logit_"), (PROBABILITIES, "prob_")):
        result = command.json(*options)
        THREE.check(result, ANIMALS)
        assert result["score_columns"] == [prefix + name for name in ANIMALS]


def test_two_models_in_one_file_need_choosing(command):
    THREE.save(lambda z: named(z / 2 + 1, "old_{}") | named(z, "new_{}"), ANIMALS)
    assert "--scores" in command.refusal()
    THREE.check(command.json("--scores", "new_*"), ANIMALS)
    TWO.save(lambda z: {"score_a": margin(z), "score_b": margin(z) + RNG.normal(size=len(z))})
    assert "--scores" in command.refusal()
    TWO.check(command.json("--scores", "score_a"), ["0", "1"])


@pytest.mark.parametrize(
    ("pattern", "first_column", "first_label"),
    [
        ("LABEL_{}", 0, 0),
        ("LABEL_{}", 0, 1),
        ("V{}", 1, 0),
        ("p{}", 1, 1),
        ("class {} logit", 0, 0),
    ],
)
def test_numbered_columns_may_be_sorted_as_text(command, pattern, first_column, first_label):
    names = [pattern.format(k + first_column) for k in range(12)]
    labels = np.arange(12) + first_label
    TWELVE.save(lambda z: dict(sorted(named(z, names=names).items())), labels)
    TWELVE.check(command.json(), names)


def test_features_beside_the_scores(command):
    def columns(z):
        features = RNG.normal(size=(len(z), 5)) + z[:, :1]
        return named(features, "x{}", range(5)) | named(z, "logit_{}", range(z.shape[1]))

    for model in (TWO, THREE):
        model.save(columns)
        model.check(command.json(), [f"logit_{k}" for k in range(len(model.weights))])


@pytest.mark.parametrize("labels", [[1, 2, 3], [3, 5, 8], ANIMALS])
def test_nameless_scores_take_the_labels_names(command, labels):
    THREE.save(lambda z: z, labels)
    THREE.check(command.json(), list(map(str, labels)))


def test_columns_in_another_order_than_index_labels_stop(command):
    THREE.save(lambda z: dict(sorted(named(z).items())))
    assert "do not fit the labels" in command.refusal()
    THREE.check(command.json("--scores", *ANIMALS), ANIMALS)
    THREE.check(command.json("--classes", "2", "0", "1"), ["0", "1", "2"])


@pytest.mark.parametrize("classes", [12, 150])
def test_two_swapped_or_many_shuffled_columns_stop(command, classes):
    model, names = Model(classes, 1200), [f"c{chr(0x4E00 + k)}" for k in range(classes)]
    order = [1, 0, *range(2, 12)] if classes == 12 else RNG.permutation(classes)
    model.save(lambda z: named(z[:, order].round(3), names=np.array(names)[order]))
    assert "do not fit the labels" in command.refusal()


def test_classes_names_the_scores(command):
    for labels in (None, ANIMALS):
        THREE.save(lambda z: named(z, "logit_{}", range(3)), labels)
        THREE.check(command.json("--classes", *ANIMALS), ANIMALS)
    THREE.save(lambda z: RNG.normal(size=z.shape), ANIMALS)
    assert "--classes" in command.refusal()


@pytest.mark.parametrize(
    ("column", "labels", "classes"),
    [
        ("score", ["no", "yes"], None),
        ("score", ["No", "Yes"], None),
        ("y_pred", [False, True], ["False", "True"]),
        ("decision_function", [-1.0, 1.0], ["-1", "1"]),
        ("logit", [1, 2], ["1", "2"]),
        ("logit_spam", ["ham", "spam"], None),
        ("score", ["malignant", "benign"], None),
        ("p0", [1, 0], ["1", "0"]),
        ("fraud", [0, 1], ["not fraud", "fraud"]),
    ],
)
def test_one_score(command, column, labels, classes):
    TWO.save(lambda z: {column: margin(z), "amount": RNG.lognormal(4, 1, len(z))}, labels)
    TWO.check(command.json(), classes or labels)


def test_two_scores_with_true_and_false(command):
    TWO.save(lambda z: named(z, names=["NEGATIVE", "POSITIVE"]), [False, True])
    TWO.check(command.json(), ["NEGATIVE", "POSITIVE"])


def test_an_accountants_negative_is_no_list(command):
    TWO.save(lambda z: {"score": [f"({-x})" if x < 0 else str(x) for x in margin(z) + 2]})
    assert "which is not a number" in command.refusal()


def test_one_score_that_runs_backwards_or_is_a_confidence_stops(command):
    TWO.save(lambda z: {"score": margin(z)}, ["yes", "no"])
    assert "--classes" in command.refusal()
    TWO.check(command.json("--classes", "yes", "no"), ["yes", "no"])
    TWO.save(lambda z: {"score": expit(abs(margin(z)))})
    assert "top_k=None" in command.refusal(*PROBABILITIES)


def test_a_file_without_scores_stops(command):
    TWO.save(lambda z: {"age": EXTRAS["age"](z)})
    assert "'age' does not look like a score" in command.refusal()


def test_the_label_column(command):
    THREE.save(named, ANIMALS, "species")
    assert "--label" in command.refusal()
    THREE.check(command.json("--label", "Species"), ANIMALS)
    THREE.save(lambda z: named(z) | {"label": np.array(ANIMALS)[z.argmax(1)]}, ANIMALS, "y_true")
    assert "--label" in command.refusal()
    THREE.check(command.json("--label", "y_true"), ANIMALS)


@pytest.mark.parametrize("option", ["--label", "--target-label", "--id", "--scores"])
def test_an_unknown_name_is_an_error(command, option):
    message = command.refusal(option, "wolf")
    assert f"has no column 'wolf' for {option}" in message


def test_the_target_may_head_its_scores_differently(command):
    THREE.save(lambda z: named(z, "logit_{}"), ANIMALS)
    for table in (named(THREE.logits[1][:, ::-1], names=ANIMALS[::-1]), THREE.logits[1]):
        pd.DataFrame(table).to_csv("target.csv", index=False)
        THREE.check(command.json(), ANIMALS)
    pd.DataFrame(named(THREE.logits[1], names="abc")).to_csv("target.csv", index=False)
    assert "has no scores for 'logit_dog'" in command.refusal()


def test_a_class_that_first_appears_at_the_end(command):
    model = Model(3, rows=18_000)
    model.save(lambda z: named(z.round(5)) | {"age": EXTRAS["age"](z)}, ANIMALS)
    model.check(command.json(), ANIMALS)


def test_train_prior_by_name(command):
    THREE.save(lambda z: named(z, "logit_{}"), ANIMALS)
    result = command.json("--train-prior", "cat=1", "Sea bird=3", "dog=6")
    assert result["source_prior"] == pytest.approx([0.6, 0.3, 0.1])
    assert "'wolf'" in command.refusal("--train-prior", "cat=1", "wolf=3", "dog=6")
    assert "must name each of" in command.refusal("--train-prior", "cat=1", "dog=6")
    assert "or of none" in command.refusal("--train-prior", "cat=1", "3", "6")


@pytest.mark.parametrize("labels", [ANIMALS, [0, 1, 2]])
def test_a_few_target_labels_are_read_only_when_asked_for(command, labels):
    THREE.save(named, labels)
    few = np.where(np.arange(500) % 5 == 0, THREE.truth, -1)
    cells = [None if k < 0 else labels[k] for k in few]
    pd.read_csv("target.csv").assign(label=cells).to_csv("target.csv", index=False)
    for options, given in (((), None), (("--target-label", "label"), few)):
        arrays = THREE.logits[0], THREE.labels, THREE.logits[1]
        expected = ls.estimate(*arrays, method="mlls", target_labels=given).target_prior.tolist()
        result = command.json("--method", "mlls", *options)
        assert result["target_prior"] == pytest.approx(expected, abs=1e-5)
