// Block-sparse attention for Hopper. hopper.py defines BF16, WIDTH, EIGHT_BIT, STAGES and
// SHARED_BYTES.
//
// One thread block lives on each multiprocessor and draws jobs, 128 queries each, from a counter,
// so rows of unequal length balance themselves. One warp feeds tiles into a ring in shared memory
// and runs ahead into the next job. Two warpgroups take 64 rows each, and each overlaps one tile's
// softmax with the previous tile's product (both ideas are from FlashAttention-3, Shah et al.).

#include "hopper_ptx.cuh"

constexpr int TILE = 128;
constexpr int SLAB = TILE * 128;  // bytes of 64 16-bit channels of a tile
constexpr int Q_BYTES = TILE * WIDTH * 2;
constexpr int KV_BYTES = TILE * WIDTH * (EIGHT_BIT ? 1 : 2);
constexpr int STATISTICS_BYTES = EIGHT_BIT ? 4 * WIDTH * 4 : 0;

// Shared memory. A ring slot's barriers and ticket lie together, SLOT_BYTES from the next slot's.
constexpr int Q_AT = 0;
constexpr int K_AT = Q_AT + Q_BYTES;
constexpr int V_AT = K_AT + STAGES * KV_BYTES;
constexpr int STATISTICS_AT = V_AT + STAGES * KV_BYTES;  // this job's and the next one's
constexpr int TURNS_AT = STATISTICS_AT + 2 * STATISTICS_BYTES;
constexpr int Q_FULL = TURNS_AT + 64, Q_FREE = Q_FULL + 8, JOB_AT = Q_FULL + 16;
constexpr int K_FULL = Q_FULL + 48, K_FREE = K_FULL + 8, V_FULL = K_FULL + 16, V_FREE = K_FULL + 24;
constexpr int TICKET_AT = K_FULL + 32, SLOT_BYTES = 48;
static_assert(K_FULL + STAGES * SLOT_BYTES <= SHARED_BYTES, "the launch must grant this much");

struct Params {  // mirrored in hopper.py
  unsigned short* out;
  i64 out_batch, out_head, out_row;
  const float* bias;
  i64 bias_batch, bias_head;
  int bias_row, biased;  // the stride between tiles of queries; the number of keys covered
  const int* order;
  i64 order_batch, order_head;
  const int *counts, *indices;
  u32 list_batch, list_head, list_row;
  const float* statistics;
  const float2* steps;
  int* jobs_drawn;
  int batch, heads, group, queries, keys, dim;
  float scale;  // in log2 units, not negative
};

struct Job {
  int batch, head, first_row, tiles;  // tiles < 0: no job is left
  int partial;                        // this many of the tiles, the first, need masking
  u32 statistics;                     // in shared memory
};

struct Ticket {
  float key_step, value_step;
  int tile;
};

struct Slot {
  u32 index = 0, parity = 0;
  INLINE void advance() {
    if (++index == STAGES) index = 0, parity ^= 1;
  }
  INLINE u32 at(u32 first) const { return first + index * SLOT_BYTES; }
  INLINE u32 tile(u32 first) const { return first + index * KV_BYTES; }
};

INLINE void release(u32 barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) barrier_arrive(barrier);
}

// Two warps, one of each warpgroup, share an exponential unit. Left alone they fall into step and
// leave it idle half the time. Where it is the bottleneck they take turns at it instead.
struct Turns {
  static constexpr bool USED = EIGHT_BIT && WIDTH == 64;
  u32 mine, parity;

  INLINE void take() {
    if (USED) barrier_wait(mine, parity), parity ^= 1;
  }
  // `result` is below 2^31. Depending on it keeps ptxas from passing the turn any sooner.
  INLINE void pass_after(u32 result) const {
    if (USED) release((mine ^ 32) + (result >> 31));
  }
};

#include "hopper_rows.cuh"

INLINE void copy_rows(u32 target, const TensorMap& map, u32 barrier, int row, int head, int batch) {
  UNROLL for (int i = 0; i < WIDTH / 64; i++)
    copy_box(target + i * SLAB, map, barrier, 64 * i, row, head, batch);
}

INLINE void copy_tile(u32 target, const TensorMap& map, u32 barrier, int row, int head, int batch) {
  barrier_expect(barrier, KV_BYTES);
  if (!EIGHT_BIT) return copy_rows(target, map, barrier, row, head, batch);
  copy_box(target, map, barrier, 0, row, head, batch);
}

INLINE void feed(u32 shared, const TensorMap& q, const TensorMap& k, const TensorMap& v,
                 const Params& p) {
  const int lane = threadIdx.x % 32;
  const u32 query_tiles = (p.queries + TILE - 1) / TILE, key_tiles = (p.keys + TILE - 1) / TILE;
  Slot slot;
  for (u32 number = blockIdx.x, parity = 1;; parity ^= 1) {
    const u32 pair = number / query_tiles, row = number % query_tiles;
    const int batch = pair / p.heads, head = pair % p.heads;
    if (batch >= p.batch) {
      barrier_wait(shared + Q_FREE, parity);
      if (lane == 0) store_shared4(shared + JOB_AT, 0, 0, 0, ~0u), barrier_arrive(shared + Q_FULL);
      return;
    }
    const u32 line = batch * p.list_batch + head * p.list_head + row * p.list_row;
    const int partial = p.counts ? p.counts[2 * line + 1] : p.keys % TILE != 0;
    const int tiles = p.counts ? p.counts[2 * line] + partial : key_tiles;
    barrier_wait(shared + Q_FREE, parity);
    __syncwarp();
    if (lane == 0) {
      store_shared4(shared + JOB_AT, batch, head, row * TILE, tiles);
      store_shared(shared + JOB_AT + 16, partial);
      barrier_expect(shared + Q_FULL, Q_BYTES + STATISTICS_BYTES);
      copy_rows(shared + Q_AT, q, shared + Q_FULL, row * TILE, head, batch);
      if (EIGHT_BIT)
        copy_bytes(shared + STATISTICS_AT + (parity ^ 1) * STATISTICS_BYTES,
                   p.statistics + pair / p.group * 4 * WIDTH, STATISTICS_BYTES, shared + Q_FULL);
    }
    const int kv_head = (u32)head / p.group;
    for (int first = 0; first < tiles; first += 32) {
      // Each lane looks up one tile, so that 32 tiles share the wait for global memory.
      const int place = min(first + lane, tiles - 1);
      const int column = place < partial ? key_tiles - 1 - place : place - partial;
      const int tile = p.counts ? p.indices[(u64)line * key_tiles + column] : column;
      const float2 steps = EIGHT_BIT ? p.steps[pair / p.group * key_tiles + tile] : float2{};
      ROLLED for (int i = 0; i < min(32, tiles - first); i++, slot.advance()) {
        if (lane == i) {
          barrier_wait(slot.at(shared + K_FREE), slot.parity ^ 1);
          store_shared4(slot.at(shared + TICKET_AT), __float_as_uint(steps.x),
                        __float_as_uint(steps.y), tile, 0);
          copy_tile(slot.tile(shared + K_AT), k, slot.at(shared + K_FULL), tile * TILE, kv_head, batch);
          barrier_wait(slot.at(shared + V_FREE), slot.parity ^ 1);
          copy_tile(slot.tile(shared + V_AT), v, slot.at(shared + V_FULL),
                    tile * (EIGHT_BIT ? WIDTH : TILE), kv_head, batch);
        }
        __syncwarp();
      }
    }
    if (lane == 0) number = gridDim.x + atomicAdd(p.jobs_drawn, 1);
    number = __shfl_sync(ALL_LANES, number, 0);
  }
}

// Lane 0's value. It also tells the compiler that the whole warp agrees on it.
INLINE int uniform(u32 x) { return __shfl_sync(ALL_LANES, x, 0); }

// Only the lane that releases the slot reads it, so the barrier orders every access to it.
template <bool PARTIAL>
INLINE Ticket read_ticket(u32 at) {
  uint4 x = {};
  if (threadIdx.x % 32 == 0) x = load_shared<uint4>(at);
  return {EIGHT_BIT ? __int_as_float(uniform(x.x)) : 0, EIGHT_BIT ? __int_as_float(uniform(x.y)) : 0,
          PARTIAL ? uniform(x.z) : 0};
}

INLINE void write_rows(const float (&acc)[WIDTH / 2], int group, const Job& job, const Params& p) {
  const int quad = threadIdx.x % 4;
  UNROLL for (int half = 0; half < 2; half++) {
    const int row = job.first_row + group * 64 + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + 8 * half;
    const bool moved = p.order && row < p.queries;
    const int home = moved ? __ldg(p.order + job.batch * p.order_batch + job.head * p.order_head + row) : row;
    unsigned short* out = p.out + job.batch * p.out_batch + job.head * p.out_head + home * p.out_row;
    UNROLL for (int first = 0; first < WIDTH; first += 32) {
      const float* x = acc + first / 2 + 2 * half;
      u32 pairs[4];
      UNROLL for (int i = 0; i < 4; i++) pairs[i] = pack_elements(x[4 * i], x[4 * i + 1]);
      quad_transpose(pairs);  // now 8 neighbouring channels
      if (row < p.queries && first + 8 * quad < p.dim)
        *(uint4*)(out + first + 8 * quad) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }
}

// Weigh the next tile of keys. Unless it is the FIRST, multiply the previous tile's values meanwhile.
template <bool FIRST, bool PARTIAL>
INLINE void step(Rows& rows, Slot& slot, u32 shared, Turns& turns, const Job& job, const Params& p) {
  const Slot previous = slot;
  if (!FIRST) slot.advance();
  barrier_wait(slot.at(shared + K_FULL), slot.parity);
  rows.issue_scores(slot.tile(shared + K_AT));
  const Ticket ticket = read_ticket<PARTIAL>(slot.at(shared + TICKET_AT));
  if (!FIRST) {
    barrier_wait(previous.at(shared + V_FULL), previous.parity);
    rows.issue_values(previous.tile(shared + V_AT));
  }
  rows.await_scores<FIRST ? 0 : 1>();
  release(slot.at(shared + K_FREE));
  rows.weigh<PARTIAL>(job, ticket, p);
  if (!FIRST) {
    rows.await_values();
    release(previous.at(shared + V_FREE));
  }
  turns.take();
  if (!FIRST) rows.fold();
  rows.convert_weights<PARTIAL>(turns);
}

INLINE Job read_job(u32 shared, u32 parity) {
  const uint4 x = load_shared<uint4>(shared + JOB_AT);
  return {uniform(x.x), uniform(x.y), uniform(x.z), uniform(x.w),
          uniform(load_shared<u32>(shared + JOB_AT + 16)),
          shared + STATISTICS_AT + parity * STATISTICS_BYTES};
}

INLINE void compute(u32 shared, int warp, const Params& p) {
  const int group = warp / 4 - 1;
  Turns turns = {shared + TURNS_AT + (warp - 4) * 8, 1u - group};
  Slot slot;
  for (u32 parity = 0;; parity ^= 1) {
    barrier_wait(shared + Q_FULL, parity);
    const Job job = read_job(shared, parity);
    if (job.tiles < 0) break;
    Rows rows;
    rows.start(shared, group, job, p);
    barrier_arrive(shared + Q_FREE);

    if (job.tiles > 0) {
      if (job.partial > 0) step<true, true>(rows, slot, shared, turns, job, p);
      else step<true, false>(rows, slot, shared, turns, job, p);
      ROLLED for (int left = job.partial - 1; left > 0; left--)
        step<false, true>(rows, slot, shared, turns, job, p);
      ROLLED for (int left = job.tiles - max(job.partial, 1); left > 0; left--)
        step<false, false>(rows, slot, shared, turns, job, p);

      barrier_wait(slot.at(shared + V_FULL), slot.parity);
      rows.issue_values(slot.tile(shared + V_AT));
      rows.await_values();
      release(slot.at(shared + V_FREE));
      rows.fold();
      slot.advance();
    }
    rows.normalise(job);
    write_rows(rows.acc, group, job, p);
  }
}

extern "C" __global__ void __launch_bounds__(384, 1)
attend(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
       const __grid_constant__ TensorMap v, const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) unsigned char memory[];
  // The shuffle keeps the address in a register, where it would be worked out again at each use.
  const u32 shared = __shfl_sync(ALL_LANES, (u32)__cvta_generic_to_shared(memory), 0);
  if (threadIdx.x == 0) {
    barrier_init(shared + Q_FULL, 1), barrier_init(shared + Q_FREE, 256);
    for (int i = 0; i < 8; i++) barrier_init(shared + TURNS_AT + 8 * i, 1);
    for (u32 at = shared; at < shared + STAGES * SLOT_BYTES; at += SLOT_BYTES) {
      barrier_init(at + K_FULL, 1), barrier_init(at + K_FREE, 8);
      barrier_init(at + V_FULL, 1), barrier_init(at + V_FREE, 8);
    }
    fence_async();
  }
  __syncthreads();

  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (warp == 0) feed(shared, q, k, v, p);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    compute(shared, warp, p);
  }
}
