"""The networks as Gluon blocks, with their serialization and ONNX export.

Only `mxnet_install` and `pretrained` can be imported without MXNet.
"""
