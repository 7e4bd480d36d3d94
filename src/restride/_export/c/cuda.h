/* Kernels name values that only some of their paths use. */
#pragma nv_diag_suppress 177, 550

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
#define COPY_TO_SHARED(stage, offset, from)                        \
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" \
               :: "r"((unsigned)__cvta_generic_to_shared(stage) + (offset)), "l"(from) : "memory")
#define WAIT_FOR_COPIES() asm volatile("cp.async.wait_all;" ::: "memory")
#else
#define COPY_TO_SHARED(stage, offset, from) *(uint4 *)((stage) + (offset)) = *(const uint4 *)(from)
#define WAIT_FOR_COPIES() (void)0
#endif
