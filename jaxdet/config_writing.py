"""A config as a Python file that someone can read, and go on from."""

import contextlib
from typing import Any

from ml_collections import ConfigDict

from jaxdet.config import Schema, as_plain, complete
from jaxdet.errors import UserError

_WIDTH = 100
_START = "import jaxdet\n\n\ndef get_config():\n    config = jaxdet.default_config()\n"


def _source(value: Any, indent: int, used: int) -> str:
    """On the rest of a line, of which so much is used; or else with an item a line."""
    if isinstance(value, dict):
        opening, items = "dict(", [(f"{key}=", item) for key, item in value.items()]
    elif isinstance(value, tuple):
        opening, items = "(", [("", item) for item in value]
    else:
        return repr(value)
    line = ", ".join(key + _source(item, 0, -(10**6)) for key, item in items)
    line = f"{opening}{line}{',' * (opening == '(' and len(items) == 1)})"
    if used + len(line) < _WIDTH:
        return line
    inner = indent + 4
    lines = (f"{' ' * inner}{key}{_source(x, inner, inner + len(key))},\n" for key, x in items)
    return f"{opening}\n{''.join(lines)}{' ' * indent})"


def _brief(section: str, base: dict[str, Any], key: str, value: Any) -> Any:
    """A part, or a tuple of them, without the settings that it would have anyway."""

    def completed(given: Any) -> Any:
        given = (given,) if isinstance(value, tuple) else given
        with contextlib.suppress(UserError):  # Some setting is required.
            full = as_plain(complete({section: base | {key: given}})[section][key])
            return full[0] if isinstance(value, tuple) else full
        return {}

    def one(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        bare = {name: part[name] for name in ("name", "of") if name in part}
        usual = completed(bare)
        return bare | {name: x for name, x in part.items() if name not in usual or x != usual[name]}

    return tuple(map(one, value)) if isinstance(value, tuple) else one(value)


def as_python(config: ConfigDict) -> str:
    """It sets the fields in which this config differs from the defaults."""
    fields, model = as_plain(config), dict(name=config.model.name)
    usual, paragraphs = as_plain(complete({})), []
    usual["model"] = {}
    with contextlib.suppress(UserError):
        usual["model"] = as_plain(complete(dict(model=model)).model) | dict(name="")
    fields["model"] = model | fields["model"]  # Its name first.
    for section in Schema.model_fields:
        own, lines = fields[section], []
        for key, value in own.items() if isinstance(own, dict) else [("", own)]:
            if value != (usual[section].get(key) if key else usual[section]):
                start = f"    config.{section}{'.' * bool(key)}{key} = "
                brief = _brief(section, model if section == "model" else {}, key, value)
                lines.append(f"{start}{_source(brief, 4, len(start))}\n")
        paragraphs += ["".join(lines)] * bool(lines)
    return "\n".join([_START, *paragraphs, "    return config\n"])
