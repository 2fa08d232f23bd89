"""The NMS plugins in plain NumPy, one candidate at a time, as their kernels work. No product code is used."""

import numpy as np


def in_order(box):
    return np.concatenate([np.minimum(box[:2], box[2:]), np.maximum(box[:2], box[2:])])


def iou(first, second, pixel=0):
    low, high = np.maximum(first[:2], second[:2]), np.minimum(first[2:], second[2:])
    shared = (np.zeros(2) if (high < low).any() else high - low) + pixel
    if shared.min() <= 0:
        return 0
    return shared.prod() / (sum((box[2:] - box[:2] + pixel).prod() for box in (first, second)) - shared.prod())


def ranked(scores, passes, background):
    """Returns the (box, class) pairs that pass, the best first."""
    pairs = [(n, c) for c, n in np.argwhere(passes.T).tolist() if c != background]
    return sorted(pairs, key=lambda pair: -scores[pair])


def greedy(pairs, suppresses, most):
    kept = []
    for pair in pairs:
        if len(kept) < most and not any(suppresses(other, pair) for other in kept):
            kept.append(pair)
    return kept


def by_class(boxes, scores):
    """Returns FP32 boxes for every class, and scores of rank 3."""
    scores = scores.reshape(scores.shape[:3]).astype(np.float32)
    return np.broadcast_to(boxes.reshape(*scores.shape[:2], -1, 4), (*scores.shape, 4)).astype(np.float32), scores


def decoded(boxes, anchors, centered):
    if anchors is not None:
        anchors = anchors[:, :, None].astype(np.float32)
        if not centered:
            return np.apply_along_axis(in_order, -1, boxes) + np.apply_along_axis(in_order, -1, anchors)
        origin, scale = anchors[..., :2], anchors[..., 2:]
        boxes = np.concatenate([boxes[..., :2] * scale + origin, np.exp(boxes[..., 2:]) * scale], -1)
    center, reach = boxes[..., :2], boxes[..., 2:] / 2
    return np.concatenate([center - reach, center + reach], -1) if centered else boxes


def efficient_choice(boxes, scores, least, overlap, most, background=-1, agnostic=False):
    def suppresses(one, other):
        return (agnostic or one[1] == other[1]) and iou(in_order(boxes[one]), in_order(boxes[other])) >= overlap

    return greedy(ranked(scores, scores >= least, background), suppresses, most)


def batched_choice(boxes, scores, least, overlap, most, background, top_k, order=in_order, pixel=0):
    def suppresses(one, other):
        return one[1] == other[1] and iou(order(boxes[one]), order(boxes[other]), pixel) > overlap

    pairs = ranked(scores, scores > np.float32(least), background)
    best = [pair for index, pair in enumerate(pairs) if sum(c == pair[1] for _, c in pairs[:index]) < top_k]
    return greedy(best, suppresses, most)


def table(choices, boxes, scores, most, no_class):
    """Returns the counts, and the padded boxes, scores, classes and box numbers."""
    size = (len(choices), most)
    found = np.zeros((*size, 4)), np.zeros(size), np.full(size, no_class), np.full(size, -1)
    for image, kept in enumerate(choices):
        for row, (n, c) in enumerate(kept):
            for field, value in zip(found, (boxes[image, n, c], scores[image, n, c], c, n), strict=True):
                field[image, row] = value
    return np.array([[len(kept)] for kept in choices], np.int32), *found


def efficient(given, boxes, scores, anchors=None):
    dtype, least, most = boxes.dtype, given["score_threshold"], given["max_output_boxes"]
    boxes, scores = by_class(boxes, scores)
    boxes, shown = decoded(boxes, anchors, given.get("box_coding")), scores
    if given.get("score_activation"):
        least, shown = np.log(least / (1 - least)), 1 / (1 + np.exp(-scores))
    rules = dtype.type(least), given["iou_threshold"], most, given.get("background_class"), given.get("class_agnostic")
    choices = [efficient_choice(*image, *rules) for image in zip(boxes, scores, strict=True)]
    count, boxes, scores, classes, _ = table(choices, boxes, shown, most, 0)
    return [count, boxes.astype(dtype), scores.astype(dtype), classes.astype(np.int32)]


def efficient_indices(given, boxes, scores):
    most = given["max_output_boxes_per_class"]
    rules = boxes.dtype.type(given["score_threshold"]), given["iou_threshold"], most
    boxes, scores = by_class(boxes, scores)
    images = zip(decoded(boxes, None, given.get("center_point_box")), scores, strict=True)
    rows = [(index, c, n) for index, image in enumerate(images) for n, c in efficient_choice(*image, *rules)]
    return [np.array(rows + (rows[-1:] or [(-1, -1, -1)]) * (len(boxes) * most - len(rows)), np.int32)]


def batched_dynamic(given, boxes, scores):
    dtype, pixel = boxes.dtype, 1 - given.get("isNormalized", 1)
    boxes, scores = by_class(boxes, scores)
    rules = [given[name] for name in ("scoreThreshold", "iouThreshold", "keepTopK", "backgroundLabelId", "topK")]
    choices = [batched_choice(*image, *rules, pixel=pixel) for image in zip(boxes, scores, strict=True)]
    shown = boxes.clip(0, 1) if given.get("clipBoxes", 1) else boxes
    count, *fields, _ = table(choices, shown, scores, given["keepTopK"], -1)
    return [count, *(field.astype(dtype) for field in fields)]


def batched(given, boxes, scores):
    count, *fields = batched_dynamic(given, boxes, scores)
    return [count[:, 0], *fields]


def mmdeploy(given, boxes, scores):
    dtype, stride = boxes.dtype, 0 if boxes.shape[2] == 1 else boxes.shape[1]
    boxes, scores = by_class(boxes, scores)
    rules = [given[name] for name in ("score_threshold", "iou_threshold", "keep_topk", "background_label_id")]
    top_k = given["topk"] if given["topk"] > 0 else np.inf
    choices = [batched_choice(*image, *rules, top_k, order=np.asarray) for image in zip(boxes, scores, strict=True)]
    shown = boxes.clip(0, 1) if given.get("clip_boxes", 1) else boxes
    _, boxes, scores, classes, numbers = table(choices, shown, scores, given["keep_topk"], -1)
    results = [np.concatenate([boxes, scores[..., None]], -1).astype(dtype), classes.astype(np.int32)]
    indices = np.where(classes < 0, -1, classes * stride + numbers).astype(np.int32)
    return [*results, indices] if given.get("return_index") else results


PLUGINS = {
    "EfficientNMS_TRT": efficient,
    "EfficientNMS_ONNX_TRT": efficient_indices,
    "BatchedNMS_TRT": batched,
    "BatchedNMSDynamic_TRT": batched_dynamic,
    "TRTBatchedNMS": mmdeploy,
}
