// Masking of partial tiles. Scores and biases are in log2 units.

#pragma once
#include "common/params.cuh"

// Below every score: a running maximum that starts here never forms inf - inf.
constexpr float LOWEST = -3e38f;

INLINE float hidden() { return __uint_as_float(0xFF800000); }

// The biases of the first `params.biased` keys, for one block of queries.
INLINE const float* bias_of(const Params& params, int batch, int head, int q_block) {
  return params.bias + batch * params.bias_batch + head * params.bias_head +
         (i64)q_block * params.bias_row;
}

// Scale the scores and add each key's bias.
template <int N>
INLINE void add_bias(float (&scores)[N], const float (&scale)[2], const float* bias) {
  const float2* own = (const float2*)bias + threadIdx.x % 4;
  UNROLL for (int i = 0; i < N; i += 4) {
    const float2 pair = own[i];
    UNROLL for (int j = i; j < i + 4; j++)
      scores[j] = fmaf(scores[j], scale[row_of(j)], j % 2 ? pair.y : pair.x);
  }
}

// Scale the scores, and hide all but the first `columns`.
template <int N>
INLINE void hide_tail(float (&scores)[N], const float (&scale)[2], int columns) {
  const int left = columns - threadIdx.x % 4 * 2;
  UNROLL for (int i = 0; i < N; i++)
    scores[i] = i / 4 * 8 + i % 2 < left ? scores[i] * scale[row_of(i)] : hidden();
}

// A row's maximum over a masked tile, given each thread's. It is finite even if all is hidden.
INLINE float masked_max(float own) { return max(quad_max(own), LOWEST); }
