"""Smoke tests of MXNet on this machine's CPU and GPUs. A failure raises MXNet's exception."""

from gluon_car.models.mxnet_compat import import_gluoncv, mx


def probe_mxnet() -> str:
    """Import GluonCV and run one operator on the CPU. Return a description of the MXNet build."""
    import_gluoncv()
    mx.nd.ones(2).sum().wait_to_read()
    build_target = "GPUs" if mx.runtime.Features().is_enabled("CUDA") else "CPUs"
    return f"GluonCV, and MXNet {mx.__version__} for {build_target}"


def probe_gpu(device_id: int) -> None:
    """Run one operator on GPU `device_id`."""
    mx.nd.ones(2, mx.gpu(device_id)).sum().wait_to_read()
