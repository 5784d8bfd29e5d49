// Asynchronous copies and INT8 products, as every GPU from Ampere on has them.

#pragma once
#include "common/ptx.cuh"

INLINE void cp_async16(u32 target, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
}

INLINE void cp_async4(u32 target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(source) : "memory");
}

// Wait for this thread's own copies.
INLINE void cp_async_wait() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// ptxas moves no instruction across this one, which only signals a performance counter.
INLINE void schedule_barrier() { asm volatile("pmevent 0;" ::: "memory"); }

// d = a @ b + c, for 16 rows, 8 columns and a depth of 32.
#define MMA(NAME, TYPE)                                                        \
  INLINE void NAME(int* d, const u32 (&a)[4], const u32* b, const int* c) {    \
    asm("mma.sync.aligned.m16n8k32.row.col.s32." TYPE "." TYPE ".s32"          \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};" \
        : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])                       \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]),    \
          "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]));                         \
  }
MMA(mma_s8, "s8")
MMA(mma_u8, "u8")
