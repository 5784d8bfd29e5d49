// The arithmetic of 64 query rows on one warpgroup, in 16 and in 8 bits behind one interface.
//
// A thread holds two rows, 8 apart. Element i of a product is in its row `row_of(i)` and in column
// 8 * (i / 4) + 2 * (lane % 4) + i % 2. Scores are in log2 units.

// Below every score: a running maximum that starts here never forms inf - inf.
constexpr float LOWEST = -3e38f;

INLINE constexpr int row_of(int i) { return i / 2 % 2; }

template <typename T>
INLINE void row_maxima(const T (&x)[64], T (&maxima)[2]) {
  UNROLL for (int row = 0; row < 2; row++) {
    T even = x[2 * row], odd = x[2 * row + 1];  // two chains, so that each waits less
    UNROLL for (int i = 4 + 2 * row; i < 64; i += 4) even = max(even, x[i]), odd = max(odd, x[i + 1]);
    maxima[row] = quad_max(max(even, odd));
  }
}

// Scale the scores of a partial tile and add the key bias, or else hide the keys past the end.
INLINE void mask_scores(float (&scores)[64], const float (&scale)[2], float (&maxima)[2],
                        const Job& job, const Ticket& ticket, const Params& p) {
  const int first = ticket.tile * TILE + threadIdx.x % 4 * 2;
  if (ticket.tile * TILE < p.biased) {
    const float* bias = p.bias + job.batch * p.bias_batch + job.head * p.bias_head +
                        (i64)(job.first_row / TILE) * p.bias_row + first;
    if ((ticket.tile + 1) * TILE < p.biased) prefetch(bias + TILE + threadIdx.x % 4 * 32);
    UNROLL for (int i = 0; i < 64; i += 4) {
      const float2 pair = __ldg((const float2*)(bias + 2 * i));
      UNROLL for (int j = i; j < i + 4; j++)
        scores[j] = fmaf(scores[j], scale[row_of(j)], j % 2 ? pair.y : pair.x);
    }
  } else {
    const float hidden = __int_as_float(0xFF800000);
    UNROLL for (int i = 0; i < 64; i++)
      scores[i] = i / 4 * 8 + i % 2 < p.keys - first ? scores[i] * scale[row_of(i)] : hidden;
  }
  row_maxima(scores, maxima);
  // The product with 0 lets a NaN in the inputs reach the output.
  UNROLL for (int row = 0; row < 2; row++) maxima[row] = max(maxima[row], LOWEST) + 0 * scale[row];
}

#if !EIGHT_BIT

struct Rows {
  // The reference score may lag the true maximum by this much, so most tiles rescale nothing
  // (FlashAttention-4, Zadouri et al.). Weights stay below 2^8, which fp16 holds.
  static constexpr float SLACK = 8;

  u32 q[WIDTH / 16][4], weights[TILE / 16][4];
  float scores[64], acc[WIDTH / 2], total[2], top[2], decay[2];

  INLINE void start(u32 shared, int group, const Job&, const Params&) {
    const int lane = threadIdx.x % 32, row = group * 64 + threadIdx.x / 32 % 4 * 16 + lane % 16;
    UNROLL for (int i = 0; i < WIDTH / 16; i++) {
      const u32 offset = row * 128 + i % 4 * 32 + lane / 16 * 16;
      load_fragment(q[i], shared + Q_AT + i / 4 * SLAB + swizzled<128>(offset));
    }
    UNROLL for (int i = 0; i < WIDTH / 2; i++) acc[i] = 0;
    UNROLL for (int row = 0; row < 2; row++) total[row] = 0, top[row] = LOWEST;
  }

  INLINE void issue_scores(u32 keys) {
    pin(acc), pin(weights);
    products_begin();
    UNROLL for (int i = 0; i < WIDTH / 16; i++)
      multiply_keys(scores, q[i], operand<128>(keys + i / 4 * SLAB + i % 4 * 32), i > 0);
    products_commit();
  }

  INLINE void issue_values(u32 values) {
    pin(acc), pin(weights);
    products_begin();
    UNROLL for (int i = 0; i < TILE / 16; i++)
      multiply_values(acc, weights[i], operand<128>(values + i * 16 * 128, SLAB), true);
    products_commit();
  }

  template <int PENDING>
  INLINE void await_scores() { products_wait<PENDING>(scores); }
  INLINE void await_values() { products_wait<0>(acc); }

  // Runs while the previous tile's values are still being multiplied.
  template <bool PARTIAL>
  INLINE void weigh(const Job& job, const Ticket& ticket, const Params& p) {
    float scale = p.scale, maxima[2];
    if (PARTIAL) {
      mask_scores(scores, {scale, scale}, maxima, job, ticket, p);
      scale = 1;
    } else {
      row_maxima(scores, maxima);
      maxima[0] *= scale, maxima[1] *= scale;
    }
    UNROLL for (int row = 0; row < 2; row++) {
      const float raised = maxima[row] > top[row] + SLACK ? maxima[row] : top[row];
      decay[row] = power_of_two(top[row] - raised);
      top[row] = raised;
      total[row] *= decay[row];
    }
    UNROLL for (int i = 0; i < 64; i++) {
      scores[i] = power_of_two(fmaf(scores[i], scale, -top[row_of(i)]));
      total[row_of(i)] += scores[i];
    }
    pin(scores);
  }

  INLINE void fold() {}  // the tensor cores add straight into `acc`

  template <bool PARTIAL>
  INLINE void convert_weights(Turns&) {
    UNROLL for (int i = 0; i < 32; i++)
      weights[i / 4][i % 4] = pack_elements(scores[2 * i], scores[2 * i + 1]);
    if (__any_sync(ALL_LANES, decay[0] != 1 || decay[1] != 1)) {
      UNROLL for (int i = 0; i < WIDTH / 2; i++) acc[i] *= decay[row_of(i)];
    }
  }

  INLINE void normalise(const Job&) {
    UNROLL for (int row = 0; row < 2; row++) {
      total[row] = quad_sum(total[row]);
      total[row] = total[row] == 0 ? 0 : 1 / total[row];
    }
    UNROLL for (int i = 0; i < WIDTH / 2; i++) acc[i] *= total[row_of(i)];
  }
};

#else

// Weights are bytes relative to their own tile's maximum, and values are bytes plus 128. Each
// tile's product is then an integer below 2^23, whose bits are also the float product * 2^-149.
// One multiply-add therefore converts it, scales it and adds it to the running sum.
struct Rows {
  static constexpr int BALANCE = 1, VALUE_MEAN = 2, VALUE_SPREAD = 3;  // as in common.py
  static constexpr float SLACK = 16;  // as above; only fp32 has to hold it here
  static constexpr float LOG2_255 = 7.994353436858858f;
  static constexpr float BOOST = 0x1p60f, UNBOOST = 0x1p89f;  // together 2^149

  u32 q[WIDTH / 32][4], weights[TILE / 32][4];
  int dots[64], product[WIDTH / 2];
  float scores[64], acc[WIDTH / 2], total[2], offsets[2], top[2], q_scale[2];
  float scale[2], maxima[2], value_step, share[2];

  template <typename T>
  INLINE T statistic(const Job& job, int row, int channel) {
    return load_shared<T>(job.statistics + (row * WIDTH + channel) * 4);
  }

  // Balance and quantise the queries, each row with its own step.
  INLINE void start(u32 shared, int group, const Job& job, const Params& p) {
    const int quad = threadIdx.x % 4;
    const int first_row = group * 64 + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
    UNROLL for (int row = 0; row < 2; row++) {
      float x[WIDTH / 16][4];
      int largest = 0;  // compared as bits, which keeps a NaN
      UNROLL for (int i = 0; i < WIDTH / 16; i++) {
        const u32 offset = (first_row + 8 * row) * 128 + i % 4 * 32 + quad * 8;
        const uint2 raw = load_shared<uint2>(shared + Q_AT + i / 4 * SLAB + swizzled<128>(offset));
        const float2 low = unpack_elements(raw.x), high = unpack_elements(raw.y);
        const float4 by = statistic<float4>(job, BALANCE, 16 * i + 4 * quad);
        x[i][0] = low.x * by.x, x[i][1] = low.y * by.y;
        x[i][2] = high.x * by.z, x[i][3] = high.y * by.w;
        UNROLL for (int j = 0; j < 4; j++) largest = max(largest, __float_as_int(x[i][j]) & ~(1 << 31));
      }
      const float step = __int_as_float(quad_max(largest)) * (1.f / 127);
      const float by = __fdividef(1, max(step, 1e-37f));
      q_scale[row] = step * p.scale;
      UNROLL for (int i = 0; i < WIDTH / 16; i++)
        q[i / 2][i % 2 * 2 + row] = pack_signed(x[i][0] * by, x[i][1] * by, x[i][2] * by, x[i][3] * by);
      total[row] = offsets[row] = share[row] = 0, top[row] = LOWEST;
    }
    UNROLL for (int i = 0; i < WIDTH / 2; i++) acc[i] = 0;
  }

  INLINE void issue_scores(u32 keys) {
    pin(weights);
    products_begin();
    UNROLL for (int i = 0; i < WIDTH / 32; i++)
      multiply_keys(dots, q[i], operand<WIDTH>(keys + i * 32), i > 0);
    products_commit();
  }

  INLINE void issue_values(u32 values) {
    pin(weights);
    products_begin();
    UNROLL for (int i = 0; i < TILE / 32; i++)
      multiply_values(product, weights[i], operand<128>(values + i * 32), i > 0);
    products_commit();
  }

  template <int PENDING>
  INLINE void await_scores() { products_wait<PENDING>(dots); }
  INLINE void await_values() { products_wait<0>(product); }

  // Runs while the previous tile's values are still being multiplied.
  template <bool PARTIAL>
  INLINE void weigh(const Job& job, const Ticket& ticket, const Params& p) {
    UNROLL for (int row = 0; row < 2; row++) scale[row] = q_scale[row] * ticket.key_step;
    value_step = ticket.value_step;
    if (PARTIAL) {
      UNROLL for (int i = 0; i < 64; i++) scores[i] = dots[i];
      mask_scores(scores, scale, maxima, job, ticket, p);
      scale[0] = scale[1] = 1;
    } else {
      int highest[2];
      row_maxima(dots, highest);
      UNROLL for (int row = 0; row < 2; row++) maxima[row] = highest[row] * scale[row];
    }
    if (__any_sync(ALL_LANES, maxima[0] > top[0] + SLACK || maxima[1] > top[1] + SLACK)) {
      float decay[2];
      UNROLL for (int row = 0; row < 2; row++) {
        const float raised = max(top[row], maxima[row]);
        decay[row] = power_of_two(top[row] - raised);
        top[row] = raised;
        total[row] *= decay[row], offsets[row] *= decay[row], share[row] *= decay[row];
      }
      UNROLL for (int i = 0; i < WIDTH / 2; i++) acc[i] *= decay[row_of(i)];
    }
  }

  INLINE void fold() {
    UNROLL for (int i = 0; i < WIDTH / 2; i++)
      acc[i] = fmaf(__int_as_float(product[i]), share[row_of(i)], acc[i]);
  }

  template <bool PARTIAL>
  INLINE void convert_weights(Turns& turns) {
    u32 sums[2] = {};
    UNROLL for (int i = 0; i < 16; i++) {
      const int row = i % 2, first = i / 2 * 8 + 2 * row;
      float x[4];
      UNROLL for (int j = 0; j < 4; j++) {
        const int at = first + j / 2 * 4 + j % 2;
        const float score = PARTIAL ? scores[at] : dots[at];
        x[j] = power_of_two(fmaf(score, scale[row], LOG2_255 - maxima[row]));
      }
      weights[i / 4][i % 4] = pack_unsigned(x[0], x[1], x[2], x[3]);
      sums[row] = add_bytes(weights[i / 4][i % 4], sums[row]);
      if (i == 11) turns.pass_after(sums[0] | sums[1]);  // early, to hide the hand-over's delay
    }
    UNROLL for (int row = 0; row < 2; row++) {
      const float weight = power_of_two(maxima[row] - top[row]);
      share[row] = weight * value_step * BOOST;
      total[row] = fmaf(weight, sums[row], total[row]);
      offsets[row] = fmaf(share[row], __uint_as_float(sums[row] * 128), offsets[row]);
    }
  }

  INLINE void normalise(const Job& job) {
    UNROLL for (int row = 0; row < 2; row++) {
      offsets[row] = quad_sum(offsets[row]);
      total[row] = quad_sum(total[row]);
      total[row] = total[row] == 0 ? 0 : __fdividef(UNBOOST, total[row]);
    }
    UNROLL for (int i = 0; i < WIDTH / 2; i += 4) {
      const float2 spread = statistic<float2>(job, VALUE_SPREAD, 2 * i + threadIdx.x % 4 * 2);
      const float2 mean = statistic<float2>(job, VALUE_MEAN, 2 * i + threadIdx.x % 4 * 2);
      UNROLL for (int j = i; j < i + 4; j++) {
        const float x = (acc[j] - offsets[row_of(j)]) * total[row_of(j)];
        const float restored = j % 2 ? fmaf(x, spread.y, mean.y) : fmaf(x, spread.x, mean.x);
        acc[j] = total[row_of(j)] == 0 ? 0 : restored;
      }
    }
  }
};

#endif
