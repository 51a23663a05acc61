"""Selection of the scene nodes that are not drawn: hidden ones, colliders and coarser LODs."""

import re
from collections.abc import Hashable, Mapping
from typing import NamedTuple

# Unreal's prefixes, and Godot's and Unity's suffixes. USP and UCP are also common abbreviations.
_COLLIDER_PATTERN = re.compile(
    r"^(?:.*[:|])?(?:(?:UCX|UBX|MCDCX)_|(?:USP|UCP)_.+_\d+\b)"
    r"|[-_$. ](?:(?:conv)?colonly|collider|collision)(?:[_.]?\d+)?$",
    re.IGNORECASE,
)
_AMBIGUOUS_PREFIXES = ("USP_", "UCP_")
_LOD_PATTERN = re.compile(r"(?:^|[\W_])LOD_?(\d{1,3})(?![a-z\d])", re.IGNORECASE)
_MAX_NAME_LENGTH = 256


class NodeInfo[Key](NamedTuple):
    """A scene node. `is_coarse_lod` is true if the file's structure declares it a coarser LOD."""

    name: str
    child_keys: list[Key]
    has_mesh: bool
    is_hidden: bool = False
    is_coarse_lod: bool = False


def find_excluded_meshes[Key: Hashable](nodes: Mapping[Key, NodeInfo[Key]]) -> set[Key]:
    """Return the keys of the mesh `nodes` that are hidden, colliders or coarser LODs.

    Descendants of an excluded node are excluded too. If no mesh would remain, hidden nodes are
    retained; if still none would remain, the result is empty.
    """
    names = {key: node.name[-_MAX_NAME_LENGTH:] for key, node in nodes.items()}
    mesh_keys = {key for key, node in nodes.items() if node.has_mesh}
    mesh_names = {names[key] for key in mesh_keys}
    auxiliary_keys = _find_coarse_lods(names) | {
        key
        for key, name in names.items()
        if nodes[key].is_coarse_lod
        or _COLLIDER_PATTERN.search(name)
        or (name.startswith(_AMBIGUOUS_PREFIXES) and name[4:] in mesh_names)
    }
    hidden_keys = {key for key, node in nodes.items() if node.is_hidden}
    for excluded_keys in (auxiliary_keys | hidden_keys, auxiliary_keys):
        queue = list(excluded_keys)
        for key in queue:
            child_keys = set(nodes[key].child_keys) - excluded_keys
            excluded_keys |= child_keys
            queue += child_keys
        if mesh_keys - excluded_keys:
            return mesh_keys & excluded_keys
    return set()


def _find_coarse_lods[Key](names: Mapping[Key, str]) -> set[Key]:
    """Return the keys of names such as `Tree_LOD1` for which a lower level exists."""
    matches = {key: match for key, name in names.items() if (match := _LOD_PATTERN.search(name))}
    levels = {key: (names[key][: match.start()], int(match[1])) for key, match in matches.items()}
    min_levels = dict(sorted(levels.values(), reverse=True))
    return {key for key, (stem, level) in levels.items() if level > min_levels[stem]}
