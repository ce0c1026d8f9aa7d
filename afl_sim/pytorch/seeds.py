"""Makes the weights that PyTorch draws follow a run's seed."""

import contextlib
import copy
import hashlib
from collections.abc import Callable, Iterator

import torch


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """New modules get the same weights in every process. PyTorch's own stream is left as it is."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        yield


class Redraw:
    """Of a module that `make` gave under the seed 0."""

    def __init__(self, module: torch.nn.Module, make: Callable[[], torch.nn.Module]) -> None:
        self._drawn, self._make = _digests(module), make

    def __call__(self, module: torch.nn.Module, seed: int) -> torch.nn.Module:
        """A copy as that seed gives it. Arrays that have been changed since stay as they are."""
        untouched = {name for name, _ in _digests(module).items() & self._drawn.items()}
        if not (seed and untouched):
            return module
        with seeded(seed):
            fresh, module = self._make().state_dict(), copy.deepcopy(module)
        module.load_state_dict({name: fresh[name] for name in untouched}, strict=False)
        return module


def _digests(module: torch.nn.Module) -> dict[str, bytes]:
    return {
        name: hashlib.sha1(value.cpu().contiguous().reshape(-1).view(torch.uint8).numpy()).digest()
        for name, value in module.state_dict().items()
        if torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value)
    }
