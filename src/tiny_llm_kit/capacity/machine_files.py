"""Keep a machine in a JSON file."""

import json
import math
from dataclasses import MISSING, asdict, fields
from pathlib import Path
from typing import Any

from .machines import MACHINES, MOST_JITTER, Machine

FORMAT = 1
_ABOVE_ZERO = ("per_token", "ttft_target_ms", "itl_target_ms")


def find_machine(name_or_path: str) -> Machine:
    if name_or_path.lower() in MACHINES:
        return MACHINES[name_or_path.lower()]
    if (path := Path(name_or_path).expanduser()).is_file():
        return load_machine(path)
    raise ValueError(f"--machine {name_or_path} is neither a file nor one of {', '.join(MACHINES)}")


def save_machine(machine: Machine, path: Path) -> None:
    text = json.dumps({"format": FORMAT, **asdict(machine)}, indent=2)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from None


def load_machine(path: Path) -> Machine:
    """Whatever is wrong with the file is a `ValueError`."""
    try:
        given = json.loads(path.read_bytes())
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(given, dict) or "format" not in given:
        raise ValueError(f'{path} is not a machine file, which is an object with a "format"')
    if (found := given.pop("format")) != FORMAT:
        raise ValueError(f"{path} has format {found!r}, and this version reads format {FORMAT}")
    known = {field.name: field for field in fields(Machine)}
    for name, value in given.items():
        if name not in known:
            raise ValueError(f"{path}: {name!r} is not one of the fields: {', '.join(known)}")
        if rule := _broken_rule(name, known[name].type, value):
            raise ValueError(f"{path}: {name} must be {rule}, not {json.dumps(value)}")
    if missing := [n for n, field in known.items() if field.default is MISSING and n not in given]:
        raise ValueError(f"{path} lacks {', '.join(missing)}")
    return Machine(**given)


def _broken_rule(name: str, kind: Any, value: Any) -> str | None:
    if kind is str:
        return None if type(value) is str else "text"
    if kind is bool:
        return None if type(value) is bool else "true or false"
    if kind is int:
        return None if type(value) is int and value > 0 else "a whole number above 0"
    is_number = type(value) in (int, float) and 0 <= value < math.inf
    if name == "jitter" and is_number and value > MOST_JITTER:
        return f"at most {MOST_JITTER:g} (write 0.1 for passes that vary by about 10%)"
    if name in _ABOVE_ZERO:
        return None if is_number and value else "a number above 0"
    return None if is_number else "a number, 0 or more"
