"""Activation memory on a CPU is kept while a pipeline is open, and given back when it closes."""

from tests.support.commands import python


def test_freed_memory_is_used_again_on_any_thread_until_the_device_closes():
    code = """
        import resource
        from concurrent.futures import ThreadPoolExecutor

        import psutil
        import torch

        from ait_diffusion.runtime.device.device import Device

        def page_faults():
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            torch.ones(128 << 20, dtype=torch.uint8)
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

        device, resident = Device(torch.device("cpu")), psutil.Process().memory_info().rss
        with ThreadPoolExecutor(1) as thread:
            faults = [thread.submit(page_faults).result() for _ in range(12)]
        assert faults[-1] < faults[0] / 10, faults
        device.close()
        assert psutil.Process().memory_info().rss < resident + (32 << 20)
    """
    python(code, env={"OMP_NUM_THREADS": "1"})
