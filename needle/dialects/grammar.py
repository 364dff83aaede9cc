"""Rules that dialects' grammars share, in llguidance's Lark.

They do not depend on the tools. A grammar built from their schemas would turn an unknown tool, a
missing argument or a value out of range into the nearest valid call. So the model generates what
it intends, and validation checks it.
"""

import json
from collections.abc import Mapping
from typing import Any

CALL_HEAD = '{"name": "'
ARGUMENTS_HEAD = '", "arguments": '

TEXT = "\nTEXT: /(?s:.*)/\n"
SCALARS = rf"""
NUMBER: /-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/
COMMA: /, ?/
COLON: /: ?/{TEXT}"""

# A string may hold a raw line break: masking one would end the string early.
JSON = (
    r"""
object: "{" (pair (COMMA pair)*)? "}"
pair: STRING COLON value
value: STRING | NUMBER | "true" | "false" | "null" | object | "[" (value (COMMA value)*)? "]"
NAME: /[^"\\\x00-\x1f]{1,200}/
STRING: /"([^"\\]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})*"/"""
    + SCALARS
)
JSON_CALL = "\n" + r'call: "{\"name\": \"" NAME "\", \"arguments\": " object "}"' + JSON

# A turn that has to be an answer cannot start with a tag, nor open a call later.
ANSWER = r"""
start: ANSWER
ANSWER: /[^<\s](?s:.*)/ & ~/(?s:.*)<tool_call(?s:.*)/
"""

# The same for a turn whose prompt offers tools. No family's call starts like this text.
PROSE = (
    r"""
PROSE: /\n*[^<{\[\s](?s:.*)/ & ~/(?s:.*)<tool_call(?s:.*)/"""
    + TEXT
)

_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def build_json_grammar(schema: Mapping[str, Any]) -> str:
    """Return the grammar of a JSON answer, with the keys and types of `schema` but no limits."""
    body = json.dumps(_relax_schema(schema) | {"x-guidance": _SPACING})
    return f"start: /[ \\n]{{1,2}}/? body\nbody: %json {body}"


def _relax_schema(schema: Any) -> dict[str, Any]:
    """Let any field be null and any number a fraction, so that the grammar forces no value."""
    if not isinstance(schema, Mapping):
        return {}
    relaxed = {key: schema[key] for key in ("$ref", "required") if key in schema}
    if types := schema.get("type"):
        names = [types] if isinstance(types, str) else types
        relaxed["type"] = sorted({"number" if name == "integer" else name for name in names})
    for key in schema.keys() & {"$defs", "definitions"}:
        relaxed[key] = {name: _relax_schema(target) for name, target in schema[key].items()}
    if options := schema.get("anyOf") or schema.get("oneOf"):
        relaxed["anyOf"] = [_relax_schema(option) for option in options]
    if "items" in schema and "prefixItems" not in schema:
        relaxed["items"] = _relax_schema(schema["items"])
    if properties := schema.get("properties"):
        relaxed["properties"] = {
            name: {"anyOf": [_relax_schema(field), {"type": "null"}]}
            for name, field in properties.items()
        }
        relaxed["additionalProperties"] = bool(schema.get("additionalProperties"))
    return relaxed
