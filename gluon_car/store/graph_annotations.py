"""Training metadata for an exported ONNX graph, which its inference operators do not encode."""

import json
import re
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Self

if TYPE_CHECKING:
    import onnx

_DEFAULT_DROPOUT_RATE = 0.5


class SearchAnnotation(NamedTuple):
    """A subgraph that maps region features (B M, P, C) to neighbor indices (B M, P, k1 + k2).

    B is the batch size, M is `view_count`, P the regions per view and C the channel count.
    """

    input_name: str
    view_count: int
    k1: int
    k2: int


@dataclass(frozen=True)
class GraphAnnotations:
    """A graph's training metadata, stored as JSON in its `doc_string`.

    MXNet's exporter writes dropout and `stop_gradient` as `Identity`, and drops BatchNorm's mode.
    A node is identified by the name of its output.
    """

    dropout_rates: dict[str, float] = field(default_factory=dict)
    stop_gradients: list[str] = field(default_factory=list)
    fixed_batchnorms: list[str] = field(default_factory=list)  # always use their running statistics
    trainable_weights: list[str] = field(default_factory=list)
    searches: dict[str, SearchAnnotation] = field(default_factory=dict)
    camera_constants: list[str] = field(default_factory=list)
    stem_output: str = ""

    def write_to_graph(self, graph: onnx.GraphProto) -> None:
        graph.doc_string = json.dumps(asdict(self))

    @classmethod
    def from_graph(cls, graph: onnx.GraphProto) -> Self:
        """Return the annotations of `graph`, or infer them if it was stored without any."""
        if not graph.doc_string:
            return cls._infer_from_names(graph)
        values = json.loads(graph.doc_string)
        searches = {name: SearchAnnotation(*row) for name, row in values.pop("searches").items()}
        return cls(**values, searches=searches)

    @classmethod
    def _infer_from_names(cls, graph: onnx.GraphProto) -> Self:
        """Infer the annotations of a built-in model's `graph` from its tensor names."""

        def find_outputs(operator: str, pattern: str) -> list[str]:
            nodes = [node for node in graph.node if node.op_type == operator]
            return [node.output[0] for node in nodes if re.search(pattern, node.output[0])]

        dropouts = find_outputs("Identity", r"dropout\d+_fwd$")
        return cls(
            dropout_rates=dict.fromkeys(dropouts, _DEFAULT_DROPOUT_RATE),
            stop_gradients=find_outputs("Identity", r"stop_gradient\d+$"),
            fixed_batchnorms=find_outputs("BatchNormalization", r"pixels\d+_"),
            trainable_weights=[
                tensor.name
                for tensor in graph.initializer
                if re.fullmatch(r"(?!pixels\.).+\.(weight|bias|gamma|beta)", tensor.name)
            ],
        )
