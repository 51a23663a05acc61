"""The training step on MXNet, with gradients summed over micro-batches, devices and workers.

`gluon.Trainer` is not used: it restores stale schedules, and corrupts weights over `dist_sync`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from gluon_car.data.sampling import stack_views
from gluon_car.models.mxnet_compat import (
    enable_bfloat16_convolutions,
    find_blocks,
    freeze_batchnorm_statistics,
    has_frozen_statistics,
    mx,
    nn,
)
from gluon_car.models.network import MultiViewNet
from gluon_car.training.data_loader import MicroBatch
from gluon_car.training.engines.distributed import ProcessGroup
from gluon_car.training.engines.stem_cache import StemCache
from gluon_car.training.engines.trainer import Arrays, NetworkFactory, Trainer
from gluon_car.training.recipes import Recipe


class GluonTrainer(Trainer):
    """Trains `network` on the contexts in `devices`, on which it must be initialized.

    If `stem_cache_directory` is given, a frozen stem's outputs are cached there.
    """

    def __init__(
        self,
        network: MultiViewNet,
        viewpoints: np.ndarray,
        create_network: NetworkFactory,
        recipe: Recipe,
        process_group: ProcessGroup,
        *,
        devices: list[Any],
        stem_cache_directory: Path | None = None,
    ) -> None:
        super().__init__(network, viewpoints, create_network, recipe, process_group)
        self.devices, self.device_count = devices, len(devices)
        self._stem_cache_directory = stem_cache_directory
        self._is_stem_trainable = recipe.is_stem_trainable(0)
        self._networks_by_view_count = {len(viewpoints): network}
        self.network: MultiViewNet
        self._attach_network(network)
        for name in self._trainable_names:
            self._momentum[name] = mx.nd.zeros(self._parameters[name].shape, devices[0])

    def select_views(self, view_indices: np.ndarray) -> None:
        # A hybridized network has a fixed view count, so there is one network for each count.
        viewpoints, view_count = self._viewpoints[view_indices], len(view_indices)
        if view_count not in self._networks_by_view_count:
            self._networks_by_view_count[view_count] = self._create_network(viewpoints)
            self._networks_by_view_count[view_count].initialize_weights({}, self.devices)
        network = self._networks_by_view_count[view_count]
        if network is not self.network:
            weights = self._get_weights()
            self.network.hybridize(False)  # frees the old graph's buffers
            self._attach_network(network)
            self._set_weights(weights)
        network.set_cameras(viewpoints)

    def convert_views(self, views: np.ndarray) -> np.ndarray:
        return stack_views(list(views))

    def measure_batchnorm_inputs(
        self, weights: Arrays, batches: Iterable[np.ndarray], is_stem_trainable: bool
    ) -> Arrays:
        network = self._load_evaluation_network(weights)
        # Set on every call, because the stem may have been unfrozen since the last one.
        freeze_batchnorm_statistics(network.stem, not is_stem_trainable)
        freeze_batchnorm_statistics(network.stem.pixels)
        layer_names = {
            parameter.name: name.removesuffix(".running_mean")
            for name, parameter in network.get_named_parameters().items()
        }
        moment_sums = defaultdict[str, Any](float)

        def accumulate_moments(batchnorm: Any, inputs: tuple[Any]) -> None:
            values = inputs[0].asnumpy()
            values = values.reshape(*values.shape[:2], -1)
            sums = values.sum(axis=2).sum(axis=0, dtype=float)
            square_sums = np.vecdot(values, values).sum(axis=0, dtype=float)
            counts = np.full_like(sums, values[:, 0].size)
            layer_name = layer_names[batchnorm.running_mean.name]
            moment_sums[layer_name] += np.stack([counts, sums, square_sums])

        hooks = [
            batchnorm.register_forward_pre_hook(accumulate_moments)
            for batchnorm in find_blocks(network, nn.BatchNorm)
            if not has_frozen_statistics(batchnorm)
        ]
        with mx.autograd.train_mode():
            for views in batches:
                network(mx.nd.array(self.convert_views(views), self.devices[0]))
        for hook in hooks:
            hook.detach()
        mx.nd.waitall()
        return dict(moment_sums)

    def predict_logits(
        self, weights: Arrays, batches: Iterable[np.ndarray]
    ) -> Iterator[np.ndarray]:
        network = self._load_evaluation_network(weights)
        for views in batches:
            yield network(mx.nd.array(self.convert_views(views), self.devices[0]))[0].asnumpy()

    @cached_property
    def _evaluation_network(self) -> MultiViewNet:
        """A second network for all views of the rig. It is unhybridized, so that its hooks run."""
        return self._create_network(self._viewpoints)

    def _load_evaluation_network(self, weights: Arrays) -> MultiViewNet:
        self._evaluation_network.initialize_weights(weights, self.devices[:1])
        return self._evaluation_network

    def _update_weights(
        self,
        micro_batches: Iterable[MicroBatch],
        batch_size: int,
        learning_rates: dict[str, float],
        statistic_names: list[str],
        is_stem_trainable: bool,
    ) -> Any:
        if is_stem_trainable != self._is_stem_trainable:
            self._is_stem_trainable = is_stem_trainable
            self._hybridize_network()
        totals, gradients = self._accumulate_gradients(micro_batches, list(learning_rates))
        replica_count = self.device_count * self.process_group.world_size
        statistics = {
            name: self._sum_over_devices(name) / replica_count
            for name in statistic_names
            if replica_count > 1
        }
        self.process_group.sum_across_workers(
            [totals, *(gradients[name] for name in learning_rates), *statistics.values()]
        )
        self._apply_gradients(gradients, batch_size, learning_rates)
        self._set_weights(statistics)
        return totals

    def _attach_network(self, network: MultiViewNet) -> None:
        self.network, self._parameters = network, network.get_named_parameters()
        # Opened on first use, because its key depends on weights that `load_state` may replace.
        self._stem_cache: StemCache | None = None
        if self.recipe.arithmetic == "bfloat16":
            enable_bfloat16_convolutions(network)
        if self.recipe.fixed_batchnorm:
            freeze_batchnorm_statistics(network)
        self._hybridize_network()

    def _hybridize_network(self) -> None:
        """Hybridize the network as one graph or, if the stem is frozen, as stem and trunk.

        One graph uses less memory. Two keep a frozen stem out of autograd's recording.
        """
        network = self.network
        network.hybridize(False)
        blocks: list[Any] = [network] if self._is_stem_trainable else [network.stem, network.trunk]
        for block in blocks:
            block.hybridize(static_alloc=True, static_shape=True)

    def _accumulate_gradients(
        self, micro_batches: Iterable[MicroBatch], parameter_names: list[str]
    ) -> tuple[Any, dict[str, Any]]:
        """Run `micro_batches`, and return [loss, correct count] and the gradients by name.

        Both are summed on the first device. Only the gradients of `parameter_names` are returned.
        """
        first_device = self.devices[0]
        gradients: dict[str, Any] = {}
        totals = mx.nd.zeros(2, first_device)
        for micro_batch in micro_batches:
            if micro_batch.device_index == 0:
                mx.nd.waitall()  # otherwise MXNet would queue every micro-batch's views at once
            totals += self._run_forward_backward(micro_batch).as_in_context(first_device)
            for name in parameter_names:
                gradient = self._parameters[name].grad(self.devices[micro_batch.device_index])
                if name in gradients:
                    gradients[name] += gradient.as_in_context(first_device)
                else:
                    gradients[name] = gradient.copyto(first_device)
        # BatchNorm's backward pass writes its statistics without informing MXNet's scheduler.
        mx.nd.waitall()
        for name in parameter_names:
            if name not in gradients:  # this worker's shard of a small batch was empty
                gradients[name] = mx.nd.zeros_like(self._momentum[name])
        return totals, gradients

    def _run_forward_backward(self, micro_batch: MicroBatch) -> Any:
        """Compute the gradients of `micro_batch`, and return [summed loss, correct count]."""
        device, network = self.devices[micro_batch.device_index], self.network
        labels = mx.nd.array(micro_batch.labels, device)
        class_count = network.trunk.classifier.weight.shape[0]
        smoothing = self.recipe.label_smoothing
        targets = mx.nd.one_hot(labels, class_count) * (1 - smoothing) + smoothing / class_count
        mx.random.seed(micro_batch.dropout_seed, device)
        if self._is_stem_trainable:
            trainable_block, inputs = network, mx.nd.array(micro_batch.views, device)
        else:
            trainable_block, inputs = (
                network.trunk,
                self._run_frozen_stem(micro_batch.views, device),
            )
        with mx.autograd.record():
            logits, _ = trainable_block(inputs)
            loss = -(targets * logits.log_softmax()).sum()  # Equation 18: cross-entropy
        loss.backward()
        return mx.nd.concat(loss, (logits.argmax(axis=1) == labels).sum(), dim=0)

    def _run_frozen_stem(self, views: np.ndarray, device: Any) -> Any:
        stem = self.network.stem
        if not self._stem_cache_directory:
            return stem(mx.nd.array(views, device))
        if self._stem_cache is None:
            self._stem_cache = StemCache(
                self._stem_cache_directory,
                lambda images: stem(mx.nd.array(images, device)).asnumpy(),
                self._get_stem_weights(),
                views.shape[-1],
            )
        return mx.nd.array(self._stem_cache.get_features(views), device)

    def _sum_over_devices(self, parameter_name: str) -> Any:
        replicas = self._parameters[parameter_name].list_data()
        return mx.nd.add_n(*(replica.copyto(self.devices[0]) for replica in replicas))

    def _apply_gradients(
        self, gradients: dict[str, Any], batch_size: int, learning_rates: dict[str, float]
    ) -> None:
        for name, gradient in gradients.items():
            weight, *replicas = self._parameters[name].list_data()
            mx.nd.sgd_mom_update(
                weight,
                gradient,
                self._momentum[name],
                lr=learning_rates[name],
                momentum=self.recipe.momentum,
                wd=self.recipe.weight_decay,
                rescale_grad=1 / batch_size,
                out=weight,
            )
            for replica in replicas:
                weight.copyto(replica)

    def _get_weights(self) -> dict[str, Any]:
        return {name: parameter.list_data()[0] for name, parameter in self._parameters.items()}

    def _set_weights(self, weights: dict[str, Any]) -> None:
        for name, weight in weights.items():
            self._parameters[name].set_data(weight)

    def _to_numpy(self, array: Any) -> np.ndarray:
        return array.asnumpy()

    def _from_numpy(self, array: np.ndarray) -> Any:
        return mx.nd.array(array, self.devices[0])
