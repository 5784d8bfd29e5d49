"""Where a call's time on the GPU goes, by kernel. Without a GPU, torch's operators stand in."""

from collections import Counter
from collections.abc import Callable

import torch
from tables import print_head, print_row
from torch.autograd import DeviceType
from torch.profiler import profile

#: The CUDA engines' and Triton's. Beside the first, the second only repairs.
_ATTENTION = ("attend", "attend_tiles")
_CALLS = 5


def print_table(title: str, call: Callable[[], object]) -> None:
    """The mean of a few calls. The profiler may slow launches for good, so time nothing later."""
    on_gpu = torch.cuda.is_available()
    with profile(acc_events=True) as profiler:
        for _ in range(_CALLS):
            call()
    microseconds: Counter[str] = Counter()
    launches: Counter[str] = Counter()
    for event in profiler.events():
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU):
            own = event.time_range.elapsed_us() if on_gpu else event.self_cpu_time_total
            microseconds[event.name] += own
            launches[event.name] += 1
    if not (total := microseconds.total()):
        raise SystemExit("torch.profiler saw no kernel. It needs CUPTI.")
    print_head(title, "ms", "Share", "Launches")
    for name, own in microseconds.most_common():
        cells = f"{own / 1000 / _CALLS:.3f}", f"{own / total:.1%}", f"{launches[name] / _CALLS:g}"
        print_row(f"`{name[:80]}`", *cells)
    longest = microseconds.most_common(1)[0][0]
    main = next((name for name in _ATTENTION if name in microseconds), longest)
    copies = sum(n for name, n in launches.items() if name.startswith(("Memcpy", "Memset")))
    print(
        f"\n{total / 1000 / _CALLS:.3f} ms in {(launches.total() - copies) / _CALLS:g} launches "
        f"and {copies / _CALLS:g} copies or fills; {1 - microseconds[main] / total:.0%} of it "
        f"outside `{main[:80]}`."
    )
