// The arithmetic of 64 query rows on one warpgroup, in 16 and in 8 bits behind one interface.

template <typename T>
INLINE auto& run_of(T (&scores)[64], int run) {
  return reinterpret_cast<T(&)[RUNS][64 / RUNS]>(scores)[run];
}

// Scale the scores of a partial tile and mask them.
INLINE void mask_scores(float (&scores)[64], const float (&q_scale)[2], float (&tile_max)[2],
                        const TileInfo& info, const Params& params) {
  float scale[2];
  UNROLL for (int run = 0; run < RUNS; run++) {
    UNROLL for (int row = 0; row < 2; row++)
      scale[row] = q_scale[row] * (INT8 ? info.scales[run].k : 1);
    const int first = info.first_key[run];
    if (first < params.biased) add_bias(run_of(scores, run), scale, info.bias + run * RUN);
    else hide_tail(run_of(scores, run), scale, params.seqlen_k - first);
  }
  // The product with 0 lets a NaN in the inputs reach the output.
  UNROLL for (int row = 0; row < 2; row++)
    tile_max[row] = masked_max(thread_max(scores, row)) + 0 * scale[row];
}

#if !INT8

struct Mainloop {
  // The reference score may lag the true maximum by this much, so most tiles rescale nothing
  // (FlashAttention-4, Zadouri et al.). Weights stay below 2^8, which fp16 holds.
  static constexpr float SLACK = 8;

  u32 q[HEAD_DIM / 16][4], p[BLOCK_N / 16][4];
  float scores[64], acc[HEAD_DIM / 2], row_sum[2], row_max[2], decay[2];

  INLINE void start(u32 shared, int group, const ScheduledTile&, const Params&) {
    const int lane = threadIdx.x % 32, row = group * 64 + threadIdx.x / 32 % 4 * 16 + lane % 16;
    UNROLL for (int i = 0; i < HEAD_DIM / 16; i++) {
      const u32 offset = row * 128 + i % 4 * 32 + lane / 16 * 16;
      ldmatrix(q[i], shared + Q_AT + i / 4 * SLAB + swizzled<128>(offset));
    }
    UNROLL for (int i = 0; i < HEAD_DIM / 2; i++) acc[i] = 0;
    UNROLL for (int row = 0; row < 2; row++) row_sum[row] = 0, row_max[row] = LOWEST;
  }

  INLINE void issue_qk(u32 keys) {
    pin(acc), pin(p);
    wgmma_fence();
    UNROLL for (int i = 0; i < HEAD_DIM / 16; i++)
      wgmma_qk(scores, q[i], descriptor<128>(keys + i / 4 * SLAB + i % 4 * 32), i > 0);
    wgmma_commit();
  }

  INLINE void issue_pv(u32 values) {
    pin(acc), pin(p);
    wgmma_fence();
    UNROLL for (int i = 0; i < BLOCK_N / 16; i++)
      wgmma_pv(acc, p[i], descriptor<128>(values + i * 16 * 128, SLAB), true);
    wgmma_commit();
  }

  template <int PENDING>
  INLINE void await_qk() { wgmma_wait<PENDING>(scores); }
  INLINE void await_pv() { wgmma_wait<0>(acc); }

  // Runs while the previous tile's values are still being multiplied.
  template <bool PARTIAL>
  INLINE void softmax(const TileInfo& info, const Params& params) {
    float scale = params.qk_scale, tile_max[2];
    if (PARTIAL) {
      mask_scores(scores, {scale, scale}, tile_max, info, params);
      scale = 1;
    } else {
      UNROLL for (int row = 0; row < 2; row++)
        tile_max[row] = quad_max(thread_max(scores, row)) * scale;
    }
    UNROLL for (int row = 0; row < 2; row++) {
      const float raised = tile_max[row] > row_max[row] + SLACK ? tile_max[row] : row_max[row];
      decay[row] = fast_exp2(row_max[row] - raised);
      row_max[row] = raised;
      row_sum[row] *= decay[row];
    }
    UNROLL for (int i = 0; i < 64; i++) {
      scores[i] = fast_exp2(fmaf(scores[i], scale, -row_max[row_of(i)]));
      row_sum[row_of(i)] += scores[i];
    }
    pin(scores);
  }

  INLINE void fold() {}  // the tensor cores add straight into `acc`

  template <bool PARTIAL>
  INLINE void convert_p(const TileInfo&, PingPong&) {
    UNROLL for (int i = 0; i < 32; i++)
      p[i / 4][i % 4] = pack_elements(scores[2 * i], scores[2 * i + 1]);
    if (__any_sync(ALL_LANES, decay[0] != 1 || decay[1] != 1)) {
      UNROLL for (int i = 0; i < HEAD_DIM / 2; i++) acc[i] *= decay[row_of(i)];
    }
  }

  INLINE void normalise(const ScheduledTile&) {
    UNROLL for (int row = 0; row < 2; row++) {
      row_sum[row] = quad_sum(row_sum[row]);
      row_sum[row] = row_sum[row] == 0 ? 0 : 1 / row_sum[row];
    }
    UNROLL for (int i = 0; i < HEAD_DIM / 2; i++) acc[i] *= row_sum[row_of(i)];
  }
};

#else

struct Mainloop : Int8Softmax {
  u32 p[BLOCK_N / 32][4];
  int dots[64], pv[HEAD_DIM / 2];
  float scores[64], tile_max[2];

  INLINE void start(u32 shared, int group, const ScheduledTile& work, const Params& params) {
    const int first_row = group * 64 + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
    const auto load = [&](int row, u32 channel) {
      const u32 offset = (first_row + 8 * row) * 128 + channel % 64 * 2;
      return load_shared<uint2>(shared + Q_AT + channel / 64 * SLAB + swizzled<128>(offset));
    };
    Int8Softmax::start(load, shared_pointer<float>(work.statistics), params.qk_scale);
  }

  INLINE void issue_qk(u32 keys) {
    pin(p);
    wgmma_fence();
    UNROLL for (int i = 0; i < HEAD_DIM / 32; i++)
      wgmma_qk(dots, q[i], descriptor<HEAD_DIM>(keys + i * 32), i > 0);
    wgmma_commit();
  }

  INLINE void issue_pv(u32 values) {
    pin(p);
    wgmma_fence();
    UNROLL for (int i = 0; i < BLOCK_N / 32; i++) {
      const u64 run = core_matrices(values + i * 32 * HEAD_DIM);
      wgmma_pv(pv, p[i], RUNS > 1 ? run : descriptor<128>(values + i * 32), i > 0);
    }
    wgmma_commit();
  }

  template <int PENDING>
  INLINE void await_qk() { wgmma_wait<PENDING>(dots); }
  INLINE void await_pv() { wgmma_wait<0>(pv); }

  // Runs while the previous tile's values are still being multiplied.
  template <bool PARTIAL>
  INLINE void softmax(const TileInfo& info, const Params& params) {
    if (PARTIAL) {
      UNROLL for (int i = 0; i < 64; i++) scores[i] = dots[i];
      mask_scores(scores, q_scale, tile_max, info, params);
    } else {
      UNROLL for (int row = 0; row < 2; row++) {
        UNROLL for (int run = 0; run < RUNS; run++) {
          const float top = thread_max(run_of(dots, run), row) * info.scales[run].k;
          tile_max[row] = run ? max(tile_max[row], top) : top;
        }
        tile_max[row] = quad_max(tile_max[row]) * q_scale[row];
      }
    }
    update_max(tile_max);
  }

  INLINE void fold() { accumulate(pv); }

  template <bool PARTIAL>
  INLINE void convert_p(const TileInfo& info, PingPong& ping_pong) {
    constexpr int WORDS = 16 / RUNS;
    float p_sum[2] = {};
    u32 byte_sum[2] = {};
    UNROLL for (int run = 0; run < RUNS; run++) {
      RunScales own = info.scales[run];
      if (RUNS == 1) own.log_shrink = 0, own.growth = 1;
      u32 sums[2] = {};
      UNROLL for (int i = run * WORDS; i < (run + 1) * WORDS; i++) {
        const int row = i % 2;
        const float offset = LOG2_255 - tile_max[row] + own.log_shrink;
        float exact[4];
        p[i / 4][i % 4] = PARTIAL ? quantise_p<16>(scores, i, 1, offset, exact)
                                  : quantise_p<16>(dots, i, q_scale[row] * own.k, offset, exact);
        sums[row] = add_bytes(p[i / 4][i % 4], sums[row]);
        if (i == 11) ping_pong.pass_after(sums[0] | sums[1]);  // early, to hide the delay
      }
      UNROLL for (int row = 0; row < 2; row++) {
        p_sum[row] = run ? fmaf(sums[row], own.growth, p_sum[row]) : sums[row] * own.growth;
        byte_sum[row] += sums[row];
      }
    }
    UNROLL for (int row = 0; row < 2; row++)
      add_sums(row, tile_max[row] - row_max[row], info.scales[0].v, p_sum[row], byte_sum[row]);
  }

  INLINE void normalise(const ScheduledTile& work) {
    Int8Softmax::normalise(shared_pointer<float>(work.statistics));
  }
};

#endif
