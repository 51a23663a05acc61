"""An element tree with byte offsets, so that a COLLADA file can be edited in place.

Tags are found by regular expression, since Assimp accepts XML that is not well-formed.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from gluon_car.base.errors import FormatError
from gluon_car.shapes.file_access import Buffer

# Matches a comment, CDATA or a tag. Groups: the closing slash, the tag name and its attributes.
_TAG_PATTERN = re.compile(
    rb"<(?:!--(?s:.*?)(?:-->|\Z)|!\[CDATA\[(?s:.*?)(?:\]\]>|\Z)|"
    rb"""(/?)([\w:.-]++)((?:"[^"<]*+"|'[^'<]*+'|[^<>])*+)>)"""
)


@dataclass(slots=True, eq=False)
class Element:
    """An XML element, with the byte offsets of the whole element and of its content."""

    tag: str
    attributes: bytes
    start: int
    content_start: int
    content_end: int
    end: int
    children: list[Element] = field(default_factory=list)

    def get_attribute(self, name: str) -> str:
        """Return the unparsed value of the attribute `name`, or "" if it is absent."""
        match = re.search(rb"""\s%b\s*=\s*(["'])(.*?)\1""" % name.encode(), self.attributes)
        return match[2].decode(errors="replace") if match else ""

    def get_text(self, data: Buffer) -> bytes:
        """Return the element's content, given the `data` from which it was parsed."""
        return data[self.content_start : self.content_end]

    def find_children(self, *tags: str) -> list[Element]:
        """Return the children that have one of `tags`."""
        return [child for child in self.children if child.tag in tags]

    def find_descendants(self, *tags: str) -> Iterator[Element]:
        """Yield the descendants that have one of `tags`, or all of them, in document order."""
        stack = self.children[::-1]
        while stack:
            element = stack.pop()
            stack += element.children[::-1]
            if not tags or element.tag in tags:
                yield element


def parse_elements(data: Buffer) -> Element:
    """Return the `COLLADA` element of `data`. Raises FormatError if it is absent or unclosed."""
    stack = [Element("", b"", 0, 0, 0, 0)]
    for match in _TAG_PATTERN.finditer(data):
        is_end_tag, tag, attributes = match.groups()
        if tag and not is_end_tag:
            start, end = match.span()
            element = Element(tag.decode(), attributes, start, end, end, end)
            stack[-1].children.append(element)
            if not attributes.endswith(b"/"):
                stack.append(element)
        elif tag and stack[-1].tag == tag.decode():
            element = stack.pop()
            element.content_end, element.end = match.span()
    if len(stack) > 1:
        raise FormatError(
            f"corrupt or truncated COLLADA file: expected </{stack[-1].tag[:40]}>, "
            "got the end of the file"
        )
    if not (roots := stack[0].find_children("COLLADA")):
        raise FormatError("invalid COLLADA file: expected a <COLLADA> root element, got none")
    return roots[0]
