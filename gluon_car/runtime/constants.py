"""Model, engine and precision names, which the command line imports without NumPy."""

DEFAULT_MODEL = "modelnet10"
ENGINES = ("auto", "openvino", "onnxruntime", "gluon")
PRECISIONS = ("int8", "bfloat16", "float32")
