"""YAML as people mean it, and dotted keys such as `data.labels` over its sections.

`5e-5` is a number, `no` and `075` are text, and a repeated key is a mistake.
"""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from lowland.utils.messages import InputError

MAX_NESTING = 32
SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9]\d*)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)",
}


class Written(float):
    """A number that remembers its text, since `2024.10` may be a name."""

    text: str

    def __str__(self) -> str:
        return self.text


def _written(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> Written:
    number = Written(loader.construct_yaml_float(node))
    number.text = node.value
    return number


class _Loader(yaml.SafeLoader):
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Aliases are refused, because a few lines of them can expand without limit."""
        mark = self.peek_event().start_mark
        if self.check_event(yaml.AliasEvent):
            raise yaml.MarkedYAMLError(problem="aliases are not read, so write it out or use `base`", problem_mark=mark)
        if self.depth >= MAX_NESTING:
            raise yaml.MarkedYAMLError(problem=f"it is nested over {MAX_NESTING} levels deep", problem_mark=mark)
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def peek(self, index: int = 0) -> str:
        """Text copied from a web page has no-break spaces. They separate as spaces do, and a value keeps its own."""
        return super().peek(index).replace("\N{NO-BREAK SPACE}", " ")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)


_Dumper.add_representer(list, _Dumper.represent_list)
_Loader.add_constructor("tag:yaml.org,2002:float", _written)
_Dumper.add_representer(Written, _Dumper.represent_float)
_Loader.yaml_implicit_resolvers = {}
# The dumper keeps YAML 1.1's rules as well, so that it quotes whatever either reading would not take as text.
for _kind, _pattern in SCALARS.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(f"tag:yaml.org,2002:{_kind}", re.compile(f"(?:{_pattern})$"), None)


def parse(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        quotes = " Put quotes around any text with braces or brackets." if "expected ','" in str(error.problem) else ""
        raise InputError(f"{origin}{line}: cannot read this YAML: {error.problem}.{quotes}") from error
    except yaml.YAMLError as error:
        raise InputError(f"{origin} is not text in UTF-8. Save it as that.") from error
    except (ValueError, KeyError, AttributeError) as error:  # a value that does not fit its tag, as in `!!int 1e3`
        raise InputError(f"{origin}: cannot read this YAML: {error}. Remove its `!!` tags.") from error


def dump(content: Any) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Returns `base` with `changes` laid over it, section by section."""
    merged = dict(base)
    for dotted, value in changes.items():
        if str(dotted).count(".") >= MAX_NESTING:
            raise InputError(f"The key {dotted:.40}... is nested over {MAX_NESTING} levels deep.")
        key, dot, rest = str(dotted).partition(".")
        value = {rest: value} if dot else value
        old = merged.get(key)
        merged[key] = merge(old if isinstance(old, dict) else {}, value) if isinstance(value, dict) else value
    return merged


def flatten(sections: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in sections.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": leaf for inner, leaf in flatten(value).items()}
        else:
            flat[key] = value
    return flat
