"""Streams the user's samples from files or from a Python loader. The stream can be read more than once."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from surgery.data.declaration import Data, Preprocessing, declared
from surgery.data.folders import IMAGES, sample_files
from surgery.data.labels import Classes, Label, NoLabelsError, labeller
from surgery.data.samples import Feeds, Input, read_samples, samples_in
from surgery.errors import SurgeryError, listing
from surgery.graph.constants import Array
from surgery.graph.scratch import DiskList
from surgery.usercode import blamed_on, find_code

Loader: TypeAlias = Callable[[], Iterable[Any]] | Iterable[Any]
_SCRIPT = re.compile(r"(.*\.py)(?::(\w+))?", re.DOTALL)
_DEFAULT_FUNCTION = "load_data"  # as in Polygraphy


def is_loader(given: object) -> bool:
    """Returns whether a `data` argument is a Python loader, as opposed to a path or a `data` section."""
    return (callable(given) or isinstance(given, Iterable)) and not isinstance(given, (str, bytes, Mapping, Data))


class Dataset:
    """A source of samples, which are read lazily. Images that declare no preprocessing use that of `like`."""

    def __init__(self, source: str | Data | Loader, like: str | Preprocessing | None = None) -> None:
        self.files: list[Path] = []  # a run must not overwrite these
        self.notice: str | None = None  # tells the user which files of a folder are skipped
        self._loader: Loader | None = None
        self._cache: _CachedLoader | None = None
        if not isinstance(source, (str, Data)):
            self._data, self._loader = Data(path="."), source
            return
        self._data = declared(source)
        path = Path(os.path.expanduser(self._data.path)).absolute()
        if (script := _SCRIPT.fullmatch(str(path))) and not path.is_dir():
            self.files = [Path(script[1])]
            self._loader, _ = find_code(f"{script[1]}:{script[2] or _DEFAULT_FUNCTION}", path.parent, "loader")
        else:
            found = sample_files(path, images=bool(self._data.image_keys))
            self.files, self.notice = found.files, found.notice
        if isinstance(like, Preprocessing) and not self._data.image_keys:
            self.preprocess_as(like)
        if self._data.labels is not None and not self.holds_images:
            raise SurgeryError(f"The data {path} is not images, so it cannot have 'labels'. Use a metric of your own.")
        if self._data.image_keys and not self.holds_images:
            raise SurgeryError(
                f"The data {path} is not images, so its {listing(self._data.image_keys)} would do nothing. "
                "Remove the preprocessing: it applies only to images."
            )

    def preprocess_as(self, preprocessing: Preprocessing) -> None:
        if self.holds_images:
            self._data = self._data.preprocessed_as(preprocessing)

    @property
    def preprocessing(self) -> Preprocessing:
        return self._data.preprocessing

    def close(self) -> None:
        """Discards the loader's cached items, so that a later read calls the loader again."""
        if self._cache is not None:
            self._cache.close()
        self._cache = None

    def read(self, inputs: Sequence[Input], *, singly: bool = False) -> Iterator[Mapping[str, Array]]:
        """Yields the same samples on every call. `singly` splits a dynamic batch into batches of one."""
        limit = self._data.limit
        if self._loader is not None:
            return itertools.islice(self._from_loader(self._loader, inputs, singly), limit)
        if not self.holds_images:
            return itertools.islice(_non_empty(read_samples(self.files, inputs, singly=singly), self._data.path), limit)
        from surgery.data.images import read_images

        return read_images(self._images(), self._data, inputs)

    def _images(self) -> list[Path]:
        number = min(self._data.limit or len(self.files), len(self.files))
        return [self.files[i * len(self.files) // number] for i in range(number)]  # folders are often sorted by class

    def labels(self, inputs: Sequence[Input], classes: Classes | None) -> list[list[Label | None]]:
        """Returns the labels of each sample's images, or an empty list if there are none that fit these classes."""
        given = None if self._data.labels is None else Path(os.path.expanduser(self._data.labels)).absolute()
        if classes is None and given is not None:
            raise SurgeryError(
                "'labels' needs a detector, and none was recognized. Add --task detection, or remove it."
            )
        if classes is None or not self.holds_images:
            return []
        from surgery.data.images import in_the_input

        root, place = Path(os.path.expanduser(self._data.path)).absolute(), partial(in_the_input, self._data, inputs[0])
        if (label_of := labeller(self.files, root, given, classes, place)) is None:
            return []
        try:
            return [list(map(label_of, batch)) for batch in self.batches(inputs)]
        except SurgeryError as problem:
            if given is not None:
                raise
            raise NoLabelsError(f"The text files of the images are not taken as labels. {problem}") from None

    def batches(self, inputs: Sequence[Input]) -> list[list[Path]]:
        """Returns the image files of each sample, or an empty list if the samples are not images."""
        if not self.holds_images:
            return []
        from surgery.data.images import batch_size

        files, size = self._images(), batch_size(self._data, inputs[0])
        return [files[start : start + size] for start in range(0, len(files), size)]

    @property
    def holds_images(self) -> bool:
        return self._loader is None and self.files[0].suffix.lower() in IMAGES

    def _from_loader(self, loader: Loader, inputs: Sequence[Input], singly: bool) -> Iterator[Feeds]:
        self._cache = self._cache or _CachedLoader(loader)
        for index, entry in enumerate(_non_empty(iter(self._cache), "loader")):
            yield from samples_in(f"The loader's item {index}", entry, inputs, singly=singly)


def _non_empty(items: Iterator[Any], source: str) -> Iterator[Any]:
    for first in items:
        yield first
        yield from items
        return
    raise SurgeryError(f"The data {source} gives no samples. Give at least one.")


class _CachedLoader:
    """Calls a loader once and caches its items on disk, so that all models get the same samples even if it shuffles."""

    def __init__(self, loader: Loader) -> None:
        with blamed_on("The data loader"):
            self._source = iter(loader() if callable(loader) else loader)
        self._items = DiskList[Any]()

    def close(self) -> None:
        self._items.close()

    def __iter__(self) -> Iterator[Any]:
        for index in itertools.count():
            if index == len(self._items):
                with blamed_on("The data loader"):
                    found = [_as_arrays(item) for item in itertools.islice(self._source, 1)]
                if not found:
                    return
                self._items.append(found[0])
            yield self._items[index]


def _as_arrays(item: Any) -> Any:
    """Converts any library's tensors to arrays. Other values in a mapping, such as lists of labels, are dropped."""
    if isinstance(item, Mapping):
        return {str(name): np.asarray(value) for name, value in item.items() if _is_numeric(value)}
    if not _is_numeric(item):
        raise TypeError(f"it gave a {type(item).__name__}, where a mapping of input names to arrays is needed")
    return np.asarray(item)


def _is_numeric(value: Any) -> bool:
    return hasattr(value, "__array__") or isinstance(value, (int, float))
