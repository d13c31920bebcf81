# Builds against an installed heedful: cmake -B build -DCMAKE_PREFIX_PATH=<its prefix> && cmake --build build
cmake_minimum_required(VERSION 3.20)
project(heedful_examples LANGUAGES C CXX)
set(CMAKE_C_STANDARD 99)
set(CMAKE_CXX_STANDARD 17)

find_package(heedful 0.1 REQUIRED)

add_executable(forward forward.c)
target_link_libraries(forward PRIVATE heedful::heedful)

add_executable(gradients gradients.cpp)
target_link_libraries(gradients PRIVATE heedful::heedful)

# heedful needs no toolkit. This example takes its memory and stream from one.
find_path(CUDART_INCLUDE cuda_runtime_api.h HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include)
find_library(CUDART NAMES cudart libcudart.so.13 libcudart.so.12 HINTS ENV CUDA_HOME /usr/local/cuda
             PATH_SUFFIXES lib64 lib)
if(CUDART_INCLUDE AND CUDART)
  add_executable(on_gpu on_gpu.cpp)
  target_include_directories(on_gpu SYSTEM PRIVATE ${CUDART_INCLUDE})
  target_link_libraries(on_gpu PRIVATE heedful::heedful ${CUDART})
endif()
