"""The GPUs of the stand-in's machine."""

import os
from types import SimpleNamespace


class NVMLError(Exception):
    pass


def nvmlInit():
    if not nvmlDeviceGetCount():
        raise NVMLError("Driver Not Loaded")


def nvmlDeviceGetCount():
    return int(os.environ.get("STANDIN_GPUS", 2))


def nvmlDeviceGetHandleByIndex(index):
    return index


def nvmlDeviceGetUUID(handle):
    return f"GPU-{handle}"


def nvmlDeviceGetName(handle):
    return "stand-in GPU"


def nvmlDeviceGetCudaComputeCapability(handle):
    return divmod(int(os.environ.get("STANDIN_SM", 90)), 10)


def nvmlDeviceGetMemoryInfo(handle):
    if os.environ.get("STANDIN_MEMORY") == "unified":  # as on a DGX Spark
        raise NVMLError("Not Supported")
    with open("/proc/self/statm") as pages:
        return SimpleNamespace(total=80 << 30, used=int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE"))
