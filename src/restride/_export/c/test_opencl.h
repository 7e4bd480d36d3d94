/* It runs on the first GPU, or else on the first device of any kind. */
#define TEST_TURNS 1

static cl_device_id test_device;
static cl_context test_context;
static cl_command_queue test_queue;
static cl_program test_program;

static void test_check(cl_int status, const char *step) {
  if (!status) return;
  printf("%s failed with %d\n", step, (int)status);
  exit(2);
}

static void test_open(void) {
  const cl_device_type types[] = {CL_DEVICE_TYPE_GPU, CL_DEVICE_TYPE_ALL};
  cl_platform_id platforms[16];
  cl_uint count = 0;
  cl_int status = CL_DEVICE_NOT_FOUND;
  test_check(clGetPlatformIDs(16, platforms, &count), "Finding a platform");
  for (int type = 0; type < 2; ++type)
    for (cl_uint index = 0; index < count && index < 16 && status; ++index)
      status = clGetDeviceIDs(platforms[index], types[type], 1, &test_device, NULL);
  test_check(status, "Finding a device");
  test_context = clCreateContext(NULL, 1, &test_device, NULL, NULL, &status);
  test_check(status, "Making a context");
  test_queue = clCreateCommandQueue(test_context, test_device, 0, &status);
  test_check(status, "Making a queue");
  test_check(${name}_build(test_context, test_device, &test_program), "Building");
}

typedef struct { cl_image_format format; size_t region[3]; } TestImage;

static TestImage test_image(cl_channel_type channel, int64_t width, int64_t height) {
  const TestImage image = {{CL_RGBA, channel}, {(size_t)width, (size_t)height, 1}};
  return image;
}

static cl_mem test_upload(const TestImage *image, unsigned char *host, int64_t bytes) {
  const cl_mem_flags flags = CL_MEM_READ_WRITE | CL_MEM_COPY_HOST_PTR;
  cl_image_desc shape;
  cl_int status;
  memset(&shape, 0, sizeof shape);
  shape.image_type = CL_MEM_OBJECT_IMAGE2D;
  shape.image_width = image->region[0];
  shape.image_height = image->region[1];
  cl_mem memory = shape.image_width ? clCreateImage(test_context, flags, &image->format, &shape, host, &status)
                                    : clCreateBuffer(test_context, flags, bytes ? (size_t)bytes : 1, host, &status);
  test_check(status, "Allocating");
  return memory;
}

static int test_convert(unsigned char **test_host, const int64_t *test_bytes, const int64_t *test_extents,
                        int test_turn) {
  const size_t test_origin[3] = {0, 0, 0};
  TestImage test_images[TEST_INPUTS + 1];
  cl_mem test_buffers[TEST_INPUTS + 1];
  (void)test_extents; (void)test_turn;
  if (!test_queue) test_open();
  for (int index = 0; index <= TEST_INPUTS; ++index) test_images[index] = test_image(0, 0, 0);
$images  for (int index = 0; index <= TEST_INPUTS; ++index)
    test_buffers[index] = test_upload(&test_images[index], test_host[index], test_bytes[index]);
  const int test_status = $name($arguments, test_program, test_queue, NULL);
  const size_t *const region = test_images[TEST_INPUTS].region, bytes = (size_t)test_bytes[TEST_INPUTS];
  cl_mem result = test_buffers[TEST_INPUTS];
  unsigned char *const to = test_host[TEST_INPUTS];
  if (*region) test_check(clEnqueueReadImage(test_queue, result, CL_TRUE, test_origin, region, 0, 0, to, 0, NULL, NULL), "Reading");
  else if (bytes) test_check(clEnqueueReadBuffer(test_queue, result, CL_TRUE, 0, bytes, to, 0, NULL, NULL), "Reading");
  for (int index = 0; index <= TEST_INPUTS; ++index) clReleaseMemObject(test_buffers[index]);
  return test_status;
}
