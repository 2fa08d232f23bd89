"""Reads the labels of image samples: class folders, YOLO text files or a COCO JSON file."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from surgery.errors import SurgeryError, brief, listing, shown
from surgery.graph.constants import Array

_LARGEST = 2**30  # bytes of a COCO file. That of its 118,000 training images has half as many
_SLACK = 0.05  # by which a YOLO coordinate may lie outside its image


@dataclass(frozen=True)
class Label:
    """An image's class, or its objects. Coordinates are in the pixels of the model's input."""

    category: int | None = None
    corners: Array | None = None
    classes: Array | None = None
    crowds: Array | None = None
    points: Array | None = None  # for each object and keypoint: x, y, and whether it is labelled
    outlines: Sequence[Sequence[Array]] = ()  # for each object, its polygons


@dataclass(frozen=True)
class Classes:
    """What a model can tell apart."""

    count: int
    names: Sequence[str] = ()
    in_boxes: bool = False  # it finds objects, and does not classify whole images
    points: int = 0  # the keypoints of each object


class _Object(NamedTuple):
    """Its coordinates are shares of the image's width and height."""

    category: int
    box: Array  # two corners
    points: Array
    outlines: Sequence[Array] = ()
    crowd: bool = False


# For an image's file, the function from points as shares of its width and height to the pixels of the input.
Placer = Callable[[Path], Callable[[Array], Array]]
Labeller = Callable[[Path], Label | None]


class NoLabelsError(Exception):
    """What was found beside the images does not fit the model. The user did not name it, so the run goes on."""


def labeller(files: Sequence[Path], root: Path, given: Path | None, classes: Classes, place: Placer) -> Labeller | None:
    """Returns a reader for the `given` labels, or for those that lie where each format usually has them."""
    if given is not None and not given.exists():
        raise SurgeryError(
            f"The labels {shown(given)} do not exist. Name a COCO .json, or a folder of YOLO .txt files."
        )
    if not classes.in_boxes:
        if given is not None:
            raise SurgeryError(
                "'labels' is for a detector. For a classifier, put the images in a folder for each class."
            )
        return _by_folder(files, root, classes)
    if given is not None and not given.is_dir():
        return _from_coco(given, files, classes, place)
    texts = {file: next((each for each in _text_files(file, root, given) if each.is_file()), None) for file in files}
    if any(texts.values()):  # YOLO has no file for an image with no objects
        return lambda file: _placed(file, place, _from_yolo(texts[file], classes), classes)
    if given is not None:
        raise SurgeryError(f"{shown(given)} has no .txt file that is named like an image, such as {files[0].stem}.txt.")
    return None


def _by_folder(files: Sequence[Path], root: Path, classes: Classes) -> Labeller | None:
    folders = {file: file.relative_to(root).parts[0] for file in files if file != root and file.parent != root}
    names = sorted(set(folders.values()))
    if len(folders) < len(files) or len(names) < 2:
        return None
    if set(names) <= set(classes.names):
        index = {name: classes.names.index(name) for name in names}
    elif all(name.isdecimal() and int(name) < classes.count for name in names):
        index = {name: int(name) for name in names}
    elif len(names) == classes.count:
        index = {name: number for number, name in enumerate(names)}  # as PyTorch's ImageFolder numbers them
    else:
        raise NoLabelsError(
            f"The images are in {len(names)} folders and the model has {classes.count} classes, so the folders are "
            "not taken as labels. To use them, name each by the number of its class."
        )
    return lambda file: Label(index[folders[file]])


def _text_files(image: Path, root: Path, given: Path | None) -> list[Path]:
    name = image.with_suffix(".txt")
    if given is not None:
        return [given / name.relative_to(root if root != image else image.parent), given / name.name]
    if "images" not in (parts := name.parts):
        return [name]
    last = len(parts) - 1 - parts[::-1].index("images")
    return [Path(*parts[:last], "labels", *parts[last + 1 :]), name]


def _from_yolo(text: Path | None, classes: Classes) -> list[_Object]:
    if text is None:
        return []
    name, lines = shown(text), enumerate(_read(text).splitlines(), start=1)
    return [_yolo_object(line, f"Line {number} of {name}", classes) for number, line in lines if line.strip()]


def _yolo_object(line: str, where: str, classes: Classes) -> _Object:
    try:
        category, *values = map(float, line.split())
    except ValueError:
        raise SurgeryError(f"{where} is not numbers. Write 'class x y width height', with decimal points.") from None
    row, points = np.array(values), np.zeros((classes.points, 3))
    per_point = (len(row) - 4) / (classes.points or math.inf)
    is_polygon = len(row) >= 6 and len(row) % 2 == 0 and not classes.points
    if not category.is_integer() or not 0 <= category < classes.count:
        raise SurgeryError(f"{where} has class {category:g}, and the model's are 0 to {classes.count - 1}. Correct it.")
    if not (len(row) == 4 or per_point in (2, 3) or is_polygon):
        raise SurgeryError(f"{where} has {len(row) + 1} numbers. Write 'class x y width height'.")
    if not (np.isfinite(row).all() and (np.abs(row[:4] - 0.5) <= 0.5 + _SLACK).all()):
        raise SurgeryError(f"{where} is outside the image. Give coordinates as shares of its size, from 0 to 1.")
    if is_polygon:
        outline = row.reshape(-1, 2)
        return _Object(int(category), np.array([outline.min(0), outline.max(0)]), points, [outline])
    if per_point:
        points = row[4:].reshape(classes.points, -1)
        points = points if per_point == 3 else np.column_stack([points, points.any(1)])
    return _Object(int(category), np.array([row[:2] - row[2:4] / 2, row[:2] + row[2:4] / 2]), points)


def _from_coco(path: Path, files: Sequence[Path], classes: Classes, place: Placer) -> Labeller:
    if path.stat().st_size > _LARGEST:
        raise SurgeryError(f"{shown(path)} is larger than the limit of 1 GiB. Give the labels of fewer images.")
    try:
        document = json.loads(_read(path))
        index = _class_indices(document["categories"], classes, path)
        objects, by_name = defaultdict(list), defaultdict(list)
        for each in document["annotations"]:
            objects[each["image_id"]].append(each)
        for each in document["images"]:
            parts = PureWindowsPath(each["file_name"]).parts  # it takes either slash
            by_name[parts[-1]].append((parts, each))
        labels = {}
        for file in files:
            alike = by_name[file.name]
            for _, image in alike if len(alike) == 1 else (x for x in alike if file.parts[-len(x[0]) :] == x[0]):
                known = (each for each in objects[image["id"]] if each["category_id"] in index)
                labels[file] = [_coco_object(each, image, index[each["category_id"]], classes) for each in known]
    except (ValueError, KeyError, TypeError, AttributeError, IndexError, ZeroDivisionError, RecursionError) as problem:
        why = f"it lacks the key {problem}" if isinstance(problem, KeyError) else brief(problem)
        raise SurgeryError(
            f"{shown(path)} is not a COCO file of boxes: {why}. Export the labels as COCO JSON."
        ) from None
    if not labels:
        raise SurgeryError(f"{shown(path)} names none of the images, such as {files[0].name}. Give the file of these.")
    return lambda file: _placed(file, place, labels[file], classes) if file in labels else None


def _class_indices(categories: Sequence[Any], classes: Classes, path: Path) -> dict[Any, int]:
    names = {each["id"]: each.get("name") for each in categories}
    if shared := {key: classes.names.index(name) for key, name in names.items() if name in classes.names}:
        return shared
    if len(names) == classes.count:
        return {key: number for number, key in enumerate(sorted(names))}
    if all(0 <= key < classes.count for key in names):
        return {key: key for key in names}
    raise SurgeryError(
        f"{shown(path)} has the categories {listing(map(str, names), 5)}, and the model's classes are 0 to "
        f"{classes.count - 1}. List one category for each class, in the model's order."
    )


def _coco_object(annotation: Any, image: Any, category: int, classes: Classes) -> _Object:
    shares, polygons = (1 / image["width"], 1 / image["height"]), annotation.get("segmentation")
    points = (annotation.get("keypoints") if classes.points else None) or [0] * 3 * classes.points
    return _Object(
        category,
        np.array(annotation["bbox"], float).reshape(2, 2).cumsum(0) * shares,
        np.array(points, float).reshape(classes.points, 3) * (*shares, 1),
        [np.array(each, float).reshape(-1, 2) * shares for each in polygons] if isinstance(polygons, list) else (),
        bool(annotation.get("iscrowd")),
    )


def _placed(image: Path, place: Placer, objects: Sequence[_Object], classes: Classes) -> Label:
    moved = place(image)
    corners = moved(np.array([each.box for each in objects]).reshape(-1, 2, 2)).reshape(-1, 4)
    kept = np.flatnonzero((corners[:, 2:] > corners[:, :2]).all(1))  # a crop may cut an object away
    seen = [objects[index] for index in kept.tolist()]
    points = np.array([each.points for each in seen]).reshape(len(seen), classes.points, 3)
    return Label(
        corners=corners[kept],
        classes=np.array([each.category for each in seen], int),
        crowds=np.array([each.crowd for each in seen], bool),
        points=np.concatenate([moved(points[..., :2]), points[..., 2:] > 0], -1) if classes.points else None,
        outlines=[list(map(moved, each.outlines)) for each in seen],
    )


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as problem:
        raise SurgeryError(f"Cannot read the labels {shown(path)}: {brief(problem)}. Save the file as UTF-8.") from None
