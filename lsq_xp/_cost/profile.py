"""What each unit of work costs on a device: the built-in profiles, and those that users saved."""

import json
import math
import os
import re
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lsq_xp._cost.built_in import BUILT_IN
from lsq_xp._cost.sizes import Traits
from lsq_xp._cost.work import Work

VERSION = 1
# The profile in force for each library and device: the only global state.
ACTIVE: dict[tuple[str, str], "Profile"] = {}


@dataclass(frozen=True, eq=False)
class Profile:
    """The speed of one array library on one device.

    Attributes
    ----------
    library, device : str
    measured : bool
        False if the prices are estimates.
    source : str
        Where the prices come from.
    prices : named tuple of float
        Seconds for each unit of work.
    """

    library: str
    device: str
    measured: bool
    source: str
    prices: Work

    def __repr__(self) -> str:
        lines = [
            f"  {name:15}{price:9.2e} s" for name, price in self.prices._asdict().items() if price
        ]
        return "\n".join([f"Profile of {self.library} on {self.device}: {self.source}", *lines])


def built_in(traits: Traits, device: str) -> Profile:
    key = traits.library, traits.kind
    measured, source, prices = BUILT_IN.get(key) or BUILT_IN["other", traits.kind]
    return Profile(traits.library, device, measured, f"built in, {source}", prices)


def path(library: str, device: str) -> Path:
    import platformdirs  # not needed to import the package, or for one small fit

    folder = os.environ.get("LSQ_XP_PROFILES") or platformdirs.user_cache_path("lsq_xp")
    return Path(folder, re.sub(r"\W+", "-", f"{library} {device}") + ".json")


def active(traits: Traits, device: str) -> Profile:
    """The saved profile if there is one, which is read once, and otherwise the built-in one."""
    key = traits.library, device
    if key not in ACTIVE:
        file, damage = path(*key), None
        try:
            profile = _parse(json.loads(file.read_bytes()), file, *key)
        except (FileNotFoundError, NotADirectoryError):
            profile = built_in(traits, device)
        except (OSError, ValueError) as error:
            profile, damage = built_in(traits, device), error
        if ACTIVE.setdefault(key, profile) is profile and damage:
            warnings.warn(
                f"The calibration profile {file} cannot be used ({damage}), so the built-in one "
                "is. Delete the file, or run `python -m lsq_xp calibrate` to replace it.",
                stacklevel=2,
            )
    return ACTIVE[key]


def _parse(stored: Any, file: Path, library: str, device: str) -> Profile:
    version = stored.get("version") if isinstance(stored, dict) else None
    if version != VERSION:
        raise ValueError(f"its version is {version}, and this release reads version {VERSION}")
    prices = stored.get("prices")
    if not isinstance(prices, dict) or prices.keys() != set(Work._fields):
        raise ValueError("it does not list the expected prices")
    if not all(type(p) in (int, float) and 0 <= p < math.inf for p in prices.values()):
        raise ValueError("a price is not a finite number of zero or more")
    if not prices["launch"]:
        raise ValueError("it says that a launch takes no time")
    return Profile(library, device, True, f"calibrated, {file}", Work(**prices))


def save(library: str, device: str, prices: Work) -> Profile:
    """Put these prices in force, and store them. A reader sees the old file or the new one."""
    file = path(library, device)
    stored = {"version": VERSION, "library": library, "device": device, "prices": prices._asdict()}
    profile = ACTIVE[library, device] = _parse(stored, file, library, device)
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        draft = Path(folder, file.name)
        draft.write_text(json.dumps(stored, indent=2) + "\n")
        draft.replace(file)
    return profile
