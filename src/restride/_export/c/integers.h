HELPER int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
HELPER int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
HELPER int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }
HELPER int64_t floor_mod(int64_t a, int64_t b) { return a - floor_div(a, b) * b; }
HELPER int64_t bit_length(int64_t a) {
  int64_t length = 0;
  for (; a > 0; a >>= 1) ++length;
  return length;
}

/* Sizes stop growing at HUGE_SIZE, which is beyond any that is accepted. */
#define HUGE_SIZE (INT64_MAX / 2)
#define MOST_BYTES smaller(PTRDIFF_MAX, (int64_t)1 << 59)
HELPER int64_t capped_sum(int64_t a, int64_t b) { return smaller(a + b, HUGE_SIZE); }
HELPER int64_t capped_product(int64_t a, int64_t b) {
  return (a | b) >> 31 && b && a > HUGE_SIZE / b ? HUGE_SIZE : a * b;
}
