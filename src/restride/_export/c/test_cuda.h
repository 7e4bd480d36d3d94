/* In the second turn the source and the result are not aligned. */
#define TEST_TURNS 2

static void test_check(cudaError_t error) {
  if (error == cudaSuccess) return;
  printf("CUDA failed: %s\n", cudaGetErrorString(error));
  exit(2);
}

static int test_convert(unsigned char **test_host, const int64_t *test_bytes, const int64_t *test_extents,
                        int test_turn) {
  unsigned char *test_memory[TEST_INPUTS + 1], *test_buffers[TEST_INPUTS + 1];
  cudaStream_t test_stream;
  (void)test_extents;
  test_check(cudaStreamCreate(&test_stream));
  for (int index = 0; index <= TEST_INPUTS; ++index) {
    const int lead = index == 0 || index == TEST_INPUTS ? test_turn : 0;
    test_check(cudaMalloc((void **)&test_memory[index], test_bytes[index] + lead));
    test_buffers[index] = test_memory[index] + lead;
    test_check(cudaMemcpyAsync(test_buffers[index], test_host[index], test_bytes[index], cudaMemcpyDefault, test_stream));
  }
  const int test_status = $name($arguments, test_stream);
  test_check(cudaStreamSynchronize(test_stream));
  test_check(cudaMemcpy(test_host[TEST_INPUTS], test_buffers[TEST_INPUTS], test_bytes[TEST_INPUTS], cudaMemcpyDefault));
  for (int index = 0; index <= TEST_INPUTS; ++index) test_check(cudaFree(test_memory[index]));
  test_check(cudaStreamDestroy(test_stream));
  return test_status;
}
