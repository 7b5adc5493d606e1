"""A config as a Python file that someone can read, and go on from."""

import contextlib
from typing import Any

from ml_collections import ConfigDict

from jaxdet.config import Schema, as_plain, complete
from jaxdet.errors import UserError

_WIDTH = 100
_START = "import jaxdet\n\n\ndef get_config():\n    config = jaxdet.default_config()\n"


def _items(value: dict[str, Any] | tuple[Any, ...]) -> tuple[str, list[tuple[str, Any]]]:
    """Its opening bracket, and each item with what stands before it."""
    if isinstance(value, dict):
        return "dict(", [(f"{key}=", item) for key, item in value.items()]
    return "(", [("", item) for item in value]


def _on_one_line(value: Any) -> str:
    if not isinstance(value, dict | tuple):
        return repr(value)
    opening, items = _items(value)
    closing = ",)" if isinstance(value, tuple) and len(value) == 1 else ")"
    return opening + ", ".join(key + _on_one_line(item) for key, item in items) + closing


def _source(value: Any, indent: int, used: int) -> str:
    """On the rest of a line, of which so much is used; or else with an item a line."""
    line = _on_one_line(value)
    if used + len(line) < _WIDTH or not isinstance(value, dict | tuple):
        return line
    (opening, items), inner = _items(value), indent + 4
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


def _assignment(path: str, value: Any) -> str:
    start = f"    config.{path} = "
    return f"{start}{_source(value, 4, len(start))}\n"


def as_python(config: ConfigDict) -> str:
    """It sets the fields in which this config differs from the defaults, a section a paragraph."""
    fields, usual = as_plain(config), as_plain(complete({}))
    model = dict(name=config.model.name)
    fields["model"], usual["model"] = model | fields["model"], {}  # Its name comes first, always.
    with contextlib.suppress(UserError):  # Some setting is required.
        usual["model"] = as_plain(complete(dict(model=model)).model) | dict(name="")

    def paragraph(section: str) -> str:
        own, base = fields[section], model if section == "model" else {}
        if not isinstance(own, dict):  # The seed.
            return _assignment(section, own) if own != usual[section] else ""
        return "".join(
            _assignment(f"{section}.{key}", _brief(section, base, key, value))
            for key, value in own.items()
            if value != usual[section].get(key)
        )

    paragraphs = filter(None, map(paragraph, Schema.model_fields))
    return "\n".join([_START, *paragraphs, "    return config\n"])
