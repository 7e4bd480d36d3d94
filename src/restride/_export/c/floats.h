#include <float.h>

#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__) || \
    defined(__NO_SIGNED_ZEROS__) || defined(_M_FP_FAST) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error "-ffast-math would change the results. Compile this file with -fno-fast-math."
#endif
#if defined(FLT_EVAL_METHOD) && (FLT_EVAL_METHOD == 1 || FLT_EVAL_METHOD == 2)
#error "Excess precision would change the results. On 32-bit x86, compile this file with -msse2 -mfpmath=sse."
#endif
/* Clang has no macro for some parts of -ffast-math, but can turn them off. */
#if defined(__clang__) && __clang_major__ >= 14
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wignored-pragmas"
#pragma float_control(precise, on)
#pragma clang diagnostic pop
#pragma clang fp reassociate(off)
#endif
/* The NEON unit of armv7 flushes subnormals. */
#ifdef __arm__
#define NO_VECTORS
#endif

/* NO_FUSING hides a product from the compiler, so that it is rounded before anything is added to it. NO_FMAXNM
 * keeps a comparison from becoming that instruction, which has its own idea of signalling NaNs. */
#if defined(__GNUC__) && (defined(__aarch64__) || (defined(__ARM_FP) && (__ARM_FP & 8)))
#define NO_FUSING(type, x) __asm__("" : "+w"(x))
#define NO_FMAXNM(x) __asm__("" : "+w"(x))
#elif defined(__GNUC__) && defined(__SSE2__)
#define NO_FUSING(type, x) __asm__("" : "+v"(x))
#elif defined(__wasm__) && !defined(__wasm_relaxed_simd__)
#define NO_FUSING(type, x) (void)0
#else
#define NO_FUSING(type, x) do { volatile type kept = x; x = kept; } while (0)
#endif
#ifndef NO_FMAXNM
#define NO_FMAXNM(x) (void)0
#endif

/* Sets the thread's float mode and returns the old one. Engines often run with subnormals flushed. */
#if defined(__GNUC__) && defined(__SSE2__)
#define IEEE_MODE 0x1F80
#define SWAP_MODE "stmxcsr %0\n\tldmxcsr %1" : "+m"(old) : "m"(mode)
#elif defined(__GNUC__) && defined(__aarch64__)
#define SWAP_MODE "mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(old) : "r"(mode)
#elif defined(__GNUC__) && defined(__ARM_FP)
#define SWAP_MODE "vmrs %0, fpscr\n\tvmsr fpscr, %1" : "=&r"(old) : "r"(mode)
#endif
#ifndef IEEE_MODE
#define IEEE_MODE 0
#endif
static uintptr_t swap_float_mode(uintptr_t mode) {
  uintptr_t old = 0;
#ifdef SWAP_MODE
  __asm__ __volatile__(SWAP_MODE : "memory");
#endif
  (void)mode;
  return old;
}
