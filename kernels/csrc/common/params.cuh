// What every CUDA engine is told about a call, and how it finds its tiles and writes its rows.

#pragma once
#include "common/fragment.cuh"

struct Params {  // mirrored in engines/cuda.py; strides count elements
  unsigned short* out;
  i64 out_batch, out_head, out_row;
  const float* bias;
  i64 bias_batch, bias_head;
  int bias_row, biased;  // the stride between blocks of queries; the number of keys covered
  const int* order;      // the row of `out` that each query belongs in
  i64 order_batch, order_head;
  const int *counts, *indices;  // a `TileList`, or null for every tile
  u32 list_batch, list_head, list_row;
  const float* statistics;  // as in `Quantised`
  const float4* scales;
  int batch, heads, gqa_ratio, seqlen_q, seqlen_k, actual_dim;
  float qk_scale;  // in log2 units, not negative
};

struct WorkTile {
  int batch, head, m_block;
};

// The key tiles that one block of queries visits. The partial ones, which need masking, come first.
struct TileList {
  const int* indices;
  int length, partial, key_tiles;

  INLINE TileList(const Params& params, const WorkTile& work, u32 block_n) {
    const u32 line = work.batch * params.list_batch + work.head * params.list_head +
                     work.m_block * params.list_row;
    key_tiles = (params.seqlen_k + block_n - 1) / block_n;
    indices = params.counts ? params.indices + (u64)line * key_tiles : nullptr;
    partial = params.counts ? params.counts[2 * line + 1] : params.seqlen_k % block_n != 0;
    length = params.counts ? params.counts[2 * line] + partial : key_tiles;
  }

  INLINE int operator[](int place) const {
    const int column = place < partial ? key_tiles - 1 - place : place - partial;
    return indices ? indices[column] : column;
  }
};

// Write a warp's 16 rows, the first of which is query `first_row`, 16 bytes at a time.
INLINE void store_output(const float (&acc)[HEAD_DIM / 2], int first_row, const WorkTile& work,
                         const Params& params) {
  const int quad = threadIdx.x % 4;
  UNROLL for (int half = 0; half < 2; half++) {
    const int row = first_row + threadIdx.x % 32 / 4 + 8 * half;
    const i64 place = work.batch * params.order_batch + work.head * params.order_head + row;
    const int home = params.order && row < params.seqlen_q ? __ldg(params.order + place) : row;
    unsigned short* out = params.out + work.batch * params.out_batch + work.head * params.out_head +
                          home * params.out_row;
    UNROLL for (int first = 0; first < HEAD_DIM; first += 32) {
      const float* x = acc + first / 2 + 2 * half;
      u32 pairs[4];
      UNROLL for (int i = 0; i < 4; i++) pairs[i] = pack_elements(x[4 * i], x[4 * i + 1]);
      quad_transpose(pairs);  // now 8 neighbouring channels
      if (row < params.seqlen_q && first + 8 * quad < params.actual_dim)
        *(uint4*)(out + first + 8 * quad) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }
}
