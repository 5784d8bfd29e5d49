// Copies key tiles into shared memory. A tile is gathered from runs of 32 keys.
//
// `Quantised` stores each run as the 8 x 16-byte matrices that ldmatrix reads, one after another.
// So a run is copied as it lies, and no read meets a bank conflict.

#pragma once
#include "common/mask.cuh"
#include "sm80/ptx.cuh"

constexpr int BLOCK_N = BLOCK_M, RUN = 32, RUNS = BLOCK_N / RUN, RUN_BYTES = RUN * HEAD_DIM;

// A stage holds one tile's K, scales and biases, and the V of the tile before it.
constexpr int K_AT = 0, V_AT = RUNS * RUN_BYTES, SCALES_AT = 2 * V_AT;
constexpr int BIAS_AT = SCALES_AT + RUNS * 16, STAGE_BYTES = SHARED_BYTES / 2;
static_assert(BIAS_AT + BLOCK_N * 4 <= STAGE_BYTES && STAGE_BYTES % 128 == 0, "see sm80.py");

struct Inputs {  // mirrored in engines/sm80.py; strides count elements
  const unsigned short* q;
  i64 q_batch, q_head, q_row;
  const uint4 *k8, *v8;
  int block_q;   // this many queries share a row of the bias
  int run_bits;  // an entry of the tile list stands for 2^run_bits runs
  int zero;      // which the compiler cannot know
};

// Each run of a tile has its own warps. If the listed runs fill no whole number of tiles, the first
// tile is padded with hidden ones.
struct Loader {
  static constexpr int CHUNKS = RUN_BYTES / 16, THREADS_A_RUN = THREADS / RUNS;
  const Params& params;
  const Inputs& in;
  TileList list;
  const float* bias;
  int tiles, partial_tiles;
  u32 first_run;  // of this head
  int place;      // of this thread's next run among the listed ones; negative for padding
  int entry;      // the list's entry for that place, read a tile ahead
  int previous_run;

  INLINE Loader(const Params& params, const Inputs& in, const WorkTile& work)
      : params(params), in(in), list(params, work, RUN << in.run_bits) {
    first_run = (work.batch * params.heads + work.head) / params.gqa_ratio * runs();
    bias = bias_of(params, work.batch, work.head, work.m_block * BLOCK_M / in.block_q);
    const int listed = list.length << in.run_bits, padding = -listed & (RUNS - 1);
    tiles = (padding + listed) / RUNS;
    partial_tiles = (padding + (list.partial << in.run_bits) + RUNS - 1) / RUNS;
    place = int(threadIdx.x / THREADS_A_RUN) - padding;
    if (tiles > 0) look_up();
  }

  INLINE int runs() const { return (params.seqlen_k + RUN - 1u) / RUN; }

  INLINE void look_up() { entry = list[min(max(place, 0) >> in.run_bits, list.length - 1)]; }

  INLINE void copy_run(u32 tile, const uint4* source, int run) const {
    const u32 slot = threadIdx.x / THREADS_A_RUN, own = threadIdx.x % THREADS_A_RUN;
    source += (first_run + run) * CHUNKS + own;
    UNROLL for (int i = 0; i < CHUNKS; i += THREADS_A_RUN)
      cp_async16(tile + 16 * (slot * CHUNKS + own + i), source + i);
  }

  // Start filling the next stage. Past the end of the list, its K is one that nobody reads.
  template <bool WITH_BIAS, bool WITH_V = true>
  INLINE void load(u32 stage) {
    const u32 slot = threadIdx.x / THREADS_A_RUN, own = threadIdx.x % THREADS_A_RUN;
    const int listed = (entry << in.run_bits) + (place & ((1 << in.run_bits) - 1));
    const int run = min(listed, runs() - 1);
    copy_run(stage + K_AT, in.k8, run);
    if (WITH_V) copy_run(stage + V_AT, in.v8, previous_run);
    if (own == 0) cp_async16(stage + SCALES_AT + slot * 16, params.scales + (first_run + run));
    if (WITH_BIAS && own < RUN) {
      const int key = place < 0 ? params.seqlen_k : listed * RUN + own;
      const u32 target = stage + BIAS_AT + 4 * (slot * RUN + own);
      if (key < min(params.biased, params.seqlen_k))
        cp_async4(target, bias + key);
      else
        *shared_pointer<float>(target) = key < params.seqlen_k ? 0 : hidden();
    }
    previous_run = run, place += RUNS;
    look_up();
  }
};
