# A camera's frame into an XNNPACK convolution, through two exports. On Debian it needs libxnnpack-dev and
# libpthreadpool-dev, and a Python that has restride:
#
#     cmake -S examples/engine -B build && cmake --build build && build/feed_engine
#
# Python runs only while building. A project that checks the exported files in needs none.
cmake_minimum_required(VERSION 3.18)
project(feed_engine C CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)
find_library(XNNPACK_LIBRARY XNNPACK REQUIRED)

# Makes a library of one conversion. The arguments after its name are those of `restride export`.
function(add_export name)
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/exported")
  add_custom_command(
    OUTPUT "${folder}/${name}.h" "${folder}/${name}.c"
    COMMAND Python::Interpreter -m restride export "${folder}" --name ${name} --quiet ${ARGN}
    VERBATIM)
  add_library(${name} STATIC "${folder}/${name}.c")
  target_include_directories(${name} PUBLIC "${folder}")
endfunction()

add_export(camera_to_input --pixel-format nv12 --matrix bt709 --range limited
           --to NHWC --resize 320x320 --fit letterbox --border 114 --std 255)
add_export(pack_filter --from OIHW --from-dtype float32 --to OHWI --size H=3,W=3)

add_executable(feed_engine main.cpp)
target_compile_features(feed_engine PRIVATE cxx_std_17)
target_link_libraries(feed_engine PRIVATE camera_to_input pack_filter "${XNNPACK_LIBRARY}" Threads::Threads)
