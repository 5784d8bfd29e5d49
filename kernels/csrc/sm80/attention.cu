#include "common/softmax.cuh"
#include "sm80/ptx.cuh"

constexpr int RUN = 32, RUNS = BLOCK_N / RUN, RUN_BYTES = RUN * HEAD_DIM, WARPS = THREADS / 32;
constexpr int K_AT = 0, V_AT = RUNS * RUN_BYTES, SCALES_AT = 2 * V_AT;
constexpr int BIAS_AT = SCALES_AT + RUNS * 16, STAGE_BYTES = SHARED_BYTES / 2;
static_assert(BIAS_AT + BLOCK_N * 4 <= STAGE_BYTES && STAGE_BYTES % 128 == 0, "");

struct Inputs {
  const unsigned short* q;
  i64 q_batch, q_head, q_row;
  const uint4 *k8, *v8;
  int block_q;
  int run_bits;
};

struct Loader {
  static constexpr int CHUNKS = RUN_BYTES / 16, LOADERS = THREADS / RUNS;
  const Params& params;
  const Inputs& in;
  TileList list;
  const float* bias;
  int tiles, partial_tiles;
  u32 first_run;
  int place, entry, previous;

  INLINE Loader(const Params& params, const Inputs& in, const WorkTile& work)
      : params(params), in(in), list(params, work, RUN << in.run_bits) {
    first_run = (work.batch * params.heads + work.head) / params.gqa_ratio * runs();
    bias = bias_of(params, work.batch, work.head, work.m_block * BLOCK_M / in.block_q);
    const int listed = list.length << in.run_bits, padding = -listed & (RUNS - 1);
    tiles = (padding + listed) / RUNS;
    partial_tiles = (padding + (list.partial << in.run_bits) + RUNS - 1) / RUNS;
    place = uniform(threadIdx.x / LOADERS) - padding;
    if (tiles > 0) look_up();
  }

  INLINE int runs() const { return (params.seqlen_k + RUN - 1u) / RUN; }

  INLINE void look_up() { entry = list[min(max(place, 0) >> in.run_bits, list.length - 1)]; }

  INLINE void copy_run(u32 tile, const uint4* source, int run) const {
    const u32 slot = threadIdx.x / LOADERS, own = threadIdx.x % LOADERS;
    source += (first_run + run) * CHUNKS + own;
    UNROLL for (int i = 0; i < CHUNKS; i += LOADERS) cp_async16(tile + 16 * (slot * CHUNKS + own + i), source + i);
  }

  template <bool WITH_BIAS, bool WITH_V = true>
  INLINE void load(u32 stage) {
    const u32 slot = threadIdx.x / LOADERS, own = threadIdx.x % LOADERS;
    const int listed = (entry << in.run_bits) + (place & ((1 << in.run_bits) - 1));
    const int run = min(listed, runs() - 1);
    copy_run(stage + K_AT, in.k8, run);
    if (WITH_V) copy_run(stage + V_AT, in.v8, previous);
    if (own == 0) cp_async16(stage + SCALES_AT + slot * 16, params.scales + (first_run + run));
    if (WITH_BIAS && own < RUN) {
      const int key = place < 0 ? params.seqlen_k : listed * RUN + own;
      const u32 target = stage + BIAS_AT + 4 * (slot * RUN + own);
      if (key < min(params.biased, params.seqlen_k)) cp_async4(target, bias + key);
      else *shared_pointer<float>(target) = key < params.seqlen_k ? 0 : hidden();
    }
    previous = run, place += RUNS;
    look_up();
  }
};

INLINE void await_stage() { cp_async_wait(), __syncthreads(); }

struct Mainloop : Int8Softmax {
  static constexpr float MAGIC = 12582912;
  static constexpr int DEPTH = HEAD_DIM / 32, QK_STEPS = RUNS * DEPTH, STEPS = 2 * QK_STEPS;
  static constexpr int WORDS = 4 * RUNS;
  float scores[RUNS][16], own[RUNS][2], scale[RUNS][2], offset[RUNS][2], inverse_v_scale[RUNS];
  float base[2], lead[2], p_sum[2];
  u32 p[RUNS][4], next_p[RUNS][4], byte_sum[2];
  int zero, magic[4], pv[2][16];

  INLINE void load_operand(u32 (&b)[2][4], u32 stage, int step) {
    const int at = step < QK_STEPS ? K_AT + step * 1024 : V_AT + step % RUNS * RUN_BYTES + (step - QK_STEPS) / RUNS * 1024;
    UNROLL for (int n = 0; n < 2; n++) ldmatrix(b[n], stage + threadIdx.x % 32 * 16 + at + 512 * n);
  }

  template <bool PARTIAL>
  INLINE void reduce_run(u32 stage, int run) {
    const float4 scales = load_shared<float4>(stage + SCALES_AT + run * 16);
    inverse_v_scale[run] = scales.w;
    UNROLL for (int row = 0; row < 2; row++) {
      scale[run][row] = q_scale[row] * scales.x;
      offset[run][row] = PARTIAL ? scales.z : fmaf(-MAGIC, scale[run][row], scales.z);
    }
    if (PARTIAL) {
      UNROLL for (int i = 0; i < 16; i++) scores[run][i] -= MAGIC;
      const float* bias = shared_pointer<float>(stage + BIAS_AT) + RUN * run;
      add_bias(scores[run], scale[run], bias, [](const float2* at) { return *at; });
    }
    UNROLL for (int row = 0; row < 2; row++) {
      const float top = thread_max(scores[run], row);
      if (PARTIAL) own[run][row] = top;
      else {
        const float x = fmaf(top, scale[run][row], offset[run][row]);
        own[0][row] = run ? max(own[0][row], x) : x;
      }
    }
  }

  template <bool PARTIAL>
  INLINE void reduce_tile() {
    UNROLL for (int row = 0; row < 2; row++) {
      base[row] = 0;
      if (PARTIAL) {
        float top = own[0][row];
        UNROLL for (int run = 1; run < RUNS; run++) top = max(top, own[run][row]);
        base[row] = masked_max(top);
      }
      float top = PARTIAL ? -100 : own[0][row];
      UNROLL for (int run = 0; run < RUNS * PARTIAL; run++) {
        if (PARTIAL) scale[run][row] = 1, own[run][row] -= base[row];
        const float x = fmaf(own[run][row], scale[run][row], offset[run][row]);
        top = run || PARTIAL ? max(top, x) : x;
      }
      lead[row] = quad_max(top);
      UNROLL for (int run = 0; run < RUNS; run++) offset[run][row] += LOG2_255 - lead[row];
    }
    UNROLL for (int i = 0; i < RUNS * 16 * PARTIAL; i++) scores[i / 16][i % 16] -= base[row_of(i)];
  }

  INLINE u32 exponentiate(int word) {
    const int run = word / 4, row = word % 2;
    if (word < 2) p_sum[row] = 0, byte_sum[row] = 0;
    float exact[4];
    const u32 bytes = quantise_p(scores[run], word % 4, scale[run][row], offset[run][row], exact);
    byte_sum[row] = add_bytes(bytes, byte_sum[row]);
    if (TREE) p_sum[row] = fmaf(exact[0] + exact[1] + (exact[2] + exact[3]), inverse_v_scale[run], p_sum[row]);
    else UNROLL for (int i = 0; i < 4; i++) p_sum[row] = fmaf(exact[i], inverse_v_scale[run], p_sum[row]);
    return bytes;
  }

  INLINE void count() {
    UNROLL for (int row = 0; row < 2; row++)
      add_sums(row, lead[row], 1, p_sum[row], byte_sum[row]);
  }

  template <bool FINISH, bool BEGIN, bool PARTIAL, typename Load>
  INLINE void step(u32 stage, Load load) {
    constexpr int EARLY_WORDS = EARLY * RUNS / 4, REDUCED = QK_STEPS + LAG + GAP, EXP_FROM = REDUCED + GAP;
    static_assert(EXP_FROM < STEPS, "");
    u32 b[STEPS][2][4];
    int dots[16];
    const int zeros[4] = {};
    await_stage();
    if (XOR == 2 && FINISH) UNROLL for (int w = 0; w < EARLY_WORDS; w++) p[w / 4][w % 4] ^= zero;
    UNROLL for (int s = -AHEAD; s < STEPS; s++) {
      if (s + AHEAD < STEPS && (s + AHEAD < QK_STEPS ? BEGIN : FINISH)) load_operand(b[s + AHEAD], stage, s + AHEAD);
      if (s < 0) continue;
      if (CARRY && FINISH && s == 0) accumulate(pv[~DEPTH & 1], HEAD_DIM / 2 - 16);
      UNROLL for (int w = EARLY_WORDS; w < WORDS; w++)
        if (FINISH && s == (w - EARLY_WORDS) * (QK_STEPS - SHORT) / (WORDS - EARLY_WORDS)) p[w / 4][w % 4] = exponentiate(w);
      if (BEGIN && s < QK_STEPS) {
        UNROLL for (int n = 0; n < 4; n++)
          mma_s8(dots + 4 * n, q[s % DEPTH], b[s][n / 2] + n % 2 * 2, s % DEPTH ? dots + 4 * n : magic);
        if (s % DEPTH == DEPTH - 1) UNROLL for (int i = 0; i < 16; i++) scores[s / DEPTH][i] = __int_as_float(dots[i]);
      }
      if (FINISH && s == QK_STEPS) count();
      if (FINISH && s >= QK_STEPS) {
        const int group = (s - QK_STEPS) / RUNS, run = s % RUNS;
        int* d = pv[group % 2];
        UNROLL for (int n = 0; n < 4; n++) mma_u8(d + 4 * n, p[run], b[s][n / 2] + n % 2 * 2, run ? d + 4 * n : zeros);
        if (group > 0 && run == min(LAG, RUNS - 1)) accumulate(pv[~group & 1], 16 * (group - 1));
      }
      UNROLL for (int run = 0; run < RUNS; run++)
        if (BEGIN && s == (run + 1) * DEPTH + LAG) reduce_run<PARTIAL>(stage, run);
      if (BEGIN && s == REDUCED) reduce_tile<PARTIAL>();
      UNROLL for (int w = 0; w < EARLY_WORDS; w++)
        if (BEGIN && s == EXP_FROM + w * (STEPS - EXP_FROM) / EARLY_WORDS) next_p[w / 4][w % 4] = exponentiate(w);
      if (s == LOAD_AT) load();
      if (s % FENCE == FENCE - 1 && s + 1 < STEPS) schedule_barrier();
    }
    if (FINISH && (!CARRY || !BEGIN)) accumulate(pv[~DEPTH & 1], HEAD_DIM / 2 - 16);
    if (CARRY && !FINISH) UNROLL for (int i = 0; i < 16; i++) pv[~DEPTH & 1][i] = 0;
    if (BEGIN) {
      UNROLL for (int w = 0; w < EARLY_WORDS; w++) p[w / 4][w % 4] = next_p[w / 4][w % 4] ^ (XOR == 1 ? zero : 0);
      update_max({base[0] + lead[0], base[1] + lead[1]});
      UNROLL for (int row = 0; row < 2; row++) lead[row] += base[row] - row_max[row];
    }
  }
};

template <bool PARTIAL>
INLINE void step(Mainloop& mainloop, Loader& loader, u32& stage, u32& other, const Params& params) {
  mainloop.step<true, true, PARTIAL>(stage, [&] { loader.load<PARTIAL>(other); });
  const u32 done = stage;
  stage = other, other = done;
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
attend(const Params params, const Inputs in) {
  extern __shared__ __align__(128) unsigned char memory[];
  u32 stage = __cvta_generic_to_shared(memory), other = stage + STAGE_BYTES;
  const u32 m_blocks = (params.seqlen_q + BLOCK_M - 1) / BLOCK_M, pair = blockIdx.x / m_blocks;
  const WorkTile work = {int(pair / params.heads), int(pair % params.heads), int(blockIdx.x % m_blocks)};
  Loader loader(params, in, work);
  if (loader.tiles > 0) loader.load<true, false>(other), loader.load<true>(stage);

  const int first_row = work.m_block * BLOCK_M + threadIdx.x / 32 * 16;
  const unsigned short* q = in.q + work.batch * in.q_batch + work.head * in.q_head;
  const auto load_q = [&](int half, int channel) {
    const int row = min(first_row + (int)threadIdx.x % 32 / 4 + 8 * half, params.seqlen_q - 1);
    return channel < params.actual_dim ? __ldg((const uint2*)(q + row * in.q_row + channel)) : uint2{};
  };
  const float* statistics = params.statistics + pair / params.gqa_ratio * 4 * HEAD_DIM;
  Mainloop mainloop;
  UNROLL for (int i = 0; i < 4; i++) mainloop.magic[i] = __shfl_xor_sync(ALL_LANES, 0x4B400000 + (threadIdx.x & in.run_bits >> 8), i + 1);
  mainloop.zero = in.run_bits >> 8;
  mainloop.start(load_q, statistics, params.qk_scale);

  if (loader.tiles > 0) {
    mainloop.step<false, true, true>(other, [] {});
    int tile = 1;
    ROLLED for (; tile < loader.partial_tiles; tile++) step<true>(mainloop, loader, stage, other, params);
    ROLLED for (; tile < loader.tiles; tile++) step<false>(mainloop, loader, stage, other, params);
    mainloop.step<true, false, false>(stage, [] {});
  }
  mainloop.normalise(statistics);
  store_output(mainloop.acc, first_row, work, params);
}
