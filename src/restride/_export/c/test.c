/* Runs $name on seeded inputs, and compares checksums of its results with those of the library's. It exits with 0
 * if all agree. */

#include "$name.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TEST_INPUTS $inputs
#define TEST_EXTENTS $extents

typedef struct {
  int64_t extents[TEST_EXTENTS + 1];
  int64_t bytes[TEST_INPUTS + 1]; /* The result's come last. */
  uint32_t checksum;
} TestTrial;

static const TestTrial test_trials[] = {
$trials
};

$pools

$harness

static void test_draw(int input, unsigned char *to, int64_t bytes) {
  const unsigned char *const pools[] = {$pool_list};
  const int64_t sizes[] = {$element_bytes};
  for (int64_t index = 0; index < bytes / sizes[input]; ++index) {
    uint32_t mixed = (uint32_t)index * 0x9E3779B1u;
    mixed = (mixed ^ mixed >> 15) * 0x85EBCA6Bu;
    memcpy(to + index * sizes[input], pools[input] + (mixed >> 8) % $pool_length * sizes[input], (size_t)sizes[input]);
  }
}

/* CRC-32, in which all NaNs count as one. */
static uint32_t test_checksum(const unsigned char *result, int64_t bytes) {
  const int size = $result_bytes;
  const uint64_t magnitude = UINT64_MAX >> (65 - 8 * size);
  uint32_t table[256], sum = 0xFFFFFFFFu;
  for (uint32_t byte = 0; byte < 256; ++byte) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; ++bit) table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? 0xEDB88320u : 0);
  }
  for (int64_t at = 0; at < bytes; at += size) {
    uint64_t code = 0;
    memcpy(&code, result + at, size);
    if ((code & magnitude) > $highest) code = UINT64_MAX;
    for (int byte = 0; byte < size; ++byte) sum = sum >> 8 ^ table[(sum ^ code >> 8 * byte) & 255];
  }
  return ~sum;
}

/* Each buffer starts `turn` bytes into its memory and ends where that does, which a sanitizer can check. */
static int test_passes(const TestTrial *trial, int turn) {
  const char *const names[] = {$extent_names""};
  unsigned char *buffers[TEST_INPUTS + 1];
  for (int index = 0; index <= TEST_INPUTS; ++index) {
    const size_t bytes = (size_t)trial->bytes[index];
    unsigned char *const memory = (unsigned char *)malloc(bytes + turn ? bytes + turn : 1);
    if (!memory) {
      puts("out of memory");
      exit(2);
    }
    buffers[index] = memory + turn;
    memset(buffers[index], $poison, bytes);
    if (index < TEST_INPUTS) test_draw(index, buffers[index], trial->bytes[index]);
  }
  const int status = test_convert(buffers, trial->bytes, trial->extents, turn);
  const int passes = !status && test_checksum(buffers[TEST_INPUTS], trial->bytes[TEST_INPUTS]) == trial->checksum;
  if (!passes) {
    printf("$name returned %d%s in turn %d", status, status ? "" : ", but gave wrong bytes", turn);
    for (int index = 0; *names[index]; ++index) printf(", %s = %ld", names[index], (long)trial->extents[index]);
    puts("");
  }
  for (int index = 0; index <= TEST_INPUTS; ++index) free(buffers[index] - turn);
  return passes;
}

int main(void) {
  const int runs = (int)(sizeof test_trials / sizeof *test_trials) * TEST_TURNS;
  int passed = 0;
  for (int run = 0; run < runs; ++run) passed += test_passes(&test_trials[run / TEST_TURNS], run % TEST_TURNS);
  printf("$name: %d of %d runs passed\n", passed, runs);
  return passed != runs;
}
