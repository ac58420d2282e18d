"""Writing the first version of a user's agent."""

import json
import re
from pathlib import Path

from jinja2 import Environment, PackageLoader

from shiftbench.agents.registry import agent_names, check_name
from shiftbench.errors import InputError
from shiftbench.files import StrPath, write_text


def init_agent(name: str, out: StrPath | None = None) -> Path:
    """Write a working, tunable `NormAgent` called `name`, by default to `<name>.py`."""
    check_name(name)
    if name in agent_names():
        raise InputError(f"The agent name {name!r} is taken. Choose another.")
    stem = re.sub(r"\W+", "_", name).strip("_")[:80] or "agent"
    file = Path(out or f"{stem}.py").expanduser()
    if file.suffix != ".py":
        raise InputError(f"The agent's file name must end in .py, unlike {file}.")
    if file.exists():
        raise InputError(f"{file} exists already. Choose another file with --out.")
    templates = Environment(
        loader=PackageLoader("shiftbench.scaffold", "."), keep_trailing_newline=True
    )
    literal = json.dumps(name, ensure_ascii=False)
    write_text(file, templates.get_template("agent.py.jinja").render(name=literal))
    return file
