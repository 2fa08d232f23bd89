"""What a board says about itself. None of it names the host, the user or a serial number."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from surgery.deploy.audit.invocation import module_of
from surgery.deploy.audit.record import Record
from surgery.dla.target import HIGHEST_MHZ, LOWEST_MHZ, release_of

_JETPACKS = (((38, 0), "7"), ((36, 4), "6.1 or 6.2"), ((36, 0), "6.0"), ((34, 0), "5"), ((32, 0), "4"))
# Each command only reads. `say` is the agent's, and $trtexec and $code are those of FIND_TRTEXEC.
QUESTIONS = """\
command -v "$trtexec" >/dev/null && say trtexec "$code" && say program "$(sha256sum <"$(command -v "$trtexec")")"
say l4t "$(head -n 1 /etc/nv_tegra_release 2>/dev/null || dpkg-query -W nvidia-l4t-core 2>/dev/null)"
say model "$(cat /proc/device-tree/model 2>/dev/null | tr -d '\\000')"
say power "$(PATH=$PATH:/usr/sbin nvpmodel -q 2>/dev/null </dev/null | sed -n 's/^NV Power Mode: *//p')"
dla=/sys/bus/platform/devices/15880000.nvdla0
say clock "$(cat $dla/clk_cap/dla0_core $dla/acm/clk_cap/dla0_core 2>/dev/null)"\
"""


@dataclass(frozen=True)
class Board:
    tensorrt: str | None  # None if its trtexec does not say
    l4t: tuple[int, int] | None
    model: str
    power_mode: str = ""
    dla_mhz: float | None = None  # the highest that the power mode allows
    program: str = ""  # the hash of its trtexec

    @classmethod
    def of(cls, facts: Mapping[str, str]) -> Board:
        """`facts` are the answers to QUESTIONS."""
        l4t = re.search(r"R(\d+) .*?REVISION: (\d+)|\s(\d+)\.(\d+)\.", facts.get("l4t", ""))
        mhz = int(clock) / 1e6 if (clock := facts.get("clock", "")).isdecimal() else 0
        return cls(
            release_of(int(facts["trtexec"])) if facts["trtexec"].isdecimal() else None,
            l4t and (int(l4t[1] or l4t[3]), int(l4t[2] or l4t[4])),
            facts.get("model", ""),
            facts.get("power", ""),
            mhz if LOWEST_MHZ <= mhz <= HIGHEST_MHZ else None,
            facts.get("program", ""),
        )

    @property
    def jetpack(self) -> str | None:
        return next((name for first, name in _JETPACKS if self.l4t and self.l4t >= first), None)

    def module(self, log: Record) -> str | None:
        """Returns the module that the board's name shows, or else a log of its trtexec."""
        return module_of(self.model) or module_of(log.device, log.memory_mib)

    def describe(self) -> str:
        system = (
            f"JetPack {self.jetpack} (L4T {self.l4t[0]}.{self.l4t[1]})" if self.l4t and self.jetpack else "no JetPack"
        )
        tensorrt = f"TensorRT {self.tensorrt or 'of an unknown version'}"
        power = f"power mode {self.power_mode or 'unknown'}"
        return ", ".join(filter(None, (self.model, system, tensorrt, power)))
