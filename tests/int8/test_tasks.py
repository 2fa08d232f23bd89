"""Each task's recognition and measures, on outputs that are made up so that the right figure is known."""

import numpy as np
import pytest
from scipy import stats

from surgery import SurgeryError
from surgery.data.labels import Label
from surgery.verify.tasks.base import Signature
from surgery.verify.tasks.recognition import recognize
from surgery.verify.tasks.scores import softmax
from surgery.verify.tasks.scoring import Scoreboard
from surgery.verify.tasks.uncertainty import jackknife, wilson
from tests.models import f32, noise

SIZE, CELLS = (64, 96), 8 * 12 + 4 * 6 + 2 * 3
BOX, CORNERS = [20, 28, 16, 24], [12, 16, 28, 40]


def task_for(*samples, declared="auto", size=SIZE, **metadata):
    return recognize(Signature(size, metadata, (), samples), declared)


def scored(task, expected, actual, labels=()):
    board = Scoreboard(task)
    for index, pair in enumerate(zip(expected, actual, strict=True)):
        board.add(index, {}, *pair, labels[index : index + 1])
    return board.result()


def logits(category, classes=20):
    return {"y": f32(np.eye(classes)[[category]] * 6) + noise(1, classes, seed=category) / 4}


def rows(count, *row):
    found = np.zeros((1, count, len(row)), np.float32)
    found[..., :4], found[0, 5] = (40, 40, 30, 30), row
    return found


def logit(share):
    return np.log(share / (1 - share))


def by_anchor(flat):
    found = {f"p{s}": np.full((1, 3, 64 // s, 96 // s, 7), -9, np.float32) for s in (8, 16, 32)}
    found["p8"][0, 1, 3, 2] = 0, 0, 0, logit(np.sqrt(24 / 30) / 2), 9, -9, logit(0.9)  # its anchor is 16 by 30
    return {k: np.moveaxis(v, -1, 2).reshape(1, 21, *v.shape[2:4]) for k, v in found.items()} if flat else found


def from_cells():
    found = np.zeros((1, CELLS, 7), np.float32) - f32([0.1] + [0] * 6)
    found[0, 3 * 12 + 2] = 0.5, 0.5, np.log(2), np.log(3), 1, 0, 0.9
    return found


def by_stride():
    parts = zip((8, 16, 32), np.split(from_cells(), [96, 120], 1), strict=True)
    columns = {"bbox": slice(4), "obj": slice(4, 5), "cls": slice(5, 7)}
    return {f"{k}_{s}": part[..., at] ** (1 + (k == "cls")) for s, part in parts for k, at in columns.items()}


def one_grid():
    found = np.zeros((1, 7, 8, 12), np.float32) + f32([0] * 5 + [0.5, 0.5])[:, None, None]
    found[0, :, 3, 2] = 0.81, np.arctanh(0.5), np.arctanh(0.5), logit(16 / 96), logit(24 / 64), 0, 1
    return found


def with_background():
    found = np.tile(f32([-9, -9, 0]), (1, 50, 1))
    found[0, 5] = -20, np.log(9), 0
    return found + 3


HEADS = {
    "YOLOv8": {"y": rows(CELLS, *BOX, 0, 0.9).swapaxes(1, 2)},
    "YOLOv5": {"y": rows(3 * CELLS, *BOX, 1, 0, 0.9)},
    "YOLOv5, cut": by_anchor(flat=False),
    "YOLOv5, cut at its convolutions": by_anchor(flat=True),
    "YOLOX": {"y": from_cells()},
    "YuNet": by_stride(),
    "FastestDet": {"y": one_grid()},
    "end to end": {"y": np.tile(f32([*CORNERS, 0.9, 1]), (1, 9, 1))},
    "boxes and scores": {"boxes": np.tile(f32(CORNERS), (1, 50, 1)), "scores": rows(50, *BOX, 0, 0.9)[..., 4:]},
    "after NMS": {"boxes": f32([CORNERS]), "labels": np.array([1]), "scores": f32([0.9])},
    "DETR": {"logits": with_background(), "pred_boxes": np.tile(f32(BOX) / [96, 64, 96, 64], (1, 50, 1))},
}


@pytest.mark.parametrize("name", HEADS)
def test_a_usual_head_is_decoded_with_no_flag(name):
    task = task_for(HEADS[name])
    (found,) = task.predictions(HEADS[name])
    sure = found.boxes[found.boxes.scores > 0.25]
    assert (sure.classes.tolist(), sure.scores[0]) == ([1], pytest.approx(0.9, abs=0.01))
    assert sure.corners[0] == pytest.approx(CORNERS, abs=0.01)
    importance = task.importance(HEADS[name])
    assert all(np.isfinite(each).all() for each in importance.values())
    assert any(each.any() for each in importance.values())


def test_ap_counts_the_ious_that_a_box_reaches():
    original, moved = ({"y": rows(CELLS, 20 + by, *BOX[1:], 0, 0.9).swapaxes(1, 2)} for by in (0, 2))  # an IoU of 0.78
    other = {"y": rows(CELLS, *BOX, 0.9, 0).swapaxes(1, 2)}
    figures = [scored(task_for(original), [original] * 3, [each] * 3).measures[0] for each in (original, moved, other)]
    assert [each.value for each in figures] == pytest.approx([100, 60, 0])
    assert figures[0].low == pytest.approx(100 * wilson(1, 3)[0])


def test_labels_give_the_map_of_both_models():
    original, moved = ({"y": rows(CELLS, 20 + by, *BOX[1:], 0, 0.9).swapaxes(1, 2)} for by in (0, 2))
    label = Label(None, f32([CORNERS, [60, 10, 80, 30]]), np.array([1, 0]), np.zeros(2, bool))
    found = scored(task_for(original), [original] * 2, [moved] * 2, [label, None])
    assert (found.labelled, found.of_fp32[0].value, found.of_int8[0].value) == (1, pytest.approx(50), pytest.approx(30))


def test_a_pose_head_gives_the_distance_of_its_visible_points():
    original, moved = (
        {"y": rows(CELLS, *BOX, 0.9, 20 + 3 * k, 20 + 4 * k, 1, 50 * k, 0, 0).swapaxes(1, 2)} for k in (0, 1)
    )
    for declared, order in (("auto", [100, 5]), ("keypoints", [5, 100])):
        task = task_for(original, declared=declared, task="pose", kpt_shape="[2, 3]")
        assert [each.value for each in scored(task, [original], [moved]).measures] == pytest.approx(order)


def test_a_segmentation_head_gives_the_iou_of_its_masks():
    prototypes = np.ones((1, 2, 16, 24), np.float32)
    prototypes[0, 1, :7] = -1  # the box covers rows 4 to 9
    original, halved = ({"y": rows(CELLS, *BOX, 0.9, 1 - k, k).swapaxes(1, 2), "p": prototypes} for k in (0, 1))
    assert [m.value for m in scored(task_for(original), [original], [halved]).measures] == pytest.approx([100, 50])
    lower_half = f32([[12, 28], [28, 28], [28, 40], [12, 40]])
    label = Label(None, f32([CORNERS]), np.array([0]), outlines=[[lower_half]])
    found = scored(task_for(original), [original], [halved], [label])
    assert (found.of_fp32[1].value, found.of_int8[1].value) == (50, 100)


def test_top1_agreement_and_accuracy():
    original = [logits(category) for category in range(8)]
    found = scored(task_for(*original), original, [*original[:6], logits(9), logits(0)], [Label(0)] * 8)
    assert (found.measures[0].value, found.of_fp32[0].value, found.of_int8[0].value) == (75, 12.5, 25)
    assert {each.sample for each in found.worst[:2]} == {6, 7}


def line(*path):
    return {"y": softmax(f32(np.eye(12)[[list(path)]] * 9))}


def test_lines_are_compared_after_ctcs_merging_and_without_spaces():
    task = task_for(line(0, 1, 1, 0, 2, 0), size=(8, 48), character="\n".join("abcdefghij"))
    others = line(1, 0, 0, 2, 2, 0), line(0, 1, 11, 0, 2, 0), line(1, 0, 1, 0, 2, 0), line(0, 1, 1, 0, 3, 0)
    found = scored(task, [line(0, 1, 1, 0, 2, 0)] * 4, others)
    assert (found.measures[0].value, task.spelled(found.worst[0].int8)) == (50, "ac")


def regions(edge):
    return np.broadcast_to(np.arange(96) >= edge, SIZE).astype(int)


SEGMENTATIONS = {
    "mask": (lambda edge: f32(regions(edge))[None, None], 50),
    "logits": (lambda edge: f32(np.eye(6)[regions(edge)] * 5).transpose(2, 0, 1)[None], (50 + 200 / 3) / 2),
    "channels last": (lambda edge: f32(np.eye(3)[regions(edge)])[None], (50 + 200 / 3) / 2),
    "class map": (lambda edge: regions(edge)[None], (50 + 200 / 3) / 2),
}


@pytest.mark.parametrize("name", SEGMENTATIONS)
def test_iou(name):
    output, expected = SEGMENTATIONS[name]
    original, other = {"y": output(48)}, {"y": output(72)}
    assert scored(task_for(original), [original], [other]).measures[0].value == pytest.approx(expected)


def heatmap(row, column):
    found = np.zeros((1, 1, 16, 24), np.float32)
    found[0, 0, row, column] = 1
    return found


@pytest.mark.parametrize(
    ("original", "other", "pixels"),
    [
        (heatmap(2, 2), heatmap(5, 6), 20),
        (f32([[10, 10, 30, 30]]), f32([[13, 14, 30, 30]]), 2.5),
        (f32([[[0.5, 0.5]]]), f32([[[0.75, 0.5]]]), 24),
    ],
)
def test_keypoints_are_measured_in_the_inputs_pixels(original, other, pixels):
    task = task_for({"y": original}, declared="keypoints")
    assert scored(task, [{"y": original}], [{"y": other}]).measures[0].value == pytest.approx(pixels)


UNKNOWN = {
    "an embedding": lambda seed: noise(1, 128, seed=seed) / 11,
    "pooled features": lambda seed: np.abs(noise(1, 128, seed=seed)) * 3,
    "landmarks": lambda seed: 50 + noise(1, 136, seed=seed) * 10,
    "one box": lambda seed: noise(1, 4, seed=seed) * 5,
    "a picture": lambda seed: np.random.RandomState(seed).rand(1, 3, *SIZE).astype(np.float32),
    "a grey picture": lambda seed: np.random.RandomState(seed).rand(1, 1, *SIZE).astype(np.float32),
    "depth": lambda seed: np.abs(noise(1, 1, *SIZE, seed=seed)) * 20,
    "features": lambda seed: noise(1, 32, *SIZE, seed=seed),
    "tokens": lambda seed: noise(1, CELLS, 64, seed=seed),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_no_task_is_assumed_for(name):
    assert task_for(*({"y": UNKNOWN[name](seed)} for seed in range(8))) is None


@pytest.mark.parametrize("declared", ["detection", "segmentation", "text"])
def test_a_task_that_does_not_fit_names_the_outputs(declared):
    with pytest.raises(SurgeryError, match=rf"The task {declared} needs .* 'y' \(1x20\)"):
        task_for(logits(0), declared=declared)


@pytest.mark.parametrize(("successes", "trials"), [(16, 16), (0, 5), (170, 200)])
def test_wilsons_interval_is_scipys(successes, trials):
    expected = stats.binomtest(successes, trials).proportion_ci(method="wilson")
    assert wilson(successes / trials, trials) == pytest.approx(tuple(expected), abs=1e-4)


@pytest.mark.parametrize("items", [2, 3, 5, 16])
def test_the_jackknife_of_a_mean_is_students_interval(items):
    values = np.random.RandomState(0).randn(items)
    mean, low, high = jackknife(lambda kept: values[kept].mean(), items)
    assert (high - mean, mean - low) == pytest.approx([stats.t.ppf(0.975, items - 1) * stats.sem(values)] * 2, rel=0.02)
