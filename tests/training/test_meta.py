"""CUDA's paths without a GPU: tensors on torch's `meta` device have shapes but no values.

Reading one, which on a GPU would wait for it, is an error. So is mixing one with a CPU's tensor.
"""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ccs_cli
from ccs_cli.codec.models import build_network, find_weights, load_network, sensor_for
from ccs_cli.codec.table import GENERAL_MODEL, MATRIX_MODEL, built_in_names
from ccs_cli.decoders.estimator import upload
from ccs_cli.decoders.mrb.general import GeneralNetwork
from ccs_cli.images.planes import tiles
from ccs_cli.sensing.sensor import Measurements
from ccs_cli.training.data import Crops
from ccs_cli.training.objectives.base import ObjectiveOptions
from ccs_cli.training.settings import Settings, for_matrix
from ccs_cli.training.trainer import Trainer

META = torch.device("meta")


def check_as_fused_adam_does(*lists):
    """On CUDA, a parameter, its gradient and its moments must lie alike in memory."""
    for tensors in zip(*lists, strict=True):
        layouts = {
            tuple(step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1)
            for x in tensors
        }
        assert len(layouts) == 1


class OneDevice(TorchDispatchMode):
    """Many of torch's meta kernels do not look at their arguments' devices, as CUDA's do."""

    def __init__(self, uploads, waits=False):
        """With `waits`, any value that is read is 1."""
        super().__init__()
        self.uploads, self.waits = uploads, waits
        self.kernels = []  # each call that is not a view or an allocation, with its shapes

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if (
            self.waits
            and function is torch.ops.aten._local_scalar_dense.default
            and arguments[0].is_meta
        ):
            return torch.ones((), dtype=arguments[0].dtype).item()
        if function is torch.ops.aten._fused_adam_.tensor_lr:  # it has no meta kernel
            result = check_as_fused_adam_does(*arguments[:4])
        else:
            result = function(*arguments, **(options or {}))
        tensors = [
            leaf
            for leaf in tree_leaves((arguments, options, result))
            if isinstance(leaf, torch.Tensor)
        ]
        if not (function.is_view or any(word in str(function) for word in ("view", "empty"))):
            self.kernels.append((function, [tensor.shape for tensor in tensors]))
        mixed = any(tensor.is_meta for tensor in tensors) and any(
            tensor.is_cpu and tensor.ndim for tensor in tensors
        )
        assert not mixed or (self.uploads and function is torch.ops.aten._to_copy.default), function
        return result


def weights_of(name):
    if name == MATRIX_MODEL:
        matrix = ccs_cli.sensing_matrix("gaussian", "1/16", block=16)
        return for_matrix(matrix, find_weights(GENERAL_MODEL))
    return find_weights(name)


def trainer_on_meta(config, network):
    settings = Settings("photos", config, steps=1)
    objective = settings.objective(network, ObjectiveOptions()).to(META)
    return Trainer(settings, objective, Crops([], 32, True, 0, META), False, print)


def test_the_check_notices_a_tensor_on_the_cpu_and_a_wait():
    x = torch.empty(1, 1, 4, 4, device=META)
    with OneDevice(uploads=False):
        with pytest.raises((AssertionError, RuntimeError)):
            torch.conv2d(x, torch.ones(1, 1, 3, 3))
        with pytest.raises(AssertionError):
            torch.ones(3).to(META)
        with pytest.raises(RuntimeError):
            bool(x.any())


@pytest.mark.parametrize("name", sorted({*built_in_names(), MATRIX_MODEL} - {GENERAL_MODEL}))
def test_a_training_step_stays_on_the_device(name):
    weights = weights_of(name)
    config = replace(weights.config, blocks=2)
    network = load_network(weights) if name == MATRIX_MODEL else build_network(config)
    trainer = trainer_on_meta(config, network)
    with OneDevice(uploads=not trainer.objective.fits_a_graph):
        trainer.step_on_device(7, 32)
    assert all(parameter.grad.is_meta for parameter in trainer.optimiser.parameters)


def test_a_step_of_the_general_decoder_fits_a_graph_of_few_kernels():
    config = find_weights(GENERAL_MODEL).config
    trainer = trainer_on_meta(config, build_network(config))
    assert trainer.objective.fits_a_graph
    shape = trainer.settings.on_cuda().batch, trainer.settings.usual_side
    with OneDevice(uploads=True) as warm_up:
        trainer.step_on_device(*shape)
    with OneDevice(uploads=False) as step:
        trainer.step_on_device(*shape)
    assert 3000 < len(step.kernels) <= 5500
    assert all(parameter.grad.is_meta for parameter in trainer.optimiser.parameters)
    # But for its start, the warm-up made the same calls with the same shapes.
    assert warm_up.kernels[-5000:] == step.kernels[-5000:]


@pytest.mark.parametrize("name", [*built_in_names(), MATRIX_MODEL])
def test_a_batch_of_tiles_stays_on_the_device(name, small, monkeypatch):
    monkeypatch.setattr(GeneralNetwork, "_is_flat", lambda self, posed: False)
    weights = weights_of(name)
    (page,) = ccs_cli.encode(small[:32, :64], model=weights).pages
    network = load_network(weights).requires_grad_(False).eval().to(META)
    ((down, across),) = tiles(32, 64, page.header.grid.block, 64, 0)
    count = 2 if network.batches else 1
    planes = [
        Measurements.joined([plane] * count)
        for plane in sensor_for(weights).measurements(page, down, across)
    ]
    may_wait = isinstance(network, GeneralNetwork) or not network.batches
    with torch.no_grad(), OneDevice(uploads=True, waits=may_wait):
        planes = [
            upload(replace(plane, operator=network.own(plane.operator)), META) for plane in planes
        ]
        decoded = torch.stack(network.reconstruct(planes, False, False))
    assert decoded.is_meta and decoded.shape == (3, count, 32, 64)
