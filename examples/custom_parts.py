"""A block, a view pooling and a backbone of your own.

gluon-car train --plugins examples/custom_parts.py --model excitation --view-pooling attention \\
    --backbone small --imagenet none --no-frozen-stem
"""

import gluon_car
from gluon_car import mx

nn = mx.gluon.nn


@gluon_car.register_block("excitation")
class Excitation(nn.HybridBlock):
    """Scales the channels of each view by gates computed from their means."""

    def __init__(self, channels, view_count):
        super().__init__()
        self.average = nn.GlobalAvgPool2D()
        self.gate = nn.Conv2D(channels, 1, activation="sigmoid")

    def hybrid_forward(self, F, features):  # (B M, C, H, W)
        return F.broadcast_mul(features, 2 * self.gate(self.average(features)))


@gluon_car.register_view_pooling("attention")
class AttentionPooling(nn.HybridBlock):
    """A mean over the views, with learned weights."""

    def __init__(self, channels, view_count):
        super().__init__()
        self.score = nn.Dense(1, flatten=False)

    def hybrid_forward(self, F, features):  # (B, M, C)
        weights = F.softmax(self.score(features).reshape((0, 1, -1)), axis=-1)
        return F.batch_dot(weights, features).reshape((0, -1))


@gluon_car.register_backbone("small")
def create_small_network(pretrained):
    network = nn.HybridBlock()
    network.features = nn.HybridSequential()
    for channels in (16, 32, 64, 128, 256):
        convolution = nn.Conv2D(channels, 3, 2, 1, use_bias=False, weight_initializer="xavier")
        network.features.add(convolution, nn.BatchNorm(), nn.Activation("relu"))
    return network
