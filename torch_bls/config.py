"""What is installed."""

import torch
import torch_geometric

from .ops.library import describe

__version__ = "0.1.0"


def show_config() -> None:
    """Prints the versions in use, and which kernels serve each device.

    Where a device has no compiled kernels, its line gives the cause and the remedy.

    Example:
        >>> import torch_bls
        >>> torch_bls.show_config()
        torch_bls        ...
        torch            ...
        torch_geometric  ...
        CPU kernels      compiled (...)
        CUDA kernels     ...
    """
    print(f"torch_bls        {__version__}")
    print(f"torch            {torch.__version__}, {torch.get_num_threads()} threads")
    print(f"torch_geometric  {torch_geometric.__version__}")
    print(f"CPU kernels      {describe(torch.device('cpu'))}")
    if not torch.cuda.is_available():
        reason = "torch sees no GPU" if torch.version.cuda else "torch has no CUDA"
        print(f"CUDA kernels     none: {reason}")
        return
    for index in range(torch.cuda.device_count()):
        print(f"CUDA kernels     {index}: {describe(torch.device('cuda', index))}")
