"""How much more a process may put on the device on which it runs a model."""

from dataclasses import dataclass

import psutil
import torch

_GPU_SHARE = 0.9  # torch's allocator cannot use all that it has reserved
_SPARE_BYTES = 2e8  # for logits and the like


@dataclass(frozen=True)
class Room:
    device: str
    host_bytes: float  # the most that the process may have resident

    def free(self) -> float:
        if self.device == "cpu":
            own = self.host_bytes - psutil.Process().memory_info().rss
            return min(own, psutil.virtual_memory().available) - _SPARE_BYTES
        unused, total = torch.cuda.mem_get_info()
        allowed = min(unused + torch.cuda.memory_reserved(), total * torch.cuda.get_per_process_memory_fraction())
        return _GPU_SHARE * allowed - torch.cuda.memory_allocated() - _SPARE_BYTES
