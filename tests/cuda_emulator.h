// Runs the sm80 engine's source on a CPU, in place of CUDA's builtins and of the two ptx.cuh.
//
// Each thread is a coroutine. A warp's lanes take turns from one warp-wide instruction to the next,
// and a warp runs alone until it reaches a barrier, so a missing barrier gives a wrong result.
// cp.async spoils its target at once, and delivers only when the thread waits for it.

#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <tuple>
#include <vector>

#define INLINE inline
#define __global__
#define __shared__
#define __align__(bytes)
#define __launch_bounds__(...)

typedef unsigned u32;
struct float2 { float x, y; };
struct float4 { float x, y, z, w; };
struct uint2 { u32 x, y; };
struct uint4 { u32 x, y, z, w; };
struct { u32 x; } threadIdx, blockIdx;
extern "C" { alignas(128) unsigned char memory[SHARED_BYTES]; }

namespace emulator {
ucontext_t host, threads[THREADS];
std::vector<std::tuple<u32, const void*, int>> copies[THREADS];

void yield(bool barrier) {
  const u32 self = threadIdx.x;
  threadIdx.x = barrier || self % 32 < 31 ? (self + 1) % THREADS : self - 31;
  swapcontext(&threads[self], &threads[threadIdx.x]);
}

// Every lane's `x`.
template <typename T>
const T* exchange(const T& x) {
  static T slots[2][32];
  static bool turn[THREADS];
  T* all = slots[turn[threadIdx.x] ^= 1];
  all[threadIdx.x % 32] = x;
  yield(false);
  return all;
}

void copy(u32 target, const void* source, int bytes) {
  memset(memory + target, 0xFF, bytes);
  copies[threadIdx.x].push_back({target, source, bytes});
}

template <typename Byte>
void mma(int* d, const u32 (&a)[4], const u32* b, const int* c) {
  struct Fragments { Byte a[4][4], b[2][4]; } own;
  memcpy(own.a, a, 16), memcpy(own.b, b, 8);
  const Fragments* all = exchange(own);
  const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  for (int i = 0; i < 4; i++) {
    int sum = c[i];
    for (int k = 0; k < 32; k++)
      sum += all[4 * row + k / 4 % 4].a[k / 16 * 2 + i / 2][k % 4] *
             all[4 * (column + i % 2) + k / 4 % 4].b[k / 16][k % 4];
    d[i] = sum;
  }
}

template <int LOW, int HIGH>
u32 pack(std::initializer_list<float> values) {
  u32 bytes = 0;
  for (float x : values)
    bytes = bytes >> 8 | u32(x != x ? 0 : (int)std::clamp<float>(rintf(x), LOW, HIGH)) << 24;
  return bytes;
}

void (*kernel)();

void launch(int blocks, void (*body)()) {
  static char stacks[THREADS][1 << 16];
  kernel = body;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    memset(memory, 0xFF, SHARED_BYTES);
    for (int i = 0; i < THREADS; i++) {
      getcontext(&threads[i]);
      threads[i].uc_stack = {.ss_sp = stacks[i], .ss_size = sizeof stacks[i]};
      threads[i].uc_link = i + 1 < THREADS ? &threads[i + 1] : &host;
      makecontext(&threads[i], [] { kernel(), threadIdx.x++; }, 0);
    }
    threadIdx.x = 0;
    swapcontext(&host, &threads[0]);
  }
}
}  // namespace emulator

// ---- CUDA's builtins

using std::min;
template <typename T> T max(T a, T b) { return a != a || b > a ? b : a; }  // drops a NaN
template <typename T> T __ldg(const T* at) { return *at; }
float __fdividef(float a, float b) { return a / b; }
float __uint_as_float(u32 x) { return std::bit_cast<float>(x); }
float __int_as_float(int x) { return std::bit_cast<float>(x); }
u32 __float_as_uint(float x) { return std::bit_cast<u32>(x); }
int __float_as_int(float x) { return std::bit_cast<int>(x); }
u32 __cvta_generic_to_shared(unsigned char* at) { return at - memory; }
void __syncthreads() { emulator::yield(true); }

template <typename T>
T __shfl_sync(u32, T x, int lane) { return emulator::exchange(x)[lane]; }

template <typename T>
T __shfl_xor_sync(u32, T x, int bits) { return __shfl_sync(0, x, threadIdx.x % 32 ^ bits); }

bool __any_sync(u32, bool x) {
  const bool* all = emulator::exchange(x);
  return std::count(all, all + 32, true);
}

// ---- The ptx.cuh files, for fp16

template <typename T> T* shared_pointer(u32 at) { return (T*)(memory + at); }
template <typename T> T load_shared(u32 at) { return *shared_pointer<T>(at); }

void ldmatrix(u32 (&a)[4], u32 at) {
  const u32* rows = emulator::exchange(at);
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; i++) a[i] = load_shared<u32>(rows[8 * i + lane / 4] + lane % 4 * 4);
}

struct Pair { _Float16 low, high; };
u32 pack_elements(float a, float b) { return std::bit_cast<u32>(Pair{(_Float16)a, (_Float16)b}); }
float2 unpack_elements(u32 x) { return {std::bit_cast<Pair>(x).low, std::bit_cast<Pair>(x).high}; }
u32 pack_u8(float a, float b, float c, float d) { return emulator::pack<0, 255>({a, b, c, d}); }
u32 pack_u8_two_down(float a, float b, float c, float d) {
  return pack_u8(truncf(a), truncf(b), c, d);
}
u32 pack_s8(float a, float b, float c, float d) { return emulator::pack<-128, 127>({a, b, c, d}); }
u32 add_bytes(u32 x, u32 sum) { return x ? add_bytes(x >> 8, sum + x % 256) : sum; }
float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
void schedule_barrier() {}

void cp_async16(u32 target, const void* source) { emulator::copy(target, source, 16); }
void cp_async4(u32 target, const void* source) { emulator::copy(target, source, 4); }

void cp_async_wait() {
  auto& copies = emulator::copies[threadIdx.x];
  for (auto [target, source, bytes] : copies) memcpy(memory + target, source, bytes);
  copies.clear();
}

constexpr auto mma_s8 = emulator::mma<signed char>;
constexpr auto mma_u8 = emulator::mma<unsigned char>;

#include "sm80/attention.cu"

extern "C" void launch(int blocks, const Params* params, const Inputs* inputs) {
  static std::tuple<Params, Inputs> arguments;
  arguments = {*params, *inputs};
  emulator::launch(blocks, [] { std::apply(attend, arguments); });
}
