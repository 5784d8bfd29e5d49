"""`patterns.Grouped`: its definition, its fused twins, and the kernels that compute it."""

from dataclasses import replace

import pytest
import torch
from oracle import DEVICE, error, exact, qkv
from stand_ins import gpu

import attention_pilot as ap
from attention_pilot.backend_loader.backends.bundled import BUNDLED
from attention_pilot.budget.planner import Planner
from attention_pilot.core.choices import Quality
from attention_pilot.core.inputs import validated_inputs
from attention_pilot.kernels import reference
from attention_pilot.kernels.engines import ENGINES
from attention_pilot.kernels.jit.dry_run import dry_run
from attention_pilot.kernels.ops import grouping, ordering, planning
from attention_pilot.kernels.reference import grouping as grouping_reference
from attention_pilot.kernels.reference import ordering as ordering_reference
from attention_pilot.patterns import Grouped, TopK

SIZES = [(300, 700), (1, 1), (129, 31), (513, 128)]


def clustered(queries, keys, dim=64, heads=2, dtype=torch.float16, device=DEVICE, **options):
    """Tokens of four topics in random order, where a query attends the keys of its topic."""
    q, k, v = qkv(queries, keys, dim, heads, device=device, **options)
    topics = torch.randn(4, dim, device=device) * torch.tensor([[1], [0.9], [0.8], [0.7]]).to(
        device
    )
    q = q * 0.3 + topics[torch.randperm(queries) % 4]
    k = k * 0.3 + topics[torch.randperm(keys) % 4] + 2
    return q.to(dtype), k.to(dtype), v.to(dtype)


def by_definition(q, k, v, q_order, k_order, kept, lift, tilt, scale):
    """One head at a time, with no summary keys: a skipped run adds its weight and its value."""
    out = torch.empty_like(q, dtype=torch.float64)
    for b, h in torch.cartesian_prod(*map(torch.arange, q.shape[:2])).tolist():
        kv = h // (q.shape[1] // k.shape[1])
        queries = q[b, h, q_order[b, h]].double()
        scores, values = [], []
        for run, tokens in enumerate(k_order[b, h].split(32)):
            run_k, run_v = k[b, kv, tokens].double(), v[b, kv, tokens].double()
            whole = kept[b, h, :, run].repeat_interleave(128)[: len(queries), None]
            p = (run_k @ tilt[b, h].double()).softmax(0)
            summary = queries @ (p @ run_k) * scale - (p * p.log()).sum()
            summary += lift(b, h, queries, p @ (run_k - p @ run_k).square())
            scores.append((queries @ run_k.T * scale).masked_fill(~whole, -torch.inf))
            scores.append(summary[:, None].masked_fill(whole, -torch.inf))
            values += [run_v, (p @ run_v)[None]]
        out[b, h, q_order[b, h]] = torch.cat(scores, 1).softmax(1) @ torch.cat(values)
    return out


def expected_for(call, fused):
    helpers = ordering if fused else ordering_reference
    q_side, k_side = helpers.sides(call.q, call.ungrouped()[0])
    orders = helpers.orders(q_side, k_side)
    blocks = call.arranged(fused=fused).blocks
    kept = blocks.kept[..., blocks.bias.shape[3] // 32 :]

    def lift(b, h, queries, key_variances):
        """A quarter of the variance of the run's scores, in the mean over each block."""
        variances = (queries - q_side.mean[b, h]).square() @ key_variances * call.scale**2
        return torch.cat([x * 0 + (x.mean() / 4).clamp_max(1) for x in variances.split(128)])

    tilt = q_side.mean * call.scale
    return by_definition(call.q, call.k, call.v, *orders, kept, lift, tilt, call.scale)


@pytest.mark.parametrize(("queries", "keys"), SIZES)
def test_the_plain_version_equals_the_definition(queries, keys):
    q, k, v = clustered(queries, keys, 20, 4, torch.float32, "cpu", kv_heads=2, batch=2)
    call = replace(validated_inputs(q, k, v, scale=0.3), pattern=Grouped(0.5))
    out = ap.attention(q, k, v, scale=0.3, pattern=Grouped(0.5))
    assert error(out, expected_for(call, fused=False)) < 1e-5


@pytest.mark.parametrize(("queries", "keys"), SIZES[:3])
def test_the_kernels_equal_the_definition(kernel, queries, keys):
    q, k, v = clustered(queries, keys, 40, kv_heads=1, batch=2 if DEVICE == "cuda" else 1)
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    call = replace(validated_inputs(q, k, v, quality=kernel.quality), pattern=Grouped(0.5))
    out = kernel.engine.attend(call)
    # Summaries are rounded to the dtype of k, whose offset makes that the largest error in 16 bits.
    bound = 0.005 if kernel.quality.value == "exact" else 0.02
    assert error(out, expected_for(call, fused=True)) < bound


@pytest.mark.parametrize("text", [0, 45])
def test_keys_that_are_quantised_as_they_are_gathered_give_the_same_result(kernel, text):
    q, k, v = clustered(300, 300, 40, kv_heads=1)
    mask = torch.arange(300, device=DEVICE) >= 10 if text else None
    k[:, :, : 10 * bool(text)] = v[:, :, : 10 * bool(text)] = torch.nan  # padding
    call = validated_inputs(q, k, v, quality=kernel.quality, mask=mask, layout=ap.Layout(text, 300))
    call = replace(call, pattern=Grouped())
    if (storage := kernel.engine.storage(call)) is None:
        pytest.skip("this kernel takes copies")
    ranked = [Grouped().rank(call, True, each) for each in (storage, None)]
    ranks = ranked[0].evidence.ranking.ranks
    assert torch.equal(ranks, ranked[1].evidence.ranking.ranks)
    tiles, copies = (x.keep(ranks[ranks >= 0].median().repeat(1, 2)) for x in ranked)
    assert tiles.quantised is not None and tiles.call.k.stride(2) == 0
    assert error(kernel.engine.attend(tiles.as_call()), reference.attend(copies.as_call())) < 0.02


@pytest.mark.parametrize("arch", ["sm89", "sm90"])
def test_a_planner_quantises_in_the_tiles_that_its_kernel_reads(arch):
    """Hopper's differ between a dense call and a grouped one."""
    engine = next(each for each in ENGINES if each.supports(gpu(arch)))
    backend = BUNDLED[engine].load(replace(gpu(arch), where="cpu"))
    x = torch.zeros(1, 2, 300, 64, dtype=torch.float16)
    call = replace(validated_inputs(x, x, x, quality=Quality.HIGH), pattern=Grouped())
    with dry_run():
        ((*_, work),) = Planner(call, backend, 0.1, 0).plan(2)
    tiles = work.arranged().quantised
    assert tiles.storage == backend.storage(work) and tiles.scales.shape[2] == (128 + 320) // 32


@pytest.mark.parametrize("fill", [None, 0.0, torch.nan])
@pytest.mark.parametrize(
    ("queries", "keys"), [(130, 300), pytest.param(30_001, 4500, marks=pytest.mark.gpu)]
)
def test_fused_orders_are_permutations_whatever_the_data(fill, queries, keys):
    q, k, _ = clustered(queries, keys, heads=1)
    if fill is not None:
        q.fill_(fill), k.fill_(fill)
    for order in ordering.orders(*ordering.sides(q, k)):
        assert order.sort().values.tolist() == [[list(range(order.shape[2]))]]


@pytest.mark.parametrize("helpers", [ordering, ordering_reference])
def test_features_are_as_alike_as_the_scores_that_they_stand_for(helpers):
    """128 tokens, nearly all sampled, whose channels fade in q and in k in different orders."""
    q, k, _ = qkv(128, 128, 80, device=DEVICE)
    fading = 0.85 ** torch.arange(80, device=DEVICE)
    q, k = (q * fading + 1).half(), (k * fading[torch.randperm(80)] - 2).half()
    sides = helpers.sides(q, k)
    rows = ordering_reference.sample_rows(128, 128, q.device)
    x, y = ((s.x[:, :, rows] - s.mean[:, :, None]) * s.gain[..., None, None] for s in sides)
    for own, other, side in ((x, y, sides[0]), (y, x, sides[1])):
        features, scores = own @ side.basis, own @ other.mT / 128**0.5
        assert error(features @ features.mT, scores @ scores.mT) < 0.05


def test_the_fused_helpers_equal_their_twins():
    q, k, v = clustered(1100, 700, 80, heads=1)
    v[:, :, 333] *= 30
    q_side, k_side = ordering.sides(q, k)
    for side, same in zip((q_side, k_side), ordering_reference.sides(q, k), strict=True):
        torch.testing.assert_close(side.metric, same.metric, atol=0, rtol=2e-3)
    q_order, k_order = ordering.orders(q_side, k_side)

    def gathered(helpers):
        own, *rest = (grouping_reference.room_for(q, n)[:, :, 32:] for n in (1132, 860, 860))
        keys = helpers.gather_keys(k_side, planning.sketch_of(v), k_order, q_side.mean, 0.1, rest)
        return helpers.gather_queries(q_side, q_order, own), keys

    (queries, keys), (same_queries, same_keys) = map(gathered, (grouping, grouping_reference))
    assert error(keys.features, same_keys.features) < 1e-3  # one in fp16, the other in fp32
    same_keys = replace(same_keys, features=keys.features)
    torch.testing.assert_close(vars(keys), vars(same_keys), atol=2e-3, rtol=2e-3)
    for name in ("q", "reach", "distances"):
        torch.testing.assert_close(getattr(queries, name), getattr(same_queries, name))
    # A query that is as near to two seeds may join either.
    assert ((queries.centroids - same_queries.centroids).abs().amax(3) < 0.01).float().mean() > 0.9
    assert (queries.sizes == same_queries.sizes).float().mean() > 0.9

    ranking, twin = (x.rank_runs(queries, keys, 0.1) for x in (grouping, grouping_reference))
    assert (ranking.ranks - twin.ranks).abs().max() <= 1
    assert ranking.ranks[..., k_order.flatten().tolist().index(333) // 32].min() >= 63
    assert (ranking.ranks == twin.ranks).float().mean() > 0.99
    torch.testing.assert_close(ranking.bias, twin.bias, atol=2e-3, rtol=0)
    twin = grouping_reference.ranking_of(ranking.ranks, ranking.bias.clone())
    assert torch.equal(ranking.counts.sum(2), twin.counts.sum(2))
    density = torch.tensor([0.3], device=DEVICE)
    thresholds = grouping.thresholds_for(ranking, density)
    torch.testing.assert_close(thresholds, grouping_reference.thresholds_for(twin, density))
    kept = grouping.keep_runs(ranking, thresholds, 22)
    assert torch.equal(kept, grouping_reference.keep_runs(twin, thresholds, 22))
    assert torch.equal(ranking.bias, twin.bias)


@pytest.mark.parametrize("make", [clustered, qkv, lambda *a, **kw: [x * 0 for x in qkv(*a, **kw)]])
def test_each_head_keeps_its_density_whatever_the_data(make):
    call = validated_inputs(*make(4000, 4000, 16, dtype=torch.float32, device="cpu"))
    for density in (0.05, 0.4):
        kept = replace(call, pattern=Grouped(density)).arranged().blocks.kept[..., -125:]
        assert kept.float().mean((0, 2, 3)).tolist() == pytest.approx([density] * 2, abs=0.01)


def test_a_lone_query_finds_its_one_distant_key():
    q, k, v = clustered(2048, 2048, heads=1, dtype=torch.float32, device="cpu")
    k[0, 0, 1500] += (far := torch.randn(64) * 2)
    q[0, 0, 77] += far
    out, expected = ap.attention(q, k, v, pattern=Grouped(0.3)), exact(q, k, v)
    assert error(expected[:, :, 77, None], v[:, :, 1500, None]) < 0.01
    assert error(out[:, :, 77, None], expected[:, :, 77, None]) < 0.01


@pytest.mark.parametrize("fused", [False, True])
def test_similar_tokens_end_up_together(fused):
    q, k, _ = clustered(1024, 1024, heads=1)
    helpers = ordering if fused else ordering_reference
    orders = helpers.orders(*helpers.sides(q, k))
    for x, order in zip((q, k), orders, strict=True):
        tokens = x[0, 0].float()
        within = tokens[order[0, 0]].view(8, 128, -1).var(1).sum(1).mean()
        assert within < 0.4 * tokens.var(0).sum()


def test_it_finds_structure_that_token_order_hides():
    q, k, v = clustered(2048, 2048, dtype=torch.float32, device="cpu")
    errors = [error(ap.attention(q, k, v, pattern=p(0.4)), exact(q, k, v)) for p in (Grouped, TopK)]
    assert errors[0] < 0.1 * errors[1]


def test_full_density_is_exact():
    q, k, v = qkv(300, 500)
    assert error(ap.attention(q, k, v, pattern=Grouped(1)), exact(q, k, v)) < 1e-5


@pytest.mark.parametrize("options", [{"mask": torch.arange(500) < 200}, {"causal": True}])
def test_a_masked_call_runs_dense_and_says_so(options):
    q, k, v = qkv(300, 500)
    out = ap.attention(q, k, v, pattern=Grouped(0.1), report=(report := ap.Report()), **options)
    assert error(out, exact(q, k, v, **options)) < 1e-5
    assert "Grouped: cannot reorder the tokens of a masked or causal call" in report.summary()


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_a_long_call_repeats_exactly_and_never_waits_for_the_gpu(dim):
    q, k, v = clustered(9000, 9100, dim, dtype=torch.bfloat16)
    options = {"quality": "balanced", "pattern": Grouped(0.5), "report": ap.Report()}
    first = ap.attention(q, k, v, **options)
    options["check"] = dim <= 128  # the 16-bit Triton kernel cannot repair itself
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = ap.attention(q, k, v, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(first, second) and not options["report"].fallbacks
    assert error(first, exact(q, k, v)) < 0.05
