/* The width of a vector. Define VECTOR_BYTES as 16 for the least code, or as 0 for plain loops. */
#ifndef VECTOR_BYTES
#ifdef __has_builtin
#if __has_builtin(__builtin_shufflevector) && !defined(NO_VECTORS)
#if defined(__AVX512BW__) && defined(__AVX512VL__) && defined(__F16C__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__) && defined(__F16C__)
#define VECTOR_BYTES 32
#elif defined(__SSE2__) || defined(__ARM_NEON) || defined(__wasm_simd128__)
#define VECTOR_BYTES 16
#endif
#endif
#endif
#endif
#ifndef VECTOR_BYTES
#define VECTOR_BYTES 0
#endif

#define VECTOR_OF(bytes) __attribute__((vector_size(bytes), aligned(1), may_alias))
#define ALL(type, x) ((type)((x) - (type){0}))
#define SHUFFLE(a, b, order) __builtin_shufflevector(a, b, order)
#define SELECT(type, bits, mask, a, b) ((type)(((mask) & (bits)(a)) | (~(mask) & (bits)(b))))
#define LOW_HALF(x) ((x) & 0xFFFFFFFFu)
#define MULTIPLY_HIGH(a, b) (LOW_HALF(a) * LOW_HALF(b) >> 32 | ((a) >> 32) * ((b) >> 32) >> 32 << 32)
#define PREFETCH(start, offset) __builtin_prefetch((const void *)((uintptr_t)(start) + (uintptr_t)(offset)), 0, 2)
