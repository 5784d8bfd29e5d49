// Block-sparse attention for Hopper. engines/sm90.py defines BF16, HEAD_DIM, INT8, RUNS, STAGES,
// THREADS and SHARED_BYTES. A key tile is gathered from RUNS entries of the tile list: 1 or 4.
//
// One persistent thread block on each SM draws work tiles, 128 queries each, from a counter, so
// rows of unequal length balance themselves. Producer warps fill the pipeline stages by TMA and
// run ahead into the next work tile. Two consumer warpgroups take 64 rows each, and overlap one
// tile's softmax with the previous tile's PV (both ideas are from FlashAttention-3, Shah et al.).
// Each run of a tile has its own producer, so that no warp scheduler issues all the copies.

#include "common/softmax.cuh"
#include "sm90/ptx.cuh"

constexpr int BLOCK_M = 128, BLOCK_N = 128, RUN = BLOCK_N / RUNS;
constexpr int SLAB = BLOCK_N * 128;  // bytes of 64 16-bit channels of a tile
constexpr int Q_BYTES = BLOCK_M * HEAD_DIM * 2;
constexpr int KV_BYTES = BLOCK_N * HEAD_DIM * (INT8 ? 1 : 2);
constexpr int STATISTICS_BYTES = INT8 ? 4 * HEAD_DIM * 4 : 0;

// Shared memory. A stage's barriers lie together, STAGE_BYTES from the next stage's.
constexpr int Q_AT = 0;
constexpr int K_AT = Q_AT + Q_BYTES;
constexpr int V_AT = K_AT + STAGES * KV_BYTES;
constexpr int STATISTICS_AT = V_AT + STAGES * KV_BYTES;  // this work tile's and the next one's
constexpr int PING_PONG_AT = STATISTICS_AT + 2 * STATISTICS_BYTES;
constexpr int Q_FULL = PING_PONG_AT + 64, Q_FREE = Q_FULL + 8, WORK_AT = Q_FULL + 16;
constexpr int NEXT_WORK_AT = Q_FULL + 40;  // two numbers, used in turn
constexpr int K_FULL = Q_FULL + 48, K_FREE = K_FULL + 8, V_FULL = K_FULL + 16, V_FREE = K_FULL + 24;
constexpr int STAGE_BYTES = 32, INFO_AT = K_FULL + STAGES * STAGE_BYTES;

// PV takes the largest of a tile's v scales, and each run's weights shrink to make up for that.
struct __align__(16) RunScales {
  float k, v;
  float log_shrink, growth;  // the softmax's denominator needs the weights as they were

  // From a run's scales in `Quantised`. The lanes of a quad hold the runs of a tile.
  INLINE static RunScales of(float4 own) {
    if (RUNS == 1) return {own.x, own.y, 0, 1};
    const float v = quad_max(own.y);
    return {own.x, v, own.z - quad_max(own.z), own.w * v};
  }
};

// The softmax reads this after its tile's K is released, so there is one more than stages.
struct TileInfo {
  RunScales scales[4];
  int first_key[4];  // past the end for a run that only pads the tile
  float bias[BLOCK_N];
};
constexpr u32 INFOS = STAGES + 1;
static_assert(INFO_AT + INFOS * sizeof(TileInfo) <= SHARED_BYTES && INFO_AT % 16 == 0, "");

struct ScheduledTile : WorkTile {
  int tiles;       // negative when no work is left
  int partial;     // this many of the tiles, the first, need masking
  u32 statistics;  // in shared memory
};

struct PipelineState {
  u32 index = 0, laps = 0;
  INLINE void advance() {
    if (++index == STAGES) index = 0, laps++;
  }
  INLINE u32 parity() const { return laps % 2; }
  INLINE u32 at(u32 first) const { return first + index * STAGE_BYTES; }
  INLINE u32 tile(u32 first) const { return first + index * KV_BYTES; }
  INLINE TileInfo& info(u32 shared) const {
    return shared_pointer<TileInfo>(shared + INFO_AT)[(laps * STAGES + index) % INFOS];
  }
};

INLINE void release(u32 barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) barrier_arrive(barrier);
}

// Two warps, one of each warpgroup, share an SFU. Left alone they fall into step and leave it idle
// half the time. Where it is the bottleneck they take turns at it instead.
struct PingPong {
  static constexpr bool USED = INT8 && HEAD_DIM == 64;
  u32 mine, parity;

  INLINE void take() {
    if (USED) barrier_wait(mine, parity), parity ^= 1;
  }
  // `result` is below 2^31. Depending on it keeps ptxas from passing the turn any sooner.
  INLINE void pass_after(u32 result) const {
    if (USED) release((mine ^ 32) + (result >> 31));
  }
};

#include "sm90/mainloop.cuh"

INLINE void load_rows(u32 target, const TensorMap& map, u32 barrier, int row, int head, int batch) {
  UNROLL for (int i = 0; i < HEAD_DIM / 64; i++)
    tma_load(target + i * SLAB, map, barrier, 64 * i, row, head, batch);
}

// Copy entry `run` of the keys or values into its slot of a tile.
template <bool VALUES>
INLINE void load_run(u32 tile, int slot, const TensorMap& map, u32 barrier, int run, int head,
                     int batch) {
  if (!INT8) return load_rows(tile + slot * RUN * 128, map, barrier, run * RUN, head, batch);
  const int rows = VALUES ? HEAD_DIM / RUNS : RUN;
  tma_load(tile + slot * (KV_BYTES / RUNS), map, barrier, 0, run * rows, head, batch);
}

// The number of the next work tile, which the first producer draws for all.
INLINE u32 next_work(u32 mailbox, int* tile_counter) {
  if (threadIdx.x == 0) store_shared(mailbox, gridDim.x + atomicAdd(tile_counter, 1));
  asm volatile("bar.sync 1, %0;" ::"n"(32 * RUNS) : "memory");
  return uniform(load_shared<u32>(mailbox));
}

INLINE void producer(u32 shared, int slot, const TensorMap& q, const TensorMap& k,
                     const TensorMap& v, const Params& params, int* tile_counter) {
  const int lane = threadIdx.x % 32;
  const u32 query_tiles = (params.seqlen_q + BLOCK_M - 1) / BLOCK_M;
  PipelineState stage;
  for (u32 number = blockIdx.x, parity = 1;; parity ^= 1) {
    const u32 pair = number / query_tiles, row = number % query_tiles;
    const int batch = pair / params.heads, head = pair % params.heads;
    if (batch >= params.batch) {
      if (threadIdx.x > 0) return;
      barrier_wait(shared + Q_FREE, parity);
      return store_shared4(shared + WORK_AT, 0, 0, 0, ~0u), barrier_arrive(shared + Q_FULL);
    }
    const TileList list(params, {batch, head, (int)row}, RUN);
    const int length = uniform(list.length);
    const int padding = -length & (RUNS - 1);  // hidden runs that fill up the first tile
    if (threadIdx.x == 0) {
      barrier_wait(shared + Q_FREE, parity);
      store_shared4(shared + WORK_AT, batch, head, row, (padding + length) / RUNS);
      store_shared(shared + WORK_AT + 16, (padding + list.partial + RUNS - 1) / RUNS);
      barrier_expect(shared + Q_FULL, Q_BYTES + STATISTICS_BYTES);
      load_rows(shared + Q_AT, q, shared + Q_FULL, row * BLOCK_M, head, batch);
      if (INT8)
        bulk_load(shared + STATISTICS_AT + (parity ^ 1) * STATISTICS_BYTES,
                  params.statistics + pair / params.gqa_ratio * 4 * HEAD_DIM, STATISTICS_BYTES,
                  shared + Q_FULL);
    }
    __syncwarp();
    const int kv_head = (u32)head / params.gqa_ratio;
    for (int first = -padding; first < length; first += 32) {
      // Each lane looks up one run, so that 32 runs share the wait for global memory.
      const int own = list[max(0, min(first + lane, length - 1))];
      const float4* scales = params.scales + pair / params.gqa_ratio * list.key_tiles + own;
      const RunScales scale = INT8 ? RunScales::of(*scales) : RunScales{};
      const int key = first + lane < 0 ? 0x7FFFFFFF : own * RUN;
      ROLLED for (int i = slot; i < min(32, length - first); i += RUNS, stage.advance()) {
        const int run = __shfl_sync(ALL_LANES, own, i);
        const u32 k_full = stage.at(shared + K_FULL), v_full = stage.at(shared + V_FULL);
        TileInfo& info = stage.info(shared);
        barrier_wait(stage.at(shared + K_FREE), stage.parity() ^ 1);
        if (lane == i) info.scales[slot] = scale, info.first_key[slot] = key;
        __syncwarp();
        if (elect_one()) {
          if (first + i >= 0 && run * RUN < params.biased) {
            expect_bytes(k_full, RUN * 4);
            bulk_load(__cvta_generic_to_shared(info.bias + slot * RUN),
                      bias_of(params, batch, head, row) + run * RUN, RUN * 4, k_full);
          }
          barrier_expect(k_full, KV_BYTES / RUNS);
          load_run<false>(stage.tile(shared + K_AT), slot, k, k_full, run, kv_head, batch);
          barrier_wait(stage.at(shared + V_FREE), stage.parity() ^ 1);
          barrier_expect(v_full, KV_BYTES / RUNS);
          load_run<true>(stage.tile(shared + V_AT), slot, v, v_full, run, kv_head, batch);
        }
        __syncwarp();
      }
    }
    number = next_work(shared + NEXT_WORK_AT + 4 * parity, tile_counter);
  }
}

// QK and softmax of the next tile. Unless it is the FIRST, the previous tile's PV runs meanwhile.
template <bool FIRST, bool PARTIAL>
INLINE void step(Mainloop& mainloop, PipelineState& stage, u32 shared, PingPong& ping_pong,
                 const Params& params) {
  const PipelineState previous = stage;
  if (!FIRST) stage.advance();
  barrier_wait(stage.at(shared + K_FULL), stage.parity());
  mainloop.issue_qk(stage.tile(shared + K_AT));
  if (!FIRST) {
    barrier_wait(previous.at(shared + V_FULL), previous.parity());
    mainloop.issue_pv(previous.tile(shared + V_AT));
  }
  mainloop.await_qk<FIRST ? 0 : 1>();
  release(stage.at(shared + K_FREE));
  // In 8 bits, masking needs the registers of the previous tile's product.
  constexpr bool OVERLAPS = !(INT8 && PARTIAL);
  if (OVERLAPS) mainloop.softmax<PARTIAL>(stage.info(shared), params);
  if (!FIRST) {
    mainloop.await_pv();
    release(previous.at(shared + V_FREE));
  }
  ping_pong.take();
  if (!FIRST) mainloop.fold();
  if (!OVERLAPS) mainloop.softmax<PARTIAL>(stage.info(shared), params);
  mainloop.convert_p<PARTIAL>(stage.info(shared), ping_pong);
}

INLINE ScheduledTile read_work(u32 shared, u32 parity) {
  const uint4 x = load_shared<uint4>(shared + WORK_AT);
  return {{uniform(x.x), uniform(x.y), uniform(x.z)}, uniform(x.w),
          uniform(load_shared<u32>(shared + WORK_AT + 16)),
          shared + STATISTICS_AT + parity * STATISTICS_BYTES};
}

INLINE void consumer(u32 shared, int warp, const Params& params) {
  const int group = warp / 4 - 1;
  PingPong ping_pong = {shared + PING_PONG_AT + (warp - 4) * 8, 1u - group};
  PipelineState stage;
  for (u32 parity = 0;; parity ^= 1) {
    barrier_wait(shared + Q_FULL, parity);
    const ScheduledTile work = read_work(shared, parity);
    if (work.tiles < 0) break;
    Mainloop mainloop;
    mainloop.start(shared, group, work, params);
    barrier_arrive(shared + Q_FREE);

    if (work.tiles > 0) {
      if (work.partial > 0) step<true, true>(mainloop, stage, shared, ping_pong, params);
      else step<true, false>(mainloop, stage, shared, ping_pong, params);
      ROLLED for (int left = work.partial - 1; left > 0; left--)
        step<false, true>(mainloop, stage, shared, ping_pong, params);
      ROLLED for (int left = work.tiles - max(work.partial, 1); left > 0; left--)
        step<false, false>(mainloop, stage, shared, ping_pong, params);

      barrier_wait(stage.at(shared + V_FULL), stage.parity());
      mainloop.issue_pv(stage.tile(shared + V_AT));
      mainloop.await_pv();
      release(stage.at(shared + V_FREE));
      mainloop.fold();
      stage.advance();
    }
    mainloop.normalise(work);
    store_output(mainloop.acc, work.m_block * BLOCK_M + (warp - 4) * 16, work, params);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
attend(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
       const __grid_constant__ TensorMap v, const __grid_constant__ Params params,
       int* tile_counter) {
  extern __shared__ __align__(1024) unsigned char memory[];
  // The shuffle keeps the address in a register, where it would be worked out again at each use.
  const u32 shared = __shfl_sync(ALL_LANES, (u32)__cvta_generic_to_shared(memory), 0);
  if (threadIdx.x == 0) {
    barrier_init(shared + Q_FULL, 1), barrier_init(shared + Q_FREE, 256);
    for (int i = 0; i < 8; i++) barrier_init(shared + PING_PONG_AT + 8 * i, 1);
    for (u32 at = shared; at < shared + STAGES * STAGE_BYTES; at += STAGE_BYTES) {
      barrier_init(at + K_FULL, RUNS), barrier_init(at + K_FREE, 8);
      barrier_init(at + V_FULL, RUNS), barrier_init(at + V_FREE, 8);
    }
    fence_async();
  }
  __syncthreads();

  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (warp < RUNS) producer(shared, RUNS > 1 ? warp : 0, q, k, v, params, tile_counter);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    consumer(shared, warp, params);
  }
}
