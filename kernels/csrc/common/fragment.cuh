// How the tensor cores spread 16 rows over a warp, and the helpers that follow from it.
//
// A thread holds two rows, 8 apart, which it shares with the other lanes of its quad. Element i of
// an accumulator is in row `row_of(i)` and in column 8 * (i / 4) + 2 * (lane % 4) + i % 2.

#pragma once
#include "common/ptx.cuh"

typedef unsigned long long u64;
typedef long long i64;

#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define ALL_LANES 0xFFFFFFFFu

INLINE constexpr int row_of(int i) { return i / 2 % 2; }

// The largest of this thread's own elements in one row.
template <typename T, int N>
INLINE T thread_max(const T (&x)[N], int row) {
  T even = x[2 * row], odd = x[2 * row + 1];  // two chains, so that each waits less
  UNROLL for (int i = 4 + 2 * row; i < N; i += 4) even = max(even, x[i]), odd = max(odd, x[i + 1]);
  return max(even, odd);
}

template <typename T>
INLINE T quad_max(T x) {
  x = max(x, __shfl_xor_sync(ALL_LANES, x, 1));
  return max(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

INLINE float quad_sum(float x) {
  x += __shfl_xor_sync(ALL_LANES, x, 1);
  return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

INLINE void quad_transpose(u32 (&x)[4]) {
  UNROLL for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = threadIdx.x & bit;
    UNROLL for (int i = 0; i < 4; i++) {
      if (i & bit) continue;
      const u32 got = __shfl_xor_sync(ALL_LANES, upper ? x[i] : x[i + bit], bit);
      x[i] = upper ? got : x[i];
      x[i + bit] = upper ? x[i + bit] : got;
    }
  }
}
