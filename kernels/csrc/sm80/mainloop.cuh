// One iteration begins a key tile (QK, the maximum, the first exponentials) and finishes the tile
// before it (the other exponentials, PV). So the tensor cores have work during all of the softmax.
//
// A warp issues in order, so the overlap is laid out by hand. An iteration is a series of steps.
// Each has four independent MMAs, for 32 columns and a depth of 32, and a share of the rest.

#pragma once
#include "common/softmax.cuh"
#include "sm80/loader.cuh"

struct Mainloop : Int8Softmax {
  // QK starts from this float's bits. Adding an integer below 2^22 to them adds it to the float.
  static constexpr float MAGIC = 0x1.8p23f;
  static constexpr int DEPTH = HEAD_DIM / 32, QK_STEPS = RUNS * DEPTH, STEPS = 2 * QK_STEPS;
  // Words of P. The early ones wait beside the last tile's, so registers limit their number.
  static constexpr int WORDS = 4 * RUNS, EARLY_WORDS = WORDS / DEPTH;
  static constexpr int LOAD_AHEAD = 2;  // steps from ldmatrix to MMA
  // ptxas may reorder within this many steps. Left free, it puts all the MMAs together.
  static constexpr int WINDOW = 4;

  float scores[RUNS][16];
  // A weight is exp2(score * scale + offset). Each run has its own k and v scales, and `offset`
  // folds the latter into the weights.
  float scale[RUNS][2], offset[RUNS][2], inverse_v_scale[RUNS];
  float own_max[RUNS][2];  // over this thread's elements; a full tile needs only the first
  float base[2], lead[2];  // the tile's maximum is their sum, and `base` may be huge
  float p_sum[2];
  u32 p[RUNS][4], next_p[RUNS][4], byte_sum[2];
  int zero, magic[4], pv[2][16];

  INLINE explicit Mainloop(int zero) : zero(zero) {
    // Made opaque, or ptxas would write the four registers again before each MMA.
    UNROLL for (int i = 0; i < 4; i++)
      magic[i] = __shfl_xor_sync(ALL_LANES, __float_as_int(MAGIC) + (threadIdx.x & zero), i + 1);
  }

  INLINE void load_operand(u32 (&b)[2][4], u32 stage, int step) {
    const int at = step < QK_STEPS
                       ? K_AT + step * 1024
                       : V_AT + step % RUNS * RUN_BYTES + (step - QK_STEPS) / RUNS * 1024;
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
      add_bias(scores[run], scale[run], bias);
    }
    UNROLL for (int row = 0; row < 2; row++) {
      const float top = thread_max(scores[run], row);
      if (PARTIAL) {
        own_max[run][row] = top;
      } else {
        const float scaled = fmaf(top, scale[run][row], offset[run][row]);
        own_max[0][row] = run ? max(own_max[0][row], scaled) : scaled;
      }
    }
  }

  // Subtract a partial tile's maximum on its own: a huge bias would swallow the offsets.
  INLINE float rebase(int row) {
    float top = own_max[0][row];
    UNROLL for (int run = 1; run < RUNS; run++) top = max(top, own_max[run][row]);
    base[row] = masked_max(top);
    top = -100;  // finite, in case every key is hidden
    UNROLL for (int run = 0; run < RUNS; run++) {
      scale[run][row] = 1;
      top = max(top, own_max[run][row] - base[row] + offset[run][row]);
      UNROLL for (int i = 0; i < 16; i++)
        if (row_of(i) == row) scores[run][i] -= base[row];
    }
    return top;
  }

  template <bool PARTIAL>
  INLINE void reduce_tile() {
    UNROLL for (int row = 0; row < 2; row++) {
      base[row] = 0;
      lead[row] = quad_max(PARTIAL ? rebase(row) : own_max[0][row]);
      UNROLL for (int run = 0; run < RUNS; run++) offset[run][row] += LOG2_255 - lead[row];
    }
  }

  INLINE u32 exponentiate(int word) {
    const int run = word / 4, row = word % 2;
    if (word < 2) p_sum[row] = 0, byte_sum[row] = 0;
    float exact[4];
    const u32 bytes = quantise_p<WORDS>(scores[run], word, scale[run][row], offset[run][row], exact);
    byte_sum[row] = add_bytes(bytes, byte_sum[row]);
    UNROLL for (int i = 0; i < 4; i++)
      p_sum[row] = fmaf(exact[i], inverse_v_scale[run], p_sum[row]);
    return bytes;
  }

  // Step `s` of finishing a tile. Its scores are used up before the next tile's replace them.
  INLINE void finish_step(int s, const u32 (&b)[2][4]) {
    UNROLL for (int w = EARLY_WORDS; w < WORDS; w++)
      if (s == (w - EARLY_WORDS) * (QK_STEPS - 2) / (WORDS - EARLY_WORDS))
        p[w / 4][w % 4] = exponentiate(w);
    if (s < QK_STEPS) return;
    if (s == QK_STEPS)
      UNROLL for (int row = 0; row < 2; row++)
        add_sums(row, lead[row], 1, p_sum[row], byte_sum[row]);
    const int group = (s - QK_STEPS) / RUNS, run = s % RUNS, zeros[4] = {};
    int* d = pv[group % 2];  // 32 channels, while the 32 before them are added to `acc`
    UNROLL for (int n = 0; n < 4; n++)
      mma_u8(d + 4 * n, p[run], b[n / 2] + n % 2 * 2, run ? d + 4 * n : zeros);
    if (group > 0 && run == 0) accumulate(pv[(group - 1) % 2], 16 * (group - 1));
  }

  template <bool PARTIAL>
  INLINE void begin_step(int s, const u32 (&b)[2][4], int (&dots)[16], u32 stage) {
    constexpr int EXP_FROM = QK_STEPS + 2;
    if (s < QK_STEPS) {
      UNROLL for (int n = 0; n < 4; n++)
        mma_s8(dots + 4 * n, q[s % DEPTH], b[n / 2] + n % 2 * 2, s % DEPTH ? dots + 4 * n : magic);
      if (s % DEPTH == DEPTH - 1)
        UNROLL for (int i = 0; i < 16; i++) scores[s / DEPTH][i] = __int_as_float(dots[i]);
    }
    if (s > 0 && s <= QK_STEPS && s % DEPTH == 0) reduce_run<PARTIAL>(stage, s / DEPTH - 1);
    if (s == QK_STEPS + 1) reduce_tile<PARTIAL>();
    UNROLL for (int w = 0; w < EARLY_WORDS; w++)
      if (s == EXP_FROM + w * (STEPS - EXP_FROM) / EARLY_WORDS)
        next_p[w / 4][w % 4] = exponentiate(w);
  }

  // `refill` starts the copies into the other stage, which every warp has left by then.
  template <bool FINISH, bool BEGIN, bool PARTIAL, typename Refill>
  INLINE void iterate(u32 stage, Refill refill) {
    u32 b[STEPS][2][4];
    int dots[16];
    cp_async_wait(), __syncthreads();
    UNROLL for (int s = -LOAD_AHEAD; s < STEPS; s++) {
      const int next = s + LOAD_AHEAD;
      if (next < STEPS && (next < QK_STEPS ? BEGIN : FINISH)) load_operand(b[next], stage, next);
      if (s < 0) continue;
      if (FINISH) finish_step(s, b[s]);
      if (BEGIN) begin_step<PARTIAL>(s, b[s], dots, stage);
      if (s == 1) refill();  // not at 0, where the first MMAs would wait for its addresses
      if (s % WINDOW == WINDOW - 1 && s + 1 < STEPS) schedule_barrier();
    }
    if (FINISH) accumulate(pv[(DEPTH - 1) % 2], 16 * (DEPTH - 1));
    if (!BEGIN) return;
    // The xor keeps the compiler from putting these words' last instructions off to the next tile.
    UNROLL for (int w = 0; w < EARLY_WORDS; w++) p[w / 4][w % 4] = next_p[w / 4][w % 4] ^ zero;
    update_max({base[0] + lead[0], base[1] + lead[1]});
    UNROLL for (int row = 0; row < 2; row++) lead[row] += base[row] - row_max[row];
  }
};
