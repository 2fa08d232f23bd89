"""Finds the sample files that `data` names, and says which files of a folder are left out."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from surgery.errors import SurgeryError, brief, count, listing, shown

IMAGES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".pjpeg", ".mpo", ".png", ".apng", ".bmp", ".dib", ".webp", ".avif",
    ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".gif", ".jp2", ".j2k", ".jpx", ".tga", ".pcx", ".qoi",
)  # fmt: skip
JSON = (".json",)
_ARRAYS = (".npz", ".npy")
_NEVER_SAMPLES = (".txt", ".md", ".xml", ".yaml", ".yml", ".cache", ".db", ".ini", ".py")  # labels and the like
_KINDS = "an image, an .npz, an .npy or Polygraphy's .json, a folder of those, or a loader as FILE.py:NAME"


@dataclass(frozen=True)
class SampleFiles:
    files: list[Path]  # in a fixed order
    notice: str | None = None  # a sentence about skipped files that might be samples


def sample_files(path: Path, *, images: bool = False) -> SampleFiles:
    """Finds the sample files. Of a folder it takes arrays, else images, else JSON. `images` puts images first."""
    if path.is_dir():
        visible = sorted(_files_under(path))
        for suffixes in (IMAGES, _ARRAYS, JSON) if images else (_ARRAYS, IMAGES, JSON):
            if found := [file for file in visible if file.suffix.lower() in suffixes]:
                others = [file for file in visible if file.suffix.lower() not in (*suffixes, *_NEVER_SAMPLES)]
                return SampleFiles(found, _skipped_notice(path, found, others) if others else None)
        raise SurgeryError(f"The folder {path} holds no images, and no .npz, .npy or .json files. Put samples in it.")
    if not path.exists():
        raise SurgeryError(f"The data {path} does not exist. Name {_KINDS}.")
    if path.suffix.lower() not in (*_ARRAYS, *IMAGES, *JSON):
        raise SurgeryError(f"The data {path} is not a supported sample file. Name {_KINDS}.")
    return SampleFiles([path])


def _files_under(root: Path) -> Iterator[Path]:
    """Yields the non-hidden files under a folder. It follows links, but visits each real folder only once."""

    def fail(problem: OSError) -> None:
        raise SurgeryError(f"Cannot list the folder {problem.filename}: {brief(problem)}. Repair it or remove it.")

    seen: set[str] = set()
    for folder, folders, names in os.walk(root, onerror=fail, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for file in (Path(folder, name) for name in names if not name.startswith(".")):
            if file.suffix.lower() not in _NEVER_SAMPLES and not os.path.exists(file):
                raise SurgeryError(f"The link {file} in the data folder is broken. Repair it or remove it.")
            yield file


def _skipped_notice(folder: Path, used: Sequence[Path], others: Sequence[Path]) -> str:
    def kinds(files: Sequence[Path]) -> str:
        suffixes = Counter(file.suffix.lower() or "with no suffix" for file in files)
        return listing(f"{number} {suffix}" for suffix, number in suffixes.most_common())

    return (
        f"The samples in {shown(folder)} are {count(len(used), 'file')} ({kinds(used)}). Files of another kind are "
        f"skipped: {kinds(others)}, such as {others[0].relative_to(folder)}. To use those too, write a loader."
    )
