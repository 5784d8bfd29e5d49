#include "common/softmax.cuh"
#include "sm80/ptx.cuh"

constexpr int RUN = 32, RUNS = BLOCK_N / RUN, RUN_BYTES = RUN * HEAD_DIM, WARPS = THREADS / 32;
constexpr int K_AT = 0, V_AT = RUNS * RUN_BYTES, SCALES_AT = 2 * V_AT;
constexpr int BIAS_AT = SCALES_AT + RUNS * 16, STAGE_BYTES = SHARED_BYTES / 2;
static_assert(BIAS_AT + BLOCK_N * 4 <= STAGE_BYTES && STAGE_BYTES % 128 == 0, "");

struct Inputs {
  const unsigned short* q;
  i64 q_batch, q_head, q_row;
  const char *k8, *v8;
  int block_q;
  int run_bits;
};

struct Loader {
  static constexpr int PART_BYTES = RUN_BYTES * RUNS / WARPS;
  TileList list;
  const char *k8, *v8;
  const float4* scales;
  const float* bias;
  int slot, part, runs, bits, padding, tiles, partial_tiles;
  int place, entry, previous;

  INLINE Loader(const Params& params, const Inputs& in, const WorkTile& work)
      : list(params, work, RUN << in.run_bits), bits(in.run_bits) {
    const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
    slot = warp % RUNS, part = warp / RUNS * PART_BYTES + lane * 16;
    runs = (params.seqlen_k + RUN - 1) / RUN;
    const i64 first = (i64)((work.batch * params.heads + work.head) / params.gqa_ratio) * runs;
    k8 = in.k8 + first * RUN_BYTES + part, v8 = in.v8 + first * RUN_BYTES + part;
    scales = params.scales + first;
    bias = bias_of(params, work.batch, work.head, work.m_block * BLOCK_M / in.block_q);
    padding = -(list.length << bits) & (RUNS - 1);
    tiles = (padding + (list.length << bits)) / RUNS;
    partial_tiles = (padding + (list.partial << bits) + RUNS - 1) / RUNS;
    place = slot - padding;
    if (tiles > 0) look_up();
  }

  INLINE void look_up() { entry = list[min(max(place, 0) >> bits, list.length - 1)]; }

  template <int ROW_BYTES>
  INLINE void copy_run(u32 tile, const char* source, int run) const {
    UNROLL for (int i = 0; i < PART_BYTES; i += 512)
      cp_async16(tile + slot * RUN_BYTES + swizzled<ROW_BYTES>(part + i % 1024) + i / 1024 * 1024,
                 source + (u64)(u32)run * RUN_BYTES + i);
  }

  template <bool WITH_BIAS, bool WITH_V = true>
  INLINE void load(u32 stage, const Params& params) {
    const int listed = (entry << bits) + (place & ((1 << bits) - 1)), run = min(listed, runs - 1);
    copy_run<HEAD_DIM>(stage + K_AT, k8, run);
    if (WITH_V) copy_run<RUN>(stage + V_AT, v8, PIPELINED ? previous : run);
    if (part == 0) cp_async16(stage + SCALES_AT + slot * 16, scales + run);
    if (WITH_BIAS && part < 512) {
      const int key = place < 0 ? params.seqlen_k : listed * RUN + part / 16;
      const u32 target = stage + BIAS_AT + slot * RUN * 4 + part / 4;
      if (key < min(params.biased, params.seqlen_k)) cp_async4(target, bias + key);
      else *shared_pointer<float>(target) = key < params.seqlen_k ? 0 : hidden();
    }
    previous = run, place += RUNS;
    look_up();
  }
};

template <int ROW_BYTES>
INLINE void load_b(u32 (&b)[4], u32 tile, int first_row, int first_byte) {
  const int lane = threadIdx.x % 32;
  const u32 own = (lane % 8 + lane / 16 * 8) * ROW_BYTES + lane / 8 % 2 * 16;
  ldmatrix(b, tile + first_row * ROW_BYTES + swizzled<ROW_BYTES>(own + first_byte));
}

INLINE void await_stage() { cp_async_wait(), __syncthreads(); }

struct Mainloop : Int8Softmax {
  static constexpr float MAGIC = 12582912;
  static constexpr int STRIPS = BLOCK_N / 16, DEPTH = HEAD_DIM / 32;
  float scores[STRIPS][8], own[RUNS][2], scale[RUNS][2], offset[RUNS][2], inverse_v_scale[RUNS];
  float base[2], lead[2], p_sum[2];
  u32 p[RUNS][4], byte_sum[2];
  int magic[4];
  u32 zero;

  INLINE void load_k(u32 (&k)[DEPTH][4], u32 stage, int strip) {
    UNROLL for (int i = 0; i < DEPTH; i++) load_b<HEAD_DIM>(k[i], stage + K_AT, 16 * strip, 32 * i);
  }

  INLINE void load_v(u32 (&v)[RUNS][4], u32 stage, int strip) {
    UNROLL for (int i = 0; i < RUNS; i++) load_b<RUN>(v[i], stage + V_AT, i * HEAD_DIM + 16 * strip, 0);
  }

  INLINE void qk(const u32 (&k)[DEPTH][4], int strip) {
    int dots[8];
    const u32 z[4] = {zero, zero, zero, zero};
    UNROLL for (int i = 0; i < DEPTH; i++) {
      UNROLL for (int n = 0; n < 2; n++) mma_s8(dots + 4 * n, q[i], k[i] + 2 * n, i ? dots + 4 * n : magic);
      UNROLL for (int e = 0; e < (EXTRA + i % 2) / 2; e++)
        UNROLL for (int n = 0; n < 2; n++) mma_s8(dots + 4 * n, z, k[i] + 2 * n, dots + 4 * n);
    }
    UNROLL for (int i = 0; i < 8; i++) scores[strip][i] = __int_as_float(dots[i]);
  }

  INLINE void pv(int (&d)[8], const u32 (&v)[RUNS][4]) {
    const u32 z[4] = {zero, zero, zero, zero};
    UNROLL for (int i = 0; i < 8; i++) d[i] = 0;
    UNROLL for (int i = 0; i < RUNS; i++) {
      UNROLL for (int n = 0; n < 2; n++) mma_u8(d + 4 * n, p[i], v[i] + 2 * n, d + 4 * n);
      UNROLL for (int e = 0; e < (EXTRA + i % 2) / 2; e++)
        UNROLL for (int n = 0; n < 2; n++) mma_u8(d + 4 * n, z, v[i] + 2 * n, d + 4 * n);
    }
  }

  template <bool PARTIAL>
  INLINE void reduce_strip(u32 stage, int strip) {
    const int run = strip / 2;
    if (strip % 2 == 0) {
      const float4 scales = load_shared<float4>(stage + SCALES_AT + run * 16);
      inverse_v_scale[run] = scales.w;
      UNROLL for (int row = 0; row < 2; row++) {
        scale[run][row] = q_scale[row] * scales.x;
        offset[run][row] = PARTIAL ? scales.z : fmaf(-MAGIC, scale[run][row], scales.z);
      }
    }
    if (PARTIAL) {
      UNROLL for (int i = 0; i < 8; i++) scores[strip][i] -= MAGIC;
      const float* bias = shared_pointer<float>(stage + BIAS_AT) + 16 * strip;
      add_bias(scores[strip], scale[run], bias, [](const float2* at) { return *at; });
    }
    UNROLL for (int row = 0; row < 2; row++) {
      const float highest = thread_max(scores[strip], row);
      own[run][row] = strip % 2 ? max(own[run][row], highest) : highest;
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
      float top = -100;
      UNROLL for (int run = 0; run < RUNS; run++) {
        if (PARTIAL) scale[run][row] = 1, own[run][row] -= base[row];
        const float x = fmaf(own[run][row], scale[run][row], offset[run][row]);
        top = run || PARTIAL ? max(top, x) : x;
      }
      lead[row] = quad_max(top);
      UNROLL for (int run = 0; run < RUNS; run++) offset[run][row] += LOG2_255 - lead[row];
    }
    UNROLL for (int i = 0; i < STRIPS * 8 * PARTIAL; i++) scores[i / 8][i % 8] -= base[row_of(i)];
  }

  INLINE void exponentiate(int strip) {
    const int run = strip / 2;
    UNROLL for (int row = 0; row < 2; row++) {
      if (strip == 0) p_sum[row] = 0, byte_sum[row] = 0;
      float exact[4];
      u32& word = p[run][strip % 2 * 2 + row];
      word = quantise_p(scores[strip], row, scale[run][row], offset[run][row], exact);
      byte_sum[row] = add_bytes(word, byte_sum[row]);
      UNROLL for (int i = 0; i < (EXACT_SUM ? 4 : strip % 2); i++) p_sum[row] = fmaf(exact[i], inverse_v_scale[run], p_sum[row]);
    }
  }

  INLINE void rescale() { update_max({base[0] + lead[0], base[1] + lead[1]}); }

  INLINE void count() {
    UNROLL for (int row = 0; row < 2; row++)
      add_sums(row, base[row] - row_max[row] + lead[row], 1, p_sum[row], byte_sum[row]);
  }

  // FINISH the tile whose scores are held, and BEGIN the next.
  template <bool FINISH, bool BEGIN, bool PARTIAL, typename Load>
  INLINE void step(u32 stage, Load load) {
    u32 k[2][DEPTH][4], v[2][RUNS][4];
    int d[2][8];
    if (FINISH && EARLY) exponentiate(0);
    await_stage();
    if (BEGIN) load_k(k[0], stage, 0);
    if (FINISH && !EARLY) exponentiate(0);
    UNROLL for (int strip = 0; strip < STRIPS; strip++) {
      const bool last = strip + 1 == STRIPS;
      if (BEGIN && !last) load_k(k[~strip & 1], stage, strip + 1);
      if (FINISH && last) load_v(v[0], stage, 0);
      if (BEGIN) qk(k[strip & 1], strip);
      if (FINISH && !last) exponentiate(strip + 1);
      if (BEGIN && strip >= LAG) reduce_strip<PARTIAL>(stage, strip - LAG);
      if (strip == LOAD_AT) load();
      if (FINISH && last) count();
      if (strip % FENCE == FENCE - 1) schedule_barrier();
    }
    constexpr int N = HEAD_DIM / 16, SPREAD = N / 2, EACH = (LAG + SPREAD - 1) / SPREAD;
    UNROLL for (int strip = 0; strip < N; strip++) {
      if (FINISH && strip + 1 < N) load_v(v[~strip & 1], stage, strip + 1);
      if (FINISH) pv(d[strip & 1], v[strip & 1]);
      if (FINISH && strip > 0) accumulate(d[~strip & 1], 8 * (strip - 1));
      UNROLL for (int i = strip * EACH; i < (strip + 1) * EACH; i++)
        if (BEGIN && i < LAG) reduce_strip<PARTIAL>(stage, STRIPS - LAG + i);
      if (BEGIN && strip == (LAG + EACH - 1) / EACH) reduce_tile<PARTIAL>();
      if (strip % FENCE == FENCE - 1 && strip + 1 < N) schedule_barrier();
    }
    if (FINISH) accumulate(d[1], HEAD_DIM / 2 - 8);
    if (BEGIN) rescale();
  }
};

template <bool PARTIAL>
INLINE void step(Mainloop& mainloop, Loader& loader, u32& stage, u32& other, const Params& params) {
  mainloop.step<true, true, PARTIAL>(stage, [&] { loader.load<PARTIAL>(other, params); });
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
#if PIPELINED
  if (loader.tiles > 0) loader.load<true, false>(other, params), loader.load<true>(stage, params);
#else
  if (loader.tiles > 0) loader.load<true>(stage, params);
#endif

  const int first_row = work.m_block * BLOCK_M + threadIdx.x / 32 * 16;
  const unsigned short* q = in.q + work.batch * in.q_batch + work.head * in.q_head;
  const auto load_q = [&](int half, int channel) {
    const int row = min(first_row + (int)threadIdx.x % 32 / 4 + 8 * half, params.seqlen_q - 1);
    return channel < params.actual_dim ? __ldg((const uint2*)(q + row * in.q_row + channel)) : uint2{};
  };
  const float* statistics = params.statistics + pair / params.gqa_ratio * 4 * HEAD_DIM;
  Mainloop mainloop;
  mainloop.zero = in.run_bits >> 8;
  UNROLL for (int i = 0; i < 4; i++) mainloop.magic[i] = __shfl_sync(ALL_LANES, 0x4B400000 + (OPAQUE ? threadIdx.x * mainloop.zero : 0), i);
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
