// Instructions of every architecture from sm80 on, as plain functions. NVRTC compiles these sources
// with no header from a CUDA toolkit. Shared memory is named by its 32-bit address throughout.

#pragma once

#define INLINE __device__ __forceinline__

#if BF16
#define ELEMENT "bf16"
#else
#define ELEMENT "f16"
#endif

typedef unsigned int u32;

template <typename T>
INLINE T* shared_pointer(u32 at) {
  return (T*)__cvta_shared_to_generic(at);
}

template <typename T>
INLINE T load_shared(u32 at) {
  return *shared_pointer<T>(at);
}

INLINE void ldmatrix(u32 (&a)[4], u32 at) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
               : "r"(at)
               : "memory");
}

INLINE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

INLINE u32 pack_elements(float low, float high) {
  u32 pair;
  asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE float2 unpack_elements(u32 pair) {
  float2 x;
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %2;\n"
      "cvt.f32." ELEMENT " %0, low; cvt.f32." ELEMENT " %1, high;}"
      : "=f"(x.x), "=f"(x.y)
      : "r"(pair));
  return x;
}

// Round four floats to saturated bytes: `a` and `b` by MODE, and the others to nearest. From sm86
// on, each half becomes one instruction.
#define PACK_BYTES(NAME, TYPE, MODE)                                  \
  INLINE u32 NAME(float a, float b, float c, float d) {               \
    u32 bytes;                                                        \
    asm("{.reg .s32 a, b, c, d; .reg .b32 high;\n"                    \
        "cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;\n"             \
        "cvt.pack.sat." TYPE ".s32.b32 high, d, c, 0;\n"              \
        "cvt." MODE ".s32.f32 a, %1; cvt." MODE ".s32.f32 b, %2;\n"   \
        "cvt.pack.sat." TYPE ".s32.b32 %0, b, a, high;}"              \
        : "=r"(bytes)                                                 \
        : "f"(a), "f"(b), "f"(c), "f"(d));                            \
    return bytes;                                                     \
  }
PACK_BYTES(pack_u8, "u8", "rni")
PACK_BYTES(pack_u8_two_down, "u8", "rzi")
PACK_BYTES(pack_s8, "s8", "rni")

INLINE u32 add_bytes(u32 bytes, u32 sum) {
  asm("dp4a.u32.u32 %0, %1, 0x01010101, %0;" : "+r"(sum) : "r"(bytes));
  return sum;
}
