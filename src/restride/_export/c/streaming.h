/* A result of at least STREAM_FROM_BYTES may be written past the cache. That is slower on Skylake's Xeons. */
#if VECTOR_BYTES && defined(__SSE2__)
#ifdef __AVX__
#define STREAM_INSTRUCTION "vmovntdq {%1, %0|%0, %1}"
#else
#define STREAM_INSTRUCTION "movntdq {%1, %0|%0, %1}"
#endif
#define STREAM_IF(wanted, type, at, x)                            \
  if ((wanted) && (uintptr_t)(at) % sizeof(type) == 0)            \
    __asm__(STREAM_INSTRUCTION : "=m"(*(type *)(at)) : "v"(x)); \
  else *(type *)(at) = x
#define STREAM_FENCE() __asm__ __volatile__("sfence" ::: "memory")
#if !defined(STREAM_FROM_BYTES) && !defined(__skylake_avx512__) && !defined(__cascadelake__) && !defined(__cooperlake__)
#define STREAM_FROM_BYTES (16 << 20)
#endif
#else
#define STREAM_IF(wanted, type, at, x) *(type *)(at) = x
#define STREAM_FENCE() (void)0
#endif
#ifndef STREAM_FROM_BYTES
#define STREAM_FROM_BYTES INT64_MAX
#endif
