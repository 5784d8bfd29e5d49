// Block-sparse attention for Hopper. `hopper.py` defines the upper-case names that are not set here.
//
// One thread block lives on each multiprocessor and draws jobs, 128 queries each, from a counter,
// so rows of unequal length balance themselves. One warp feeds tiles into a ring in shared memory
// and runs ahead into the next job. Two warpgroups take 64 rows each and use the tensor cores in
// turn, so that one's softmax hides behind the other's products (FlashAttention-3, Shah et al.).

#include "hopper_ptx.cuh"

constexpr int TILE = 128;
constexpr int SLAB = TILE * 128;  // bytes of 64 16-bit channels of a tile
constexpr int Q_BYTES = TILE * WIDTH * 2;
constexpr int KV_BYTES = TILE * WIDTH * (EIGHT_BIT ? 1 : 2);
constexpr int STAGES = KV_BYTES > 16384 ? 3 : 4;
constexpr int BALANCE = 1, VALUE_MEAN = 2, VALUE_SPREAD = 3;  // as in common.py

// Shared memory. A ring slot's barriers and ticket lie together, SLOT_BYTES from the next slot's.
constexpr int Q_AT = 0;
constexpr int Q8_AT = Q_AT + Q_BYTES;
constexpr int K_AT = Q8_AT + (EIGHT_BIT ? TILE * WIDTH : 0);
constexpr int V_AT = K_AT + STAGES * KV_BYTES;
constexpr int Q_FULL = V_AT + STAGES * KV_BYTES, Q_FREE = Q_FULL + 8, JOB_AT = Q_FULL + 16;
constexpr int K_FULL = Q_FULL + 32, K_FREE = K_FULL + 8, V_FULL = K_FULL + 16, V_FREE = K_FULL + 24;
constexpr int TICKET_AT = K_FULL + 32, SLOT_BYTES = 48;
static_assert(K_FULL + STAGES * SLOT_BYTES <= SHARED_BYTES, "the launch must grant this much");

constexpr int TURN_BARRIER = 1, GROUP_BARRIER = 3;  // named barriers, one of each a warpgroup

struct Params {  // mirrored in hopper.py
  unsigned short* out;
  i64 out_batch, out_head, out_row;
  const float* bias;
  i64 bias_batch, bias_head;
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
};

struct Ticket {
  float key_step, value_step;
  int partial_tile;  // the tile's number if it needs masking, else -1
};

struct Slot {
  u32 index = 0, parity = 0;
  INLINE void advance() {
    if (++index == STAGES) index = 0, parity ^= 1;
  }
  INLINE u32 at(u32 first) const { return first + index * SLOT_BYTES; }
  INLINE u32 tile(u32 first) const { return first + index * KV_BYTES; }
};

#include "hopper_rows.cuh"

INLINE void copy_rows(u32 target, const TensorMap& map, u32 barrier, int row, int head, int batch) {
  barrier_expect(barrier, Q_BYTES);
  UNROLL for (int i = 0; i < WIDTH / 64; i++)
    copy_box(target + i * SLAB, map, barrier, 64 * i, row, head, batch);
}

INLINE void copy_tile(u32 target, const TensorMap& map, u32 barrier, int row, int head, int batch) {
  if (!EIGHT_BIT) return copy_rows(target, map, barrier, row, head, batch);
  barrier_expect(barrier, KV_BYTES);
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
    const int open = p.counts ? p.counts[2 * line] : p.keys / TILE;
    const int tiles = p.counts ? open + p.counts[2 * line + 1] : key_tiles;
    barrier_wait(shared + Q_FREE, parity);
    __syncwarp();
    if (lane == 0) {
      store_shared4(shared + JOB_AT, batch, head, row * TILE, tiles);
      copy_rows(shared + Q_AT, q, shared + Q_FULL, row * TILE, head, batch);
    }
    const int kv_head = (u32)head / p.group;
    for (int first = 0; first < tiles; first += 32) {
      // Each lane looks up one tile, so that 32 tiles share the wait for global memory.
      const int place = min(first + lane, tiles - 1);
      const int column = place < open ? place : place + key_tiles - tiles;
      const int tile = p.counts ? p.indices[(u64)line * key_tiles + column] : place;
      const float2 steps = EIGHT_BIT ? p.steps[pair / p.group * key_tiles + tile] : float2{};
      for (int i = 0; i < min(32, tiles - first); i++, slot.advance()) {
        if (lane == i) {
          barrier_wait(slot.at(shared + K_FREE), slot.parity ^ 1);
          store_shared4(slot.at(shared + TICKET_AT), __float_as_uint(steps.x),
                        __float_as_uint(steps.y), place < open ? -1 : tile, 0);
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

INLINE void release(u32 barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) barrier_arrive(barrier);
}

INLINE Ticket read_ticket(u32 at) {
  const uint4 x = load_shared4(at);
  return {__uint_as_float(x.x), __uint_as_float(x.y), (int)x.z};
}

INLINE void write_rows(const float (&acc)[WIDTH / 2], int group, const Job& job, const Params& p) {
  const int quad = threadIdx.x % 4;
  UNROLL for (int half = 0; half < 2; half++) {
    const int row = job.first_row + group * 64 + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + 8 * half;
    unsigned short* out = p.out + job.batch * p.out_batch + job.head * p.out_head + row * p.out_row;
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

INLINE void compute(u32 shared, int group, const Params& p) {
#if TURNS
  const auto take_turn = [=] { named_sync(TURN_BARRIER + group, 256); };
  const auto pass_turn = [=] { named_arrive(TURN_BARRIER + 1 - group, 256); };
#else
  const auto take_turn = [=] {};
  const auto pass_turn = [=] {};
#endif
  if (group == 1) pass_turn();
  Slot slot;
  for (u32 parity = 0;; parity ^= 1) {
    barrier_wait(shared + Q_FULL, parity);
    const uint4 fields = load_shared4(shared + JOB_AT);
    const Job job = {__shfl_sync(ALL_LANES, (int)fields.x, 0), __shfl_sync(ALL_LANES, (int)fields.y, 0),
                     __shfl_sync(ALL_LANES, (int)fields.z, 0), __shfl_sync(ALL_LANES, (int)fields.w, 0)};
    if (job.tiles < 0) break;
    Rows rows;
    rows.start(shared, group, job, p);
    fence_async();
    release(shared + Q_FREE);

    if (job.tiles > 0) {
      barrier_wait(slot.at(shared + K_FULL), slot.parity);
      take_turn();
      rows.issue_scores(slot.tile(shared + K_AT));
      pass_turn();
      const Ticket ticket = read_ticket(slot.at(shared + TICKET_AT));
      rows.await_scores<0>();
      release(slot.at(shared + K_FREE));
      rows.weigh(job, ticket, p);
      rows.hand_over();

      // Each round multiplies this tile's keys and the previous tile's values.
      _Pragma("unroll 1") for (int left = job.tiles - 1; left > 0; left--) {
        const Slot previous = slot;
        slot.advance();
        barrier_wait(slot.at(shared + K_FULL), slot.parity);
        take_turn();
        rows.issue_scores(slot.tile(shared + K_AT));
#if TURNS == 2
        pass_turn();
#endif
        barrier_wait(previous.at(shared + V_FULL), previous.parity);
        rows.issue_values(previous.tile(shared + V_AT));
#if TURNS == 1
        pass_turn();
#endif
        const Ticket ticket = read_ticket(slot.at(shared + TICKET_AT));
        rows.await_scores<1>();
        release(slot.at(shared + K_FREE));
        rows.weigh(job, ticket, p);
        rows.await_values();
        release(previous.at(shared + V_FREE));
        rows.fold();
        rows.hand_over();
      }

      barrier_wait(slot.at(shared + V_FULL), slot.parity);
      rows.issue_values(slot.tile(shared + V_AT));
      rows.await_values();
      release(slot.at(shared + V_FREE));
      rows.fold();
      slot.advance();
    }
    rows.normalise(job, p);
    write_rows(rows.acc, group, job, p);
  }
  if (group == 0) take_turn();  // the last pass, which no round took
}

extern "C" __global__ void __launch_bounds__(384, 1)
attend(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
       const __grid_constant__ TensorMap v, const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) unsigned char memory[];
  const u32 shared = __cvta_generic_to_shared(memory);
  if (threadIdx.x == 0) {
    barrier_init(shared + Q_FULL, 1), barrier_init(shared + Q_FREE, 8);
    for (u32 at = shared; at < shared + STAGES * SLOT_BYTES; at += SLOT_BYTES) {
      barrier_init(at + K_FULL, 1), barrier_init(at + K_FREE, 8);
      barrier_init(at + V_FULL, 1), barrier_init(at + V_FREE, 8);
    }
    fence_async();
  }
  __syncthreads();

  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(504 - 2 * REGS));
    if (warp == 0) feed(shared, q, k, v, p);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGS));
    compute(shared, warp / 4 - 1, p);
  }
}
