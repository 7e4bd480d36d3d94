/* The second turn works in three parts, the last first. */
#define TEST_TURNS 2

static int test_convert(unsigned char **test_buffers, const int64_t *test_bytes, const int64_t *test_extents,
                        int test_turn) {
  int test_status = 0;
  (void)test_bytes; (void)test_extents;
  if (!test_turn) return $name($arguments);
  for (int test_share = 2; test_share >= 0 && !test_status; --test_share)
    test_status = ${name}_part($arguments, test_share, 3);
  return test_status;
}
