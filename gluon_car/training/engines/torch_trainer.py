"""The training step on PyTorch, which executes the graph that the Gluon blocks export."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gluon_car.base.concurrency import get_cpu_count
from gluon_car.base.cuda import Device
from gluon_car.models.mxnet_compat import mx
from gluon_car.models.network import MultiViewNet
from gluon_car.models.onnx_export import OUTPUT_NAMES, trace_model, verify_outputs
from gluon_car.store.model_file import strip_weights
from gluon_car.torch_engine.devices import (
    configure_cudnn,
    retain_freed_memory,
    to_torch_device,
    upload_array,
)
from gluon_car.torch_engine.module import INPUT_NAME, GraphModule
from gluon_car.training.data_loader import MicroBatch
from gluon_car.training.engines.distributed import ProcessGroup
from gluon_car.training.engines.stem_cache import StemCache
from gluon_car.training.engines.trainer import Arrays, NetworkFactory, Trainer
from gluon_car.training.recipes import Recipe

_MAX_LOADER_THREAD_COUNT = 6  # each holds two micro-batches in the GPU's memory


class TorchTrainer(Trainer):
    """Trains on one `device`. `network` is on the CPU, and only supplies the graph and the weights.

    Raises UserError if the engine cannot execute the graph, or if its outputs differ from Gluon's.
    """

    def __init__(
        self,
        network: MultiViewNet,
        viewpoints: np.ndarray,
        create_network: NetworkFactory,
        recipe: Recipe,
        process_group: ProcessGroup,
        *,
        device: Device,
        image_size: int,
        should_compile: bool = False,
        stem_cache_directory: Path | None = None,
    ) -> None:
        super().__init__(network, viewpoints, create_network, recipe, process_group)
        self._device, self._image_size = to_torch_device(device), image_size
        self._stem_cache_directory = stem_cache_directory
        # Only the initial view count is compiled: too few later steps use all views to amortize it.
        self._compiled_view_count = should_compile and recipe.get_view_count(0, len(viewpoints))
        if device.kind == "gpu":
            self.loader_thread_count = min(get_cpu_count(), _MAX_LOADER_THREAD_COUNT)
        self._rig_graph = self._export_graph(network, len(viewpoints))
        self._view_count = len(viewpoints)
        self._module = self._create_module(self._rig_graph, network.get_weights())
        self._modules_by_view_count = {self._view_count: self._module}
        with torch.no_grad(), configure_cudnn(should_autotune=False):
            verify_outputs(
                network,
                lambda views: map(self._to_numpy, self._module(self.convert_views(views))),
                (1, self._view_count, 3, image_size, image_size),
            )
        weights = self._get_weights()
        self._momentum.update(
            {name: torch.zeros_like(weights[name]) for name in self._trainable_names}
        )

    @contextmanager
    def apply_engine_settings(self) -> Iterator[None]:
        is_gpu = self._device.type == "cuda"
        with (
            torch.cuda.device(self._device) if is_gpu else retain_freed_memory(),
            configure_cudnn(should_autotune=True) if is_gpu else nullcontext(),
        ):
            yield

    def select_views(self, view_indices: np.ndarray) -> None:
        viewpoints, view_count = self._viewpoints[view_indices], len(view_indices)
        if view_count != self._view_count:
            weights = self._get_weights()
            if view_count not in self._modules_by_view_count:
                self._modules_by_view_count[view_count] = self._create_sampled_module(viewpoints)
            self._module, self._view_count = self._modules_by_view_count[view_count], view_count
            self._set_weights(weights)
        if view_count < len(self._viewpoints):
            for name in self._module.annotations.camera_constants:
                cameras = self._module.get_buffer(name)
                cameras.copy_(torch.from_numpy(viewpoints).reshape(cameras.shape))

    def convert_views(self, views: np.ndarray) -> Any:
        if self._stem_cache_directory:  # the cache's keys are computed on the CPU
            return torch.from_numpy(views)
        return upload_array(views, self._device)

    @torch.no_grad()
    def measure_batchnorm_inputs(
        self, weights: Arrays, batches: Iterable[np.ndarray], is_stem_trainable: bool
    ) -> Arrays:
        module, moment_sums = self._load_evaluation_module(weights), defaultdict[str, Any](float)
        stem_names = [name for name in weights if name.partition(".")[0] in self._stem_block_names]
        for views in batches:
            with configure_cudnn(should_autotune=False), self._use_training_dtype():
                result = module.run(
                    upload_array(views, self._device),
                    is_training=True,
                    fixed_statistics=() if is_stem_trainable else stem_names,
                )
            for site, mean, variance in zip(
                result.sites, result.means, result.variances, strict=True
            ):
                moments = [torch.ones_like(mean), mean, variance + mean.double() ** 2]
                layer_name = site.mean_name.removesuffix(".running_mean")
                moment_sums[layer_name] += site.sample_count * torch.stack(
                    [moment.double() for moment in moments]
                )
        return {name: self._to_numpy(sums) for name, sums in moment_sums.items()}

    def predict_logits(
        self, weights: Arrays, batches: Iterable[np.ndarray]
    ) -> Iterator[np.ndarray]:
        module = self._load_evaluation_module(weights)
        for views in batches:
            with (
                torch.no_grad(),
                configure_cudnn(should_autotune=False),
                self._use_training_dtype(),
            ):
                logits, _ = module(upload_array(views, self._device))
            yield self._to_numpy(logits.float())

    def _update_weights(
        self,
        micro_batches: Iterable[MicroBatch],
        batch_size: int,
        learning_rates: dict[str, float],
        statistic_names: list[str],
        is_stem_trainable: bool,
    ) -> Tensor:
        variables = self._module.get_variables()
        weights = [variables[name] for name in learning_rates]
        totals, gradients = torch.zeros(2, device=self._device), list[Tensor]()
        for micro_batch in micro_batches:
            labels = torch.from_numpy(micro_batch.labels).to(self._device, non_blocking=True)
            torch.manual_seed(micro_batch.dropout_seed)
            logits = self._compute_logits(micro_batch.views, is_stem_trainable)
            loss = functional.cross_entropy(
                logits, labels, reduction="sum", label_smoothing=self.recipe.label_smoothing
            )
            new_gradients = list(torch.autograd.grad(loss, weights, materialize_grads=True))
            gradients = (
                list(torch._foreach_add(gradients, new_gradients)) if gradients else new_gradients
            )
            totals += torch.stack([loss.detach(), (logits.argmax(1) == labels).sum()])
        # This process's shard of a small batch can be empty.
        gradients = gradients or [torch.zeros_like(weight) for weight in weights]
        momenta = [self._momentum[name] for name in learning_rates]
        with torch.no_grad():
            if self.process_group.world_size > 1:
                statistics = [variables[name] for name in statistic_names]
                for statistic in statistics:
                    statistic /= self.process_group.world_size
                gradients = [gradient.contiguous().clone() for gradient in gradients]
                self.process_group.sum_across_workers([totals, *gradients, *statistics])
            # As in MXNet's `sgd_mom_update`, the momentum includes the learning rate.
            updates = torch._foreach_div(gradients, batch_size)
            torch._foreach_add_(updates, weights, alpha=self.recipe.weight_decay)
            torch._foreach_mul_(updates, list(learning_rates.values()))
            torch._foreach_mul_(momenta, self.recipe.momentum)
            torch._foreach_sub_(momenta, updates)
            torch._foreach_add_(weights, momenta)
        return totals

    def _compute_logits(self, views: Tensor, is_stem_trainable: bool) -> Tensor:
        """Return the logits of `views` in training mode, and update the running statistics."""
        module, should_compile = self._module, self._view_count == self._compiled_view_count
        if is_stem_trainable:
            inputs, input_name = views.to(self._device), INPUT_NAME
        else:
            inputs, input_name = (
                self._run_frozen_stem(views, should_compile),
                module.annotations.stem_output,
            )
        with self._use_training_dtype():
            result = module.run(
                inputs,
                is_training=True,
                fixed_statistics=self._weight_names if self.recipe.fixed_batchnorm else (),
                input_name=input_name,
                output_names=OUTPUT_NAMES[:1],
                should_compile=should_compile,
            )
        module.update_running_statistics(result)
        return result.outputs[0].float()

    def _run_frozen_stem(self, views: Tensor, should_compile: bool) -> Tensor:
        if not self._stem_cache_directory:
            return self._run_stem(views, should_compile)
        features = torch.from_numpy(self._stem_cache.get_features(views.numpy()))
        dtype = getattr(torch, self.recipe.arithmetic)
        return features.to(self._device, dtype, memory_format=torch.channels_last)

    @torch.no_grad()
    def _run_stem(self, views: Tensor, should_compile: bool = False) -> Tensor:
        with self._use_training_dtype():
            return self._module.run(
                views.to(self._device),
                is_training=False,
                output_names=(self._module.annotations.stem_output,),
                should_compile=should_compile,
            ).outputs[0]

    @cached_property
    def _stem_cache(self) -> StemCache:
        """The stem cache, created lazily since `load_state` can replace the weights in its key."""
        assert self._stem_cache_directory
        return StemCache(
            self._stem_cache_directory,
            lambda views: self._to_numpy(self._run_stem(torch.from_numpy(views)).float()),
            self._get_stem_weights(),
            self._image_size,
        )

    def _use_training_dtype(self) -> torch.autocast:
        is_bfloat16 = self.recipe.arithmetic == "bfloat16"
        return torch.autocast(self._device.type, torch.bfloat16, enabled=is_bfloat16)

    def _export_graph(self, network: MultiViewNet, view_count: int) -> bytes:
        model = trace_model(
            network, (view_count, 3, self._image_size, self._image_size), OUTPUT_NAMES
        )
        return strip_weights(model.SerializeToString(), self._weight_names)

    def _create_module(
        self, graph: bytes, weights: Arrays, has_variable_cameras: bool = False
    ) -> GraphModule:
        module = GraphModule(graph, weights, has_variable_cameras=has_variable_cameras).eval()
        return module.to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _create_sampled_module(self, viewpoints: np.ndarray) -> GraphModule:
        """Export and return a module for `viewpoints`, a subset of the rig's cameras."""
        network = self._create_network(viewpoints)
        network.initialize_weights({}, [mx.cpu()])
        graph = self._export_graph(network, len(viewpoints))
        return self._create_module(graph, network.get_weights(), has_variable_cameras=True)

    @cached_property
    def _evaluation_module(self) -> GraphModule:
        return self._create_module(self._rig_graph, self.get_model_weights())

    def _load_evaluation_module(self, weights: Arrays) -> GraphModule:
        state = {name: torch.from_numpy(weight) for name, weight in weights.items()}
        self._evaluation_module.load_state_dict(state)
        return self._evaluation_module

    def _get_weights(self) -> dict[str, Tensor]:
        variables = self._module.get_variables()
        return {name: variables[name].detach() for name in self._weight_names}

    def _set_weights(self, weights: dict[str, Tensor]) -> None:
        destinations = self._get_weights()
        for name, weight in weights.items():
            destinations[name].copy_(weight)

    def _to_numpy(self, array: Tensor) -> np.ndarray:
        return array.to("cpu", copy=True, memory_format=torch.contiguous_format).numpy()

    def _from_numpy(self, array: np.ndarray) -> Tensor:
        layout = torch.channels_last if array.ndim == 4 else torch.contiguous_format
        return torch.tensor(array).to(self._device, memory_format=layout)
