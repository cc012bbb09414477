"""The state of a run of training, in a file from which it can go on. Nothing in it is pickled."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from bitline._base.types import Array
from bitline.data.array_files import read_arrays, write_arrays
from bitline.errors import BitlineError


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    run: bytes  # a digest of the model, the chip, the data and the flags

    def save(self, step: int, module: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        tensors = {f"module.{name}": x for name, x in module.state_dict().items()}
        for number, state in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{number}.{name}": x for name, x in state.items()}
        arrays = {name: x.cpu().numpy() for name, x in tensors.items()}
        facts = {"run": np.frombuffer(self.run, np.uint8), "step": np.array(step)}
        write_arrays(self.path, arrays | facts)

    def restore(self, module: torch.nn.Module, optimizer: torch.optim.Optimizer) -> int:
        """Return the steps that are done, which is 0 if there is no file."""
        if not self.path.exists():
            return 0
        advice = "delete it to start again, or choose another output"
        try:
            arrays = read_arrays(self.path)
            is_same, step = arrays.pop("run").tobytes() == self.run, int(arrays.pop("step"))
            if is_same:
                _load(arrays, module, optimizer)
                return step
        except (BitlineError, LookupError, ValueError, TypeError, RuntimeError):
            raise BitlineError(f"{self.path} is corrupt, or is no checkpoint: {advice}") from None
        raise BitlineError(
            f"{self.path} is the checkpoint of a run with another model, chip, data or flags: "
            f"repeat that command to finish it, {advice}"
        )


def _load(
    arrays: dict[str, Array], module: torch.nn.Module, optimizer: torch.optim.Optimizer
) -> None:
    of_module, of_optimizer = {}, dict[int, dict[str, torch.Tensor]]()
    for key, array in arrays.items():
        owner, _, name = key.partition(".")
        if owner == "module":
            of_module[name] = torch.tensor(array)
        else:
            number, _, name = name.partition(".")
            of_optimizer.setdefault(int(number), {})[name] = torch.tensor(array)
    module.load_state_dict(of_module)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": of_optimizer})
