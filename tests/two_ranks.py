"""One of two processes that run tiny models under Ulysses, over gloo on this machine's CPU.

    python two_ranks.py FOLDER COMFYUI RANK

diffusers and xfuser are the real ones, less their checks for a GPU. The results go to FOLDER.
"""

import contextlib
import importlib
import json
import runpy
import sys
from dataclasses import astuple
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import diffusers
import diffusers_models as models
import torch
import torch.distributed as dist
from diffusers_models import built
from oracle import distance

ap = runpy.run_path(str(Path(__file__).parents[1] / "standalone.py"))["load_package"]()
FOLDER, COMFYUI, RANK = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
SETTINGS = {
    "exact": {"backend": "PyTorch", "quality": "exact"},
    "sparse": {"backend": "PyTorch", "density": 0.3, "min_tokens": 0, "sparse_start": 0.0},
    "fault": {"backend": "Flash", "quality": "exact"},
}


@contextlib.contextmanager
def flash_that_fails_on_the_second_rank():
    from attention_pilot.backend_loader import loader
    from attention_pilot.backend_loader.backends.flash import Flash2
    from attention_pilot.core.device import describe
    from attention_pilot.kernels import reference

    class Faulty(Flash2):
        def __init__(self):
            self.device, self.partial_problem = describe(torch.device("cpu")), None

        def not_supported_reasons(self, call):
            return iter(())

        def run(self, call):
            return reference.attend(call) * (torch.nan if RANK else 1)

    with mock.patch.dict(loader._loaded, {(Flash2, describe(torch.device("cpu"))): Faulty()}):
        yield


def wide_product(left, right):
    """In float32 a product of half the rows or heads rounds otherwise, which can tip a near tie
    between two blocks."""
    return torch.matmul(left.double(), right.double()).to(left.dtype)


def wide_linear(x, weight, bias=None):
    out = x.double() @ weight.double().T
    return (out if bias is None else out + bias).to(x.dtype)


def compare(alone, together):
    """Each takes settings, or None for no patch, and gives its output and report."""
    dense, found = alone(None)[0], {}
    for name, settings in SETTINGS.items():
        expected = alone(settings)[0] if name == "sparse" else dense
        with flash_that_fails_on_the_second_rank():
            out, report = together(settings)
        found[name] = {
            "off": distance(out, expected),
            "off_dense": distance(out, dense),
            "report": report,
        }
    return found


def patched(model, forward, settings):
    if settings is None:
        return forward(), None
    with ap.patch_diffusers(model, **settings) as handle:
        return forward(), handle.report


def under_diffusers(family, side, ulysses=2, ring=1):
    model, forward = built(family, side=side)
    mesh = dist.device_mesh.init_device_mesh(
        "cpu", (ring, ulysses), mesh_dim_names=("ring", "ulysses")
    )
    config = diffusers.ContextParallelConfig(
        ring_degree=ring, ulysses_degree=ulysses, ulysses_anything=side % 2 == 1, mesh=mesh
    )
    with (
        mock.patch("torch._C._get_accelerator", return_value=torch.device("cpu")),
        mock.patch("torch.accelerator.device_count", return_value=2),
    ):
        model.enable_parallelism(config=config)
    return model, forward


def start_xfuser():
    import yunchang.ring.utils

    yunchang.ring.utils.update_npu_out = None  # xfuser imports it, and this yunchang has none
    import xfuser.envs
    from xfuser.core.distributed import group_coordinator, parallel_state, runtime_state
    from xfuser.core.distributed.attention_backend import AttentionBackendType
    from xfuser.core.long_ctx_attention.hybrid import attn_layer
    from xfuser.model_executor.layers import usp

    usp.PROCESS_GROUP = yunchang.globals.PROCESS_GROUP
    with mock.patch("torch.cuda.is_available", return_value=True):
        importlib.reload(attn_layer)
        importlib.import_module("xfuser.core.long_ctx_attention.ring")
    mock.patch.object(xfuser.envs, "_is_cuda", return_value=False).start()
    mock.patch.object(xfuser.envs, "get_torch_distributed_backend", return_value="gloo").start()
    parallel_state.HAS_LONG_CTX_ATTN = group_coordinator.HAS_LONG_CTX_ATTN = True
    parallel_state.init_distributed_environment(2, RANK, local_rank=RANK, backend="gloo")
    parallel_state.initialize_model_parallel(
        sequence_parallel_degree=2, ulysses_degree=2, backend="gloo"
    )
    sdpa = AttentionBackendType.SDPA
    runtime_state._RUNTIME = SimpleNamespace(
        attention_backend=sdpa, get_cross_attention_backend=lambda: sdpa, fp8_comms=None,
        runtime_config=SimpleNamespace(use_spargeattn_head_balance=False), num_pipeline_patch=1,
        increment_step_counter=lambda: None, max_condition_sequence_length=16,
    )  # fmt: skip


def under_xdit(family, side):
    from xfuser.model_executor.models.transformers import transformer_flux, transformer_wan

    kinds = {
        models.wan: transformer_wan.xFuserWanTransformer3DWrapper,
        models.flux: transformer_flux.xFuserFlux1Transformer2DWrapper,
    }
    return built(family, side=side, kind=kinds[family])


def all_gather(shares, own, group=None):
    """NCCL takes shares of unequal sizes, and gloo does not."""
    shares[RANK].copy_(own)
    for rank, share in enumerate(shares):
        dist.broadcast(share, rank, group)


def declined(model, forward):
    """The ring itself needs a GPU's kernels, and may fail here."""
    with ap.patch_diffusers(model) as handle, contextlib.suppress(ValueError):
        forward()
    return handle.report


def in_raylight(case, settings):
    """The output, and the report with the number of this rank's exchanges."""
    from attention_pilot.nodes.hosts import raylight_worker

    if settings:
        raylight_worker.install(case.model, settings)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        out = case.sample()
    return out, (raylight_worker.remove(case.model) or {}) | {"exchanges": exchange.call_count}


def raylight_case(family, side):
    """The case, and the file of its model. An odd side gives an odd number of tokens."""
    torch.manual_seed(0)
    case = getattr(families, family)()
    case.latent = torch.randn(1, case.latent.shape[1], 3, 18, 2 * side)
    case.text = torch.randn(1, 10, families.TEXT)
    return case, sys.modules[type(case.model.model.diffusion_model).__module__]


def raylight(family, side, seam):
    from attention_pilot.nodes.patch import patch
    from attention_pilot.session.settings import Settings

    def alone(settings):
        return case.sample(settings and patch(case.model, Settings(**settings))), None

    def together(settings):
        with spread(file, seam):
            return in_raylight(case, settings)

    case, file = raylight_case(family, side)
    return compare(alone, together) | {"unpatched": together(None)[1]}


def raylight_layouts(family, side, seam):
    """The lengths and layouts of the long calls in one process and in two, for an odd length."""
    from attention_pilot.nodes.patch import patch
    from attention_pilot.session.settings import Settings

    def spy(self, call, *args):
        if call.seqlen_k > 256:
            seen.append([call.seqlen_q, call.seqlen_k, *astuple(call.layout)])
        return run(self, call, *args)

    case, file = raylight_case(family, side)
    if family == "wan_phantom":
        case.extras = {"context_latents": [torch.randn(1, 16, 1, 6, 10)]}
    seen, run = [], ap.Session.run
    with mock.patch.object(ap.Session, "run", spy):
        case.sample(patch(case.model, Settings(**SETTINGS["sparse"])))
        with spread(file, seam):
            in_raylight(case, SETTINGS["sparse"])
    return seen


def raylight_declined(change=lambda file, layer: None, **options):
    case, file = raylight_case("minimax_h3", 17)
    case.model.model_options["transformer_options"] |= options
    with spread(file, "hooked", change):
        (expected, alone), (out, report) = (
            in_raylight(case, x) for x in (None, SETTINGS["sparse"])
        )
    return {"is_equal": torch.equal(out, expected), "unpatched": alone, "report": report}


def wrap_the_kernel(file, layer):
    own = layer.ring_attn_fn
    layer.ring_attn_fn = lambda *args, **rest: own(*args, **rest) * 2


if __name__ == "__main__":
    from attention_pilot.dispatch import autotune

    autotune.SHORT_CALL_SECONDS = 0.0  # or these tiny calls would go to the host
    torch.set_num_threads(1)
    dist.init_process_group("cpu:gloo", f"file://{FOLDER}/store", rank=RANK, world_size=2)
    dist.all_gather, torch.nn.functional.linear = all_gather, wide_linear
    torch.Tensor.__matmul__ = wide_product
    start_xfuser()
    results = {}
    for engine, under in (("diffusers", under_diffusers), ("xdit", under_xdit)):
        for family in (models.wan, models.flux):
            for odd, side in (("", 18), (" odd", 17)):
                if (engine, family, side) != ("xdit", models.flux, 17):  # which xfuser cannot pad
                    runs = (built(family, side=side), under(family, side))
                    case = f"{engine} {family.__name__}{odd}"
                    results[case] = compare(*(partial(patched, *each) for each in runs))
    for family in (models.flux2, models.qwen_image, models.minimax_h3):
        runs = (built(family), under_diffusers(family, 18))
        results[f"diffusers {family.__name__}"] = compare(*(partial(patched, *x) for x in runs))
    results["diffusers ring"] = declined(*under_diffusers(models.wan, 18, ulysses=1, ring=2))
    with mock.patch("xfuser.core.distributed.get_ring_parallel_world_size", return_value=2):
        results["xdit ring"] = declined(*under_xdit(models.wan, 18))

    sys.path.insert(0, COMFYUI)
    import comfy.cli_args

    comfy.cli_args.args.cpu = True
    import families
    from raylight_doubles import spread

    for name, family, seam in (
        ("wan", "wan", "early"), ("later wan", "wan", "later"), ("h3", "minimax_h3", "hooked"),
        ("unsplit", "wan", "unsplit"),
    ):  # fmt: skip
        for odd, side in (("", 18), (" odd", 17)):
            results[f"raylight {name}{odd}"] = raylight(family, side, seam)
    for name, family, side, seam in (
        ("phantom", "wan_phantom", 18, "early"), ("later phantom", "wan_phantom", 18, "later"),
        ("h3", "minimax_h3_references", 17, "hooked"),
    ):  # fmt: skip
        results[f"raylight references of {name}"] = raylight_layouts(family, side, seam)
    results |= {
        "raylight sla": raylight_declined(raylight_inner_attention=torch.neg),
        "raylight wrapped": raylight_declined(wrap_the_kernel),
        "raylight moved": raylight_declined(lambda file, layer: vars(file).popitem()),
    }
    (FOLDER / f"{RANK}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
