// tensor_rate.py puts this into the RTX kernel. EXTRA_MMAS dummies among every 32 MMAs slow an
// H100's tensor cores to GeForce's rate. They are fp64, which holds the pipe longest for one slot.

struct ExtraMmas {
  double sum[2] = {};  // stays zero

  INLINE void after_mma(int number) {
    if ((number + 1) * EXTRA_MMAS / 32 > number * EXTRA_MMAS / 32)
      asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%2}, {%0, %1};"
                   : "+d"(sum[0]), "+d"(sum[1])
                   : "d"(0.0));
  }

  // ptxas would drop products that nobody reads.
  INLINE void keep(float& x) { x += sum[0]; }
};

// The peak: each warp does 32 * `rounds` MMAs from registers. `clocks` gets a block's time.
extern "C" __global__ void __launch_bounds__(1024, 1) peak(float* clocks, int rounds) {
  const u32 x = threadIdx.x * 0x9E3779B9, a[4] = {x, x * 3, x * 5, x * 7};
  int d[16];
  UNROLL for (int i = 0; i < 16; i++) d[i] = i;
  ExtraMmas extra;
  const i64 start = clock64();
  ROLLED for (int round = 0; round < rounds; round++) {
    UNROLL for (int i = 0; i < 32; i++)
      mma_s8(d + i % 4 * 4, a, a, d + i % 4 * 4), extra.after_mma(i);
  }
  __syncthreads();
  float elapsed = clock64() - start;
  extra.keep(elapsed);
  clocks[blockIdx.x] = elapsed + (d[0] + d[4] + d[8] + d[12] == rounds);
}
