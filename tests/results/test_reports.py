import re
from html.parser import HTMLParser

import numpy as np
import pytest

import labelshift_torch as ls

from ..synthetic import shifted


def opening(found):
    return " ".join(found.report().split("\n\n")[0].split())


def test_the_report_opens_with_what_changed_and_what_to_do():
    val, labels, target, truth = shifted([0.95, 0.05], 6000, separation=1.5)
    found = ls.estimate(val, labels, target, class_names=["well", "ill"])
    said = re.fullmatch(
        r"The class mix changed: ill fell from 50% to \d\.\d%\. Correct the predictions: accuracy "
        r"should rise by (.*) points, from .*, though the recall of ill falls from .*\.",
        opening(found),
    )
    right = [(np.asarray(z).argmax(1) == truth).mean() for z in (target, found.correct(target))]
    assert float(said[1]) == pytest.approx(100 * (right[1] - right[0]), abs=1.5)
    same = ls.estimate(*shifted([0.5, 0.5], 6000).arrays)
    assert re.fullmatch(r"The target shows no sign .*\. Keep the predictions .*\.", opening(same))


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text.append(data)


@pytest.mark.parametrize("classes", [2, 30])
def test_the_page_is_self_contained_and_names_stay_text(classes, tmp_path):
    names = [f"<script>{k}&amp;\"'é" for k in range(classes)]
    mix = np.arange(1, classes + 1) / np.arange(1, classes + 1).sum()
    groups = ["<img src=x onerror=y>", "</td>"] * 750
    found = ls.estimate(*shifted(mix, separation=3).arrays, class_names=names, groups=groups)
    found.to_html(tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text(encoding="utf-8")
    page = Page(text)
    assert found._repr_html_() in text
    assert not page.tags & {"script", "img", "link"}
    assert page.attributes <= {"class", "style", "lang", "charset", "name", "content"}
    assert {*names, *groups, opening(found)} <= set(page.text)


def test_the_frame_holds_the_table():
    found = ls.estimate(*shifted().arrays, class_names=list("cab"))
    frame = found.to_frame(0.8)
    assert frame.index.tolist() == list("cab")
    assert frame["weight"].tolist() == found.weights.tolist()
    assert frame["target_high"].tolist() == found.interval(0.8)[1].tolist()


@pytest.mark.parametrize("seed", range(3))
def test_shuffled_labels_are_named_as_the_likely_cause(seed):
    val, labels, target = shifted().arrays
    report = ls.estimate(val, np.random.default_rng(seed).permutation(labels), target).report()
    assert "labels line up with their rows" in " ".join(report.split())
    assert "line up" not in ls.estimate(val, labels, target).report()
