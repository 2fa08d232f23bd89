"""The targets that come with the package, one YAML file each. `--help` imports this, so it only names them."""

TARGET_NAMES = ("orin-jp6", "orin-jp6.0", "orin-jp5", "orin-jp7", "xavier", "spark", "gpu")
DEFAULT_TARGET = "orin-jp6"
ALIASES = {"orin": DEFAULT_TARGET}
MODULE_NAMES = ("agx-orin", "orin-nx")
