// Online softmax with both products in 8 bits, for a warp's 16 rows. Scores are in log2 units.
//
// P is bytes relative to its own tile's maximum, and V is bytes plus 128. A tile's PV is then an
// integer below 2^23, whose bits are also the denormal float PV * 2^-149. One multiply-add
// therefore converts it, scales it and adds it to the running sum.

#pragma once
#include "common/mask.cuh"

constexpr float LOG2_255 = 7.994353436858858f;

// Word `word` of a tile's WORDS in the A operand of PV: four weights of row `word % 2`, from the
// scores that this thread already holds. `Quantised` stores V's keys in the matching order.
//
// Rounding to nearest would drop every faint weight, and that bias adds up over a render's steps.
// So the first weight of each word is dithered: it rounds up from a threshold, and a row's
// thresholds are spread evenly from 0 to 1/4. Faint weights then keep their sum. To make up for it
// in the others, three words in four round their second weight down. All this is one add a word.
template <int WORDS, typename T, int N>
INLINE u32 quantise_p(const T (&scores)[N], int word, float scale, float offset, float (&p)[4]) {
  UNROLL for (int i = 0; i < 4; i++) {
    const float score = scores[(word / 2 * 8 + word % 2 * 2 + i / 2 * 4 + i % 2) % N];
    p[i] = fast_exp2(fmaf(score, scale, offset));
  }
  const float threshold = (word / 2 * 5 % (WORDS / 2) + 0.5f) / (2 * WORDS);
  return word / 2 % 4 < 3 ? pack_u8_two_down(p[0] + (1 - threshold), p[1], p[2], p[3])
                          : pack_u8(p[0] + (0.5f - threshold), p[1], p[2], p[3]);
}

struct Int8Softmax {
  static constexpr int BALANCE = 1, VALUE_MEAN = 2, VALUE_SPREAD = 3;  // as in ops/common.py
  // `row_max` may lag the true maximum by this much, so most tiles rescale nothing
  // (FlashAttention-4, Zadouri et al.).
  static constexpr float SLACK = 16;
  static constexpr float BOOST = 0x1p60f, UNBOOST = 0x1p89f;  // together 2^149

  u32 q[HEAD_DIM / 32][4];
  float q_scale[2], row_max[2], row_sum[2], acc[HEAD_DIM / 2];
  float zero_point[2];  // what V's 128 has added to each element of `acc`
  float pv_scale[2];    // of the tile that is accumulated next

  // Balance and quantise the queries, each row with its own scale. `load(row, channel)` gives four
  // 16-bit channels.
  template <typename Load>
  INLINE void start(Load load, const float* statistics, float qk_scale) {
    const int quad = threadIdx.x % 4;
    UNROLL for (int row = 0; row < 2; row++) {
      float x[HEAD_DIM / 16][4];
      u32 largest = 0;  // compared as bits, which keeps a NaN
      UNROLL for (int i = 0; i < HEAD_DIM / 16; i++) {
        const uint2 raw = load(row, 16 * i + 4 * quad);
        const float2 low = unpack_elements(raw.x), high = unpack_elements(raw.y);
        const float4 by = *(const float4*)(statistics + BALANCE * HEAD_DIM + 16 * i + 4 * quad);
        x[i][0] = low.x * by.x, x[i][1] = low.y * by.y;
        x[i][2] = high.x * by.z, x[i][3] = high.y * by.w;
        UNROLL for (int j = 0; j < 4; j++)
          largest = max(largest, __float_as_uint(x[i][j]) & ~(1u << 31));
      }
      const float scale = __uint_as_float(quad_max(largest)) * (1.f / 127);
      const float by = __fdividef(1, max(scale, 1e-37f));
      q_scale[row] = scale * qk_scale;
      UNROLL for (int i = 0; i < HEAD_DIM / 16; i++)
        q[i / 2][i % 2 * 2 + row] = pack_s8(x[i][0] * by, x[i][1] * by, x[i][2] * by, x[i][3] * by);
      row_sum[row] = zero_point[row] = pv_scale[row] = 0, row_max[row] = LOWEST;
    }
    UNROLL for (int i = 0; i < HEAD_DIM / 2; i++) acc[i] = 0;
  }

  INLINE void update_max(const float (&tile_max)[2]) {
    const bool outgrown = tile_max[0] > row_max[0] + SLACK || tile_max[1] > row_max[1] + SLACK;
    if (!__any_sync(ALL_LANES, outgrown)) return;
    float decay[2];
    UNROLL for (int row = 0; row < 2; row++) {
      const float raised = max(row_max[row], tile_max[row]);
      decay[row] = fast_exp2(row_max[row] - raised);
      row_max[row] = raised;
      row_sum[row] *= decay[row], zero_point[row] *= decay[row], pv_scale[row] *= decay[row];
    }
    UNROLL for (int i = 0; i < HEAD_DIM / 2; i++) acc[i] *= decay[row_of(i)];
  }

  // Count a tile whose maximum is `lead` above `row_max`. The sums are of this thread's weights.
  INLINE void add_sums(int row, float lead, float v_scale, float p_sum, u32 byte_sum) {
    const float weight = fast_exp2(lead);
    pv_scale[row] = weight * v_scale * BOOST;
    row_sum[row] = fmaf(weight, p_sum, row_sum[row]);
    zero_point[row] = fmaf(pv_scale[row], __uint_as_float(byte_sum * 128), zero_point[row]);
  }

  // Add that tile's PV to the elements from `first` on.
  template <int N>
  INLINE void accumulate(const int (&pv)[N], int first = 0) {
    UNROLL for (int i = 0; i < N; i++)
      acc[first + i] = fmaf(__int_as_float(pv[i]), pv_scale[row_of(i)], acc[first + i]);
  }

  // Turn `acc` into the output. A row that saw no key gives zeros.
  INLINE void normalise(const float* statistics) {
    float inverse[2];
    UNROLL for (int row = 0; row < 2; row++) {
      zero_point[row] = quad_sum(zero_point[row]) * UNBOOST;
      row_sum[row] = quad_sum(row_sum[row]);
      inverse[row] = __fdividef(1, row_sum[row]);
    }
    UNROLL for (int i = 0; i < HEAD_DIM / 2; i += 4) {
      const float* channel = statistics + 2 * i + threadIdx.x % 4 * 2;
      const float2 spread = *(const float2*)(channel + VALUE_SPREAD * HEAD_DIM);
      const float2 mean = *(const float2*)(channel + VALUE_MEAN * HEAD_DIM);
      UNROLL for (int j = i; j < i + 4; j++) {
        const float x = fmaf(acc[j], UNBOOST, -zero_point[row_of(j)]) * inverse[row_of(j)];
        const float restored = j % 2 ? fmaf(x, spread.y, mean.y) : fmaf(x, spread.x, mean.x);
        acc[j] = row_sum[row_of(j)] == 0 ? 0 : restored;
      }
    }
  }
};
