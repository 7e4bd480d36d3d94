int ${name}_build(cl_context context, cl_device_id device, cl_program *program) {
  cl_device_fp_config floats = 0, doubles = 0;
  cl_bool is_little_endian = CL_FALSE;
  char profile[32] = "";
  *program = NULL;
  cl_int status = clGetDeviceInfo(device, CL_DEVICE_SINGLE_FP_CONFIG, sizeof floats, &floats, NULL);
  if (status) return status;
  clGetDeviceInfo(device, CL_DEVICE_DOUBLE_FP_CONFIG, sizeof doubles, &doubles, NULL);
  clGetDeviceInfo(device, CL_DEVICE_ENDIAN_LITTLE, sizeof is_little_endian, &is_little_endian, NULL);
  clGetDeviceInfo(device, CL_DEVICE_PROFILE, sizeof profile, profile, NULL);
  if (!is_little_endian || (NEEDS_FLOAT64 && !doubles) || (NEEDS_SUBNORMALS && !(floats & CL_FP_DENORM)) ||
      (NEEDS_IEEE_FLOATS && strcmp(profile, "FULL_PROFILE")))
    return ${name}_unfit_device;
  const cl_uint count = sizeof kernel_lines / sizeof *kernel_lines;
  *program = clCreateProgramWithSource(context, count, (const char **)kernel_lines, NULL, &status);
  /* A program that fails to build is still handed over, for its log. */
  return status ? status : clBuildProgram(*program, 1, &device, "-w", NULL, NULL);
}

HELPER int is_buffer(cl_mem memory, int64_t bytes) {
  cl_mem_object_type type = 0;
  size_t size = 0;
  if (!bytes) return 1;
  clGetMemObjectInfo(memory, CL_MEM_TYPE, sizeof type, &type, NULL);
  clGetMemObjectInfo(memory, CL_MEM_SIZE, sizeof size, &size, NULL);
  return type == CL_MEM_OBJECT_BUFFER && size >= (uint64_t)bytes;
}

HELPER int is_image(cl_mem memory, cl_channel_type channel, int64_t width, int64_t height) {
  cl_mem_object_type type = 0;
  cl_image_format format = {0, 0};
  size_t across = 0, down = 0;
  clGetMemObjectInfo(memory, CL_MEM_TYPE, sizeof type, &type, NULL);
  if (type != CL_MEM_OBJECT_IMAGE2D) return 0;
  clGetImageInfo(memory, CL_IMAGE_FORMAT, sizeof format, &format, NULL);
  clGetImageInfo(memory, CL_IMAGE_WIDTH, sizeof across, &across, NULL);
  clGetImageInfo(memory, CL_IMAGE_HEIGHT, sizeof down, &down, NULL);
  return format.image_channel_order == CL_RGBA && format.image_channel_data_type == channel &&
         across == (uint64_t)width && down == (uint64_t)height;
}

typedef struct { size_t size; const void *value; } Parameter;

/* Each call has a kernel object of its own, since a kernel's arguments are state. */
HELPER int enqueue(const char *name, const Parameter *parameters, cl_uint count, int64_t groups, size_t threads,
                   int driver_chooses, cl_program program, cl_command_queue queue, cl_event *event) {
  cl_device_id device = NULL;
  size_t allowed = 0;
  const size_t items = (size_t)groups * threads;
  if ((uint64_t)groups > SIZE_MAX / threads) return ${name}_too_large;
  cl_int status = clGetCommandQueueInfo(queue, CL_QUEUE_DEVICE, sizeof device, &device, NULL);
  cl_kernel kernel = status ? NULL : clCreateKernel(program, name, &status);
  if (status) return status;
  status = clGetKernelWorkGroupInfo(kernel, device, CL_KERNEL_WORK_GROUP_SIZE, sizeof allowed, &allowed, NULL);
  if (!status && !driver_chooses && allowed < threads) status = NOT_FOR_IT;
  for (cl_uint index = 0; index < count && !status; ++index)
    status = clSetKernelArg(kernel, index, parameters[index].size, parameters[index].value);
  if (!status)
    status = clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &items, driver_chooses ? NULL : &threads, 0, NULL, event);
  clReleaseKernel(kernel);
  return status;
}
