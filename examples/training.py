"""The training recipe that the demos and the benchmarks share."""

import math
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

import torch_ltmatmul as lt

VOCABULARY = 256  # a token is a byte
HEAD_WIDTH = 64

Model = TypeVar("Model", bound=nn.Module)


def draw_batches(text: bytes, count: int, batch: int, context: int, seed: int) -> Tensor:
    """Random windows of the text, `[count, batch, context + 1]`, as bytes."""
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, context + 1, 1)
    generator = torch.Generator().manual_seed(seed)
    return windows[torch.randint(len(windows), (count, batch), generator=generator)]


class Trainer(Generic[Model]):
    """AdamW with clipping, under bf16 autocast on a GPU. A step never waits for the GPU."""

    def __init__(self, model: Model, learning_rate: float, capturable: bool = False) -> None:
        self.model = model
        self._peak_rate = learning_rate
        # A tensor, so that a step that was captured in a CUDA graph follows the schedule.
        self._rate = torch.tensor(learning_rate, device=next(model.parameters()).device)
        self._optimizer = torch.optim.AdamW(
            model.parameters(), self._rate, betas=(0.9, 0.95), fused=True, capturable=capturable
        )

    def schedule(self, index: int, steps: int) -> None:
        """Sets the learning rate of a step: a ramp over the first tenth, and a cosine decay."""
        ramp = min(1, 10 * (index + 1) / steps)
        self._rate.fill_(self._peak_rate * ramp * math.cos(0.5 * math.pi * index / steps))

    def loss(self, batch: Tensor) -> Tensor:
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=batch.is_cuda):
            loss: Tensor = self.model(batch.long())
        return loss

    def step(self, batch: Tensor) -> Tensor:
        loss = self.loss(batch)
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()

    def explain(self, batch: Tensor) -> lt.Explanation:
        """Our GEMMs in one forward and backward. The model stays as it is."""
        gemms = lt.explain(lambda: torch.autograd.backward(self.loss(batch)))
        self._optimizer.zero_grad()
        return gemms

    def bytes_kept(self, batch: Tensor) -> int:
        """What one forward keeps for its backward, apart from the parameters."""
        sizes = {}

        def count(tensor: Tensor) -> Tensor:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            self.loss(batch)
        for parameter in self.model.parameters():
            sizes.pop(parameter.untyped_storage().data_ptr(), None)
        return sum(sizes.values())

    @torch.no_grad()
    def evaluate(self, batches: Tensor) -> float:
        return torch.stack([self.loss(batch) for batch in batches]).mean().item()
