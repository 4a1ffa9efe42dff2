"""Parses YAML with every scalar left as text, so that its key's type decides what it means."""

from typing import TypeAlias

import yaml

from shardwalk.errors import UserError

Value: TypeAlias = "str | list[Value] | dict[str, Value] | None"

MAX_CHARACTERS = 1 << 20
MAX_DEPTH = 20
# Values are counted with aliases expanded.
MAX_VALUES = 100_000


class _Loader(yaml.SafeLoader):
    """Refuses deep nesting before it can overflow the stack."""

    depth = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.YAMLError(f"it nests deeper than {MAX_DEPTH} levels")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


def parse(text: str, place: str) -> tuple[Value, dict[str, int]]:
    """Returns the document, and the line of each key by its dotted name."""
    lines: dict[str, int] = {}
    values = 0

    def convert(node: yaml.Node, name: str, depth: int) -> Value:
        nonlocal values
        values += 1
        if values > MAX_VALUES or depth > MAX_DEPTH:
            raise yaml.YAMLError(f"it expands to over {MAX_VALUES:,} values or {MAX_DEPTH} levels")
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else str(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, f"{name}{i}.", depth + 1) for i, item in enumerate(node.value)]
        mapping: dict[str, Value] = {}
        for key_node, value_node in node.value:
            key, line = key_node.value, key_node.start_mark.line + 1
            if not isinstance(key, str):
                raise yaml.YAMLError(f"the key on line {line} is not plain text")
            if key in mapping:
                cause = f"{key} is set twice, here and on line {lines[name + key]}"
                raise UserError(f"{place}, line {line}", cause, "Keep one of the two.")
            lines[name + key] = line
            mapping[key] = convert(value_node, f"{name}{key}.", depth + 1)
        return mapping

    try:
        if len(text) > MAX_CHARACTERS:
            raise yaml.YAMLError(f"it is longer than {MAX_CHARACTERS:,} characters")
        root = yaml.compose(text, _Loader)
        return (convert(root, "", 0) if root else None), lines
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        remedy = "Write `key: value` lines, indent with spaces, and quote a value that holds `: `."
        if "\xa0" in text:
            line = text.count("\n", 0, text.index("\xa0")) + 1
            remedy = f"Line {line} has a no-break space, as web pages do. Type a plain one."
        raise UserError(
            f"{place}, line {mark.line + 1}" if mark else place,
            f"this is not YAML that can be read: {getattr(error, 'problem', error)}",
            remedy,
        ) from None
