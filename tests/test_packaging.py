import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_lists_every_package():
    listed = re.search(r"^packages = \[\n(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.M | re.S)[1]
    found = {
        ".".join(("surgery", *path.parent.relative_to(base).parts))
        for folder, base in ((ROOT / "surgery", ROOT / "surgery"), (ROOT / "passes", ROOT))
        for path in folder.rglob("__init__.py")
    }
    assert set(re.findall(r'"(.+?)"', listed)) == found
