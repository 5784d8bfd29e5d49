// Hopper instructions as plain functions.

#pragma once
#include "common/fragment.cuh"

// ---- Warps and shared memory

// Lane 0's value. It also tells the compiler that the whole warp agrees on it.
INLINE int uniform(u32 x) { return __shfl_sync(ALL_LANES, x, 0); }

// True in one lane. The compiler knows that, and so needs no loop around a copy.
INLINE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// Where byte `offset` of a tile lies in shared memory, so that 8 rows never share a bank.
template <int ROW_BYTES>
INLINE u32 swizzled(u32 offset) {
  return offset ^ ((offset >> 3) & (ROW_BYTES - 16));
}

// ---- Barriers

INLINE void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

INLINE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Keep the phase open until this many bytes have been copied in.
INLINE void expect_bytes(u32 barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// The same, and arrive.
INLINE void barrier_expect(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

INLINE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{.reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again;}" ::"r"(barrier), "r"(parity)
      : "memory");
}

// Order ordinary shared-memory accesses before those of the TMA and the tensor cores.
INLINE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- Memory

struct __align__(64) TensorMap {
  u64 opaque[16];
};

INLINE void tma_load(u32 target, const TensorMap& map, u32 barrier, int x, int y, int z, int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(target),
      "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

INLINE void bulk_load(u32 target, const void* source, int bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      ::"r"(target), "l"(source), "r"(bytes), "r"(barrier)
      : "memory");
}

INLINE void store_shared(u32 at, u32 x) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(at), "r"(x) : "memory");
}

INLINE void store_shared4(u32 at, u32 x, u32 y, u32 z, u32 w) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(at), "r"(x), "r"(y), "r"(z), "r"(w)
               : "memory");
}

// ---- Tensor cores: asynchronous products of 64 rows, issued by four warps together

// Describes a swizzled operand in shared memory. `slab` is the distance between its 64-element
// column groups, and matters only to a transposed operand.
template <int ROW_BYTES>
INLINE u64 descriptor(u32 at, u32 slab = 16) {
  const u64 high = (8 * ROW_BYTES >> 4) | (ROW_BYTES == 128 ? 1u : 2u) << 30;
  return high << 32 | ((at >> 4) + (slab << 12));
}

// Describes 32 bytes of depth with no swizzle: 8 x 16-byte matrices, left and right half in turn.
INLINE u64 core_matrices(u32 at) { return u64{256 >> 4} << 32 | ((at >> 4) + (128 << 12)); }

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keep the compiler from moving arithmetic on these registers across this point.
template <int N>
INLINE void pin(float (&d)[N]) {
  UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(d[i])::"memory");
}

template <int N>
INLINE void pin(int (&d)[N]) {
  UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+r"(d[i])::"memory");
}

template <int N>
INLINE void pin(u32 (&a)[N][4]) {
  UNROLL for (int i = 0; i < 4 * N; i++) asm volatile("" : "+r"(a[i / 4][i % 4])::"memory");
}

// Wait until at most PENDING committed groups are still running; `d` is then ready.
template <int PENDING, typename T, int N>
INLINE void wgmma_wait(T (&d)[N]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  pin(d);
}

#define EACH8(C, i) C(d[i]), C(d[i + 1]), C(d[i + 2]), C(d[i + 3]), \
                    C(d[i + 4]), C(d[i + 5]), C(d[i + 6]), C(d[i + 7])
#define EACH32(C) EACH8(C, 0), EACH8(C, 8), EACH8(C, 16), EACH8(C, 24)
#define EACH64(C) EACH32(C), EACH8(C, 32), EACH8(C, 40), EACH8(C, 48), EACH8(C, 56)
#define FIRST32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
                "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FIRST64 FIRST32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
                        "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define OPERANDS32 " {" FIRST32 "}, {%32,%33,%34,%35}, %36, "
#define OPERANDS64 " {" FIRST64 "}, {%64,%65,%66,%67}, %68, "

// d = a @ b, or d += a @ b when `add`; a is in registers and b in shared memory.
#define WGMMA(NAME, T, N, SHAPE, TAIL, FRESH, KEPT)                                     \
  INLINE void NAME(T (&d)[N], const u32 (&a)[4], u64 b, bool add) {                       \
    if (add)                                                                              \
      asm volatile("wgmma.mma_async.sync.aligned." SHAPE OPERANDS##N "1" TAIL ";"         \
                   : EACH##N(KEPT) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)); \
    else                                                                                  \
      asm volatile("wgmma.mma_async.sync.aligned." SHAPE OPERANDS##N "0" TAIL ";"         \
                   : EACH##N(FRESH) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)); \
  }
#define FLOATS "f32." ELEMENT "." ELEMENT
WGMMA(wgmma_qk, float, 64, "m64n128k16." FLOATS, ", 1, 1, 0", "=f", "+f")
WGMMA(wgmma_pv, float, 64, "m64n128k16." FLOATS, ", 1, 1, 1", "=f", "+f")
WGMMA(wgmma_pv, float, 32, "m64n64k16." FLOATS, ", 1, 1, 1", "=f", "+f")
WGMMA(wgmma_qk, int, 64, "m64n128k32.s32.s8.s8", "", "=r", "+r")
WGMMA(wgmma_pv, int, 64, "m64n128k32.s32.u8.u8", "", "=r", "+r")
WGMMA(wgmma_pv, int, 32, "m64n64k32.s32.u8.u8", "", "=r", "+r")
