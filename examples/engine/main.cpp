// Finds a red square in a camera's frame with one XNNPACK convolution. The engine wants NHWC floats and OHWI
// filters; the camera gives NV12 with padded rows, and the filter was trained as OIHW.

#include <xnnpack.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <vector>

#include "camera_to_input.h"
#include "pack_filter.h"

namespace {

constexpr int kWidth = 1280, kHeight = 720, kStride = 1344;
constexpr int kSquareX = 800, kSquareY = 200, kSquareSide = 120;
constexpr size_t kSide = 320, kChannels = 3, kTaps = 3;  // kSide is the export's --resize.
constexpr int kThreads = 2;

// The strides, the frame's size and the crop, which every function of the export takes.
#define GEOMETRY kStride, kStride, kWidth, kHeight, 0, 0, kWidth, kHeight

void Check(int status, const char *step) {
  if (status == 0) return;
  std::fprintf(stderr, "%s failed with %d\n", step, status);
  std::exit(1);
}

struct Frame {
  std::vector<uint8_t> y, uv;
};

Frame GreyWithRedSquare() {
  Frame frame{std::vector<uint8_t>(camera_to_input_y_plane_bytes(GEOMETRY), 126),
              std::vector<uint8_t>(camera_to_input_uv_plane_bytes(GEOMETRY), 128)};
  for (int row = kSquareY; row < kSquareY + kSquareSide; ++row) {
    for (int column = kSquareX; column < kSquareX + kSquareSide; ++column) {
      frame.y[row * kStride + column] = 63;
      frame.uv[row / 2 * kStride + column] = column % 2 ? 240 : 102;
    }
  }
  return frame;
}

std::vector<float> InputOf(const Frame &frame) {
  // XNNPACK may read a little past the end of its input.
  std::vector<float> input((camera_to_input_dst_bytes(GEOMETRY) + XNN_EXTRA_BYTES) / sizeof(float));
  std::vector<std::future<int>> parts;
  for (int part = 0; part < kThreads; ++part) {
    parts.push_back(std::async(std::launch::async, [&, part] {
      return camera_to_input_part(frame.y.data(), frame.uv.data(), input.data(), GEOMETRY, part, kThreads);
    }));
  }
  for (auto &part : parts) Check(part.get(), "camera_to_input");
  return input;
}

// The mean of red minus green over 3 x 3 pixels.
std::vector<float> RednessFilter() {
  constexpr size_t taps = kTaps * kTaps;
  std::vector<float> trained(kChannels * taps), packed(trained.size());
  std::fill_n(trained.begin(), taps, 1.0f / taps);
  std::fill_n(trained.begin() + taps, taps, -1.0f / taps);
  Check(pack_filter(trained.data(), packed.data(), /*o=*/1, /*i=*/kChannels), "pack_filter");
  return packed;
}

uint32_t Tensor(xnn_subgraph_t graph, std::vector<size_t> shape, const float *data, uint32_t id, uint32_t flags) {
  Check(xnn_define_tensor_value(graph, xnn_datatype_fp32, shape.size(), shape.data(), data, id, flags, &id),
        "xnn_define_tensor_value");
  return id;
}

std::vector<float> Convolve(std::vector<float> &input, const std::vector<float> &filter) {
  std::vector<float> output(kSide * kSide);
  xnn_subgraph_t graph;
  xnn_runtime_t runtime;
  Check(xnn_initialize(nullptr), "xnn_initialize");
  Check(xnn_create_subgraph(/*external_value_ids=*/2, 0, &graph), "xnn_create_subgraph");
  const uint32_t in = Tensor(graph, {1, kSide, kSide, kChannels}, nullptr, 0, XNN_VALUE_FLAG_EXTERNAL_INPUT);
  const uint32_t out = Tensor(graph, {1, kSide, kSide, 1}, nullptr, 1, XNN_VALUE_FLAG_EXTERNAL_OUTPUT);
  const uint32_t weights = Tensor(graph, {1, kTaps, kTaps, kChannels}, filter.data(), XNN_INVALID_VALUE_ID, 0);
  Check(xnn_define_convolution_2d(graph, /*padding=*/1, 1, 1, 1, kTaps, kTaps, /*stride=*/1, 1, /*dilation=*/1, 1,
                                  /*groups=*/1, kChannels, /*output channels=*/1, -INFINITY, INFINITY, in, weights,
                                  /*bias=*/XNN_INVALID_VALUE_ID, out, 0),
        "xnn_define_convolution_2d");
  const xnn_external_value buffers[] = {{in, input.data()}, {out, output.data()}};
  Check(xnn_create_runtime(graph, &runtime), "xnn_create_runtime");
  Check(xnn_setup_runtime(runtime, 2, buffers), "xnn_setup_runtime");
  Check(xnn_invoke_runtime(runtime), "xnn_invoke_runtime");
  xnn_delete_runtime(runtime);
  xnn_delete_subgraph(graph);
  return output;
}

}  // namespace

int main() {
  std::vector<float> input = InputOf(GreyWithRedSquare());
  const std::vector<float> redness = Convolve(input, RednessFilter());

  double x = 0, y = 0, count = 0;
  for (size_t at = 0; at < redness.size(); ++at) {
    if (redness[at] < 0.5f) continue;
    x += at % kSide + 0.5;
    y += at / kSide + 0.5;
    ++count;
  }
  // From the letterbox back to the frame.
  x = (x / count - camera_to_input_picture_x(GEOMETRY)) * kWidth / camera_to_input_picture_w(GEOMETRY);
  y = (y / count - camera_to_input_picture_y(GEOMETRY)) * kHeight / camera_to_input_picture_h(GEOMETRY);
  const int drawn_x = kSquareX + kSquareSide / 2, drawn_y = kSquareY + kSquareSide / 2;
  std::printf("The square was drawn around (%d, %d), and found around (%.0f, %.0f).\n", drawn_x, drawn_y, x, y);
  return std::hypot(x - drawn_x, y - drawn_y) < 1 ? 0 : 1;
}
