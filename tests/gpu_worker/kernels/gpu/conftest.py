import importlib.util

import torch

if importlib.util.find_spec("triton") is None:
    collect_ignore_glob = ["test_*.py"]
elif not torch.cuda.is_available():
    from gpu_worker.kernels.gpu.interpreter import use_interpreter

    use_interpreter()
