"""Parses the YAML of a config, or of one value on a command line."""

from collections import Counter
from typing import Any

import yaml

from mmsp.errors import UserError
from mmsp_processors.nesting import TOO_DEEP, is_too_deep


class _Loader(yaml.SafeLoader):
    """Notes the keys that a mapping has more than once, which YAML's own loader passes over."""

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self.repeated: list[str] = []

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        counts = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        self.repeated += [key for key, count in counts.items() if count > 1 and key != "<<"]
        return node


def parse_yaml(text: str | bytes, where: str, notices: list[str]) -> Any:
    loader = _Loader(text)
    try:
        value = loader.get_single_data()
    except RecursionError:
        raise UserError(f"{where} {TOO_DEEP}.") from None
    except ValueError as error:  # Such as a date that does not exist.
        raise yaml.YAMLError(error) from None
    if is_too_deep(value):
        raise UserError(f"{where} {TOO_DEEP}.")
    notices += [f"{where} has {key} more than once, and only the last counts." for key in loader.repeated]
    return value
