"""One training step, with compiled blocks and CUDA graphs where those work.

Under torchrun, several processes take each step together. Each of them is called a rank.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
import torch.distributed as distributed
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ccs_cli.decoders.device import pick_device, seed_device, usable_gpus
from ccs_cli.decoders.tensors import Tensors
from ccs_cli.errors import OptionError
from ccs_cli.training.data import Crops
from ccs_cli.training.objectives.base import Objective
from ccs_cli.training.optimiser import Optimiser
from ccs_cli.training.settings import Settings

_WARM_UP_STEPS = 3  # before a graph is captured, as torch's guide has it


def _device_of_rank(choice: str) -> torch.device:
    """The device on which this process trains."""
    device = pick_device(choice, int(os.environ.get("LOCAL_RANK", 0)))
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if device.type == "cuda" and ranks > (gpus := len(usable_gpus())):
        raise OptionError(
            f"{ranks} ranks need a GPU each, and this machine has {gpus} that torch can use"
        )
    if device.type == "mps" and distributed.is_torchelastic_launched():
        raise OptionError(
            "ranks cannot share gradients on MPS; train without torchrun, or with --device cpu"
        )
    return device


@contextmanager
def process_group(device_choice: str) -> Iterator[torch.device]:
    """Yields this rank's device. Under torchrun it joins the others, unless the caller has."""
    device = _device_of_rank(device_choice)
    joins = distributed.is_torchelastic_launched() and not distributed.is_initialized()
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        if joins:
            has_nccl = device.type == "cuda" and distributed.is_nccl_available()  # Windows lacks it
            distributed.init_process_group("nccl" if has_nccl else "gloo")
        try:
            yield device
        finally:
            if joins:
                distributed.destroy_process_group()


def rank() -> int:
    """The number of this process, which is 0 outside torchrun."""
    return distributed.get_rank() if distributed.is_initialized() else 0


def world_size() -> int:
    """The number of processes that train together."""
    return distributed.get_world_size() if distributed.is_initialized() else 1


def max_over_ranks(values: list[float], device: torch.device) -> list[float]:
    """The largest of each value among all ranks, so that they all take the same decisions."""
    if not distributed.is_initialized():
        return values
    shared = torch.tensor(values, dtype=torch.float64, device=device)
    distributed.all_reduce(shared, distributed.ReduceOp.MAX)
    return shared.tolist()


class Trainer:
    """Takes the steps of a run. `notify` is told if compiling fails."""

    def __init__(
        self,
        settings: Settings,
        objective: Objective,
        crops: Crops,
        compile_blocks: bool,
        notify: Callable[[str], None],
    ) -> None:
        self.settings = settings
        self.crops = crops
        self.notify = notify
        self.network = objective.network
        self.device = crops.pixels.device
        has_ranks = distributed.is_initialized()
        self.objective = DistributedDataParallel(objective) if has_ranks else objective
        self.optimiser = Optimiser(settings, self.network, objective.options.low_precision)
        # What a checkpoint holds, by the prefix of the tensors' names.
        self.parts: dict[str, nn.Module | Optimiser] = {
            "network": self.network,
            "optimiser": self.optimiser,
        }
        # For each number and side of crops, a function that replays a step.
        self.graphs: dict[tuple[int, int], Callable[[], None]] = {}
        may_use_graphs = self.network.tuned and objective.fits_a_graph
        self.use_graphs = self.device.type == "cuda" and may_use_graphs and not has_ranks
        self.loss_and_psnr = torch.zeros(2, device=self.device)  # of the last step
        self.compiled = compile_blocks  # whether steps run compiled blocks
        self.uncompiled = list(self.network.compilable())  # the first such step compiles these

    def state(self) -> Tensors:
        """A copy of every tensor that a step changes."""
        return {
            f"{prefix}.{name}": tensor.cpu().numpy().copy()
            for prefix, part in self.parts.items()
            for name, tensor in part.state_dict().items()
        }

    def restore(self, state: Tensors) -> None:
        """Takes back a `state`. It copies into the tensors in place, so that graphs stay valid."""
        for prefix, part in self.parts.items():
            stored = {name: torch.tensor(state[f"{prefix}.{name}"]) for name in part.state_dict()}
            part.load_state_dict(stored)

    def _backward(self, rgb: Tensor, compiled: bool) -> tuple[Tensor, Tensor]:
        """Computes the gradients for these crops, and returns the loss and the PSNR."""
        self.network.zero_grad()
        while compiled and self.uncompiled:
            self.uncompiled.pop().compile(dynamic=False)
        with torch.compiler.set_stance("default" if compiled else "force_eager"):
            loss, psnr = self.objective(rgb)
            loss.backward()
        return loss.detach(), psnr

    def _backward_compiled_if_possible(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        # Small crops are too rare to repay compiling for them.
        if not self.compiled or rgb.shape[1] < self.settings.usual_side:
            return self._backward(rgb, False)
        try:
            return self._backward(rgb, True)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            # Compilers fail in many ways. If the fault is the network's, it comes again below.
            reason = str(error).strip().partition("\n")[0]
        self.compiled = False
        result = self._backward(rgb, False)
        self.notify(f"training goes on without compiling, which failed: {reason}")
        return result

    def step_on_device(self, count: int, side: int) -> None:
        """Cuts crops and learns from them. This is the part of a step that a graph can hold."""
        loss, psnr = self._backward_compiled_if_possible(self.crops(count, side))
        self.optimiser.step()
        self.loss_and_psnr.copy_(torch.stack([loss, psnr]))

    def _capture(self, count: int, side: int) -> Callable[[], None]:
        """Records a step as a CUDA graph, and undoes the warm-up's changes to the state."""
        before = self.state()
        stream = torch.cuda.Stream()
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_STEPS):
                self.step_on_device(count, side)
        torch.cuda.current_stream().wait_stream(stream)
        self.network.zero_grad()
        with torch.cuda.graph(graph):
            self.step_on_device(count, side)
        self.restore(before)
        return graph.replay

    def __call__(self, step: int, progress: float) -> list[float]:
        """Takes a step and returns its loss and PSNR."""
        shape = self.settings.batch_shape(step)
        self.crops.prepare(step)
        self.optimiser.schedule.fill_(self.settings.schedule(step, progress))
        if self.use_graphs and shape not in self.graphs:
            self.graphs[shape] = self._capture(*shape)
        # Each step has its own seed, so neither a resume nor a warm-up shifts the random numbers.
        rng = np.random.default_rng([self.settings.seed, step, rank()])
        seed_device(self.device, int(rng.integers(1 << 62)))
        if self.use_graphs:
            self.graphs[shape]()
        else:
            self.step_on_device(*shape)
        if distributed.is_initialized():
            distributed.all_reduce(self.loss_and_psnr.div_(world_size()))
        return self.loss_and_psnr.tolist()
