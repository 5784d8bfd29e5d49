// Attention in 8 bits with mma.sync, over a list of key tiles. A thread block takes BLOCK_M
// queries, 16 to a warp. It holds two stages in shared memory, and fills one while it reads the
// other.
//
// Defined by engines/sm80.py: BF16, HEAD_DIM, BLOCK_M, THREADS, SHARED_BYTES.

#include "sm80/mainloop.cuh"

template <bool PARTIAL>
INLINE void next_tile(Mainloop& mainloop, Loader& loader, u32& stage, u32& other) {
  mainloop.iterate<true, true, PARTIAL>(stage, [&] { loader.load<PARTIAL>(other); });
  const u32 done = stage;
  stage = other, other = done;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
attend(const Params params, const Inputs in) {
  extern __shared__ __align__(128) unsigned char memory[];
  u32 stage = __cvta_generic_to_shared(memory), other = stage + STAGE_BYTES;
  // Neighbouring blocks share a head, whose K and V therefore stay in L2.
  const u32 m_blocks = (params.seqlen_q + BLOCK_M - 1) / BLOCK_M, pair = blockIdx.x / m_blocks;
  const WorkTile work = {int(pair / params.heads), int(pair % params.heads),
                         int(blockIdx.x % m_blocks)};
  Loader loader(params, in, work);
  if (loader.tiles > 0) loader.load<true, false>(other), loader.load<true>(stage);

  const int first_row = work.m_block * BLOCK_M + threadIdx.x / 32 * 16;
  const unsigned short* q = in.q + work.batch * in.q_batch + work.head * in.q_head;
  const auto load_q = [&](int half, int channel) {
    const int row = min(first_row + (int)threadIdx.x % 32 / 4 + 8 * half, params.seqlen_q - 1);
    const uint2* at = (const uint2*)(q + row * in.q_row + channel);
    return channel < params.actual_dim ? __ldg(at) : uint2{};
  };
  const float* statistics = params.statistics + pair / params.gqa_ratio * 4 * HEAD_DIM;
  Mainloop mainloop(in.zero);
  mainloop.start(load_q, statistics, params.qk_scale);

  if (loader.tiles > 0) {
    mainloop.iterate<false, true, true>(other, [] {});
    int tile = 1;
    ROLLED for (; tile < loader.partial_tiles; tile++)
      next_tile<true>(mainloop, loader, stage, other);
    ROLLED for (; tile < loader.tiles; tile++) next_tile<false>(mainloop, loader, stage, other);
    mainloop.iterate<true, false, false>(stage, [] {});
  }
  mainloop.normalise(statistics);
  store_output(mainloop.acc, first_row, work, params);
}
