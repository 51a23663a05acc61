"""Write imagenet-views.safetensors: the multi-view encoder's graph and int8 ranges, no weights."""

from gluon_car.encoders.multiview import (
    IMAGENET_GRAPH_PATH,
    IMAGENET_VIEW_SETTINGS,
    render_all_views,
)
from gluon_car.geometry.canonical_pose import to_canonical_pose
from gluon_car.models.network import create_imagenet_feature_extractor
from gluon_car.models.onnx_export import convert_to_onnx
from gluon_car.runtime.openvino_core import read_graph
from gluon_car.runtime.quantization import measure_activation_ranges
from gluon_car.shapes.synthetic import SUBCATEGORIES, generate_shape
from gluon_car.store.architecture import Architecture
from gluon_car.store.model_file import ModelInfo, StoredModel, strip_weights, write_model
from gluon_car.store.pretrained_backbones import load_imagenet_weights


def main() -> None:
    shapes = [generate_shape(*subcategory, 0) for subcategory in SUBCATEGORIES[::2]]
    view_sets = [render_all_views(to_canonical_pose(shape)) for shape in shapes]
    architecture = Architecture("baseline")
    network = create_imagenet_feature_extractor(architecture, len(view_sets[0]))
    onnx_model = convert_to_onnx(network, view_sets[0].shape, ("descriptor",)).SerializeToString()
    ranges = measure_activation_ranges(read_graph(onnx_model), view_sets)
    info = ModelInfo(architecture, IMAGENET_VIEW_SETTINGS, (), precision="int8", ranges=ranges)
    graph = strip_weights(onnx_model, load_imagenet_weights(architecture.backbone))
    write_model(IMAGENET_GRAPH_PATH, StoredModel(info, {}, graph))


if __name__ == "__main__":
    main()
