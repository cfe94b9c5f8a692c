import io

import numpy as np
import pytest
import torch

import labelshift_torch as ls
from labelshift_torch.plots import new_figure, save_figure

AWKWARD = ["$\\frac{$ to $5", "_hidden", "a\nvery long name " * 5]


def estimated(classes, names=None):
    rng = np.random.default_rng(0)
    labels = np.arange(classes * 10) % classes
    target = rng.choice(classes, classes * 10, p=rng.dirichlet(np.ones(classes)))
    logits = [5 * np.eye(classes)[y] + rng.normal(size=(len(y), classes)) for y in (labels, target)]
    return ls.estimate(logits[0], labels, logits[1], method="bbse", class_names=names)


@pytest.fixture
def ax():
    return new_figure().subplots()


def render(ax):
    ax.figure.savefig(io.BytesIO(), format="png")


def test_mix_shows_both_mixes_the_intervals_and_the_truth(ax):
    found = estimated(3)
    assert ls.plot_mix(found, true_prior=[2, 1, 1], ax=ax) is ax
    heights = [bar.get_height() for bar in ax.patches]
    assert heights == pytest.approx(found.source_prior.tolist() + found.target_prior.tolist())
    ends = np.array(ax.collections[0].get_segments())[:, :, 1]
    assert ends == pytest.approx(torch.stack(found.interval(0.9), 1).numpy())
    assert ax.lines[0].get_ydata() == pytest.approx([0.5, 0.25, 0.25])


def test_class_names_stay_text():
    found = estimated(3, AWKWARD)
    axes = new_figure(12).subplots(1, 3)
    ls.plot_mix(found, ax=axes[0])
    ls.plot_confusion(found, ax=axes[1])
    ls.plot_weights([found.weights] * 2, AWKWARD, ax=axes[2])
    render(axes[0])  # broken mathtext would raise here
    assert "_hidden" in [text.get_text() for text in axes[2].get_legend().get_texts()]


def test_confusion_rows_are_true_classes(ax):
    logits = 50 * torch.eye(2)[[0, 0, 0, 1, 1]]
    ls.plot_confusion(ls.estimate(logits, [0, 0, 1, 1, 1], logits, method="bbse"), ax=ax)
    assert np.asarray(ax.images[0].get_array()) == pytest.approx(np.array([[1, 0], [1 / 3, 2 / 3]]))


def test_a_thousand_classes_need_few_marks():
    found = estimated(1000)
    mix, weights, confusion = new_figure(15).subplots(1, 3)
    ls.plot_mix(found, ax=mix, level=None)
    ls.plot_weights(torch.stack([torch.ones(1000), found.weights]), ax=weights)
    ls.plot_confusion(found, ax=confusion)
    render(mix)
    assert mix.lines[1].get_ydata() == pytest.approx(sorted(found.target_prior.tolist())[::-1])
    legend = [text.get_text() for text in weights.get_legend().get_texts()]
    assert len(legend) == 11
    assert str(int(found.weights.argmax())) in legend
    cells = confusion.images[0].get_array()
    assert cells.shape == (125, 125)
    assert cells.max() == pytest.approx(float((found.confusion / found.confusion.sum(0)).max()))
    assert all(len(each.get_xticks()) < 15 for each in (mix, confusion))


def test_without_axes_a_pyplot_figure_is_made_and_can_be_saved(tmp_path):
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    ax = ls.plot_weights([[1.0, 1.0], [0.5, 1.5]])
    assert ax is pyplot.gca()
    save_figure(ax.figure, tmp_path / "weights.svg")
    pyplot.close(ax.figure)
    assert [path.name for path in tmp_path.iterdir()] == ["weights.svg"]


def test_bad_input_is_named(ax):
    with pytest.raises(ValueError, match="history must have shape"):
        ls.plot_weights(torch.zeros(0, 0), ax=ax)
    with pytest.raises(ValueError, match="2 names for 3 classes"):
        ls.plot_weights([[1, 1, 1]], ["a", "b"], ax=ax)
    with pytest.raises(ValueError, match="true_prior"):
        ls.plot_mix(estimated(3), [0.5, 0.5], ax=ax)
