# One library that stands in for both the CUDA driver and NVRTC. A test runs on it with the ENVIRONMENT in
# HEEDFUL_EMULATOR_ENVIRONMENT, which is empty where it cannot be built.
unset(HEEDFUL_EMULATOR_ENVIRONMENT CACHE)
if(NOT HEEDFUL_CUDA)
  return()
endif()
if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64" OR NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU" OR
   CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  message(STATUS "The GPU emulator needs x86-64 and g++ 12 or later: its tests are left out")
  return()
endif()

include_directories(include ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
add_compile_options(-O2 -fno-omit-frame-pointer -ffp-contract=off)

# These work on the emulator's own state. Sanitizers check the rest, which follows a kernel's pointers.
add_library(emulator_core OBJECT
  arithmetic.cpp fiber.cpp module.cpp reports.cpp scheduler.cpp shared_memory.cpp sums.cpp)
target_compile_options(emulator_core PRIVATE -O3 -fno-trapping-math)
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  target_compile_options(emulator_core PRIVATE -fno-sanitize=undefined --param=asan-instrument-reads=0
    --param=asan-instrument-writes=0 --param=asan-stack=0)
endif()

add_library(heedful_emulator SHARED
  accesses.cpp compiler.cpp copies.cpp device_memory.cpp driver.cpp products.cpp warps.cpp)
target_link_libraries(heedful_emulator PRIVATE emulator_core ${CMAKE_DL_LIBS})
target_compile_definitions(heedful_emulator PRIVATE HEEDFUL_EMULATED_HEADERS="${CMAKE_CURRENT_SOURCE_DIR}/include"
  HEEDFUL_KERNEL_FOLDER="${CMAKE_CURRENT_BINARY_DIR}/kernels" HEEDFUL_KERNEL_COMPILER="${CMAKE_CXX_COMPILER}")

# The product's disk cache is off, as its key does not cover the emulator's headers. A sanitized kernel
# traps at undefined behaviour, and AddressSanitizer prints where.
set(library ${CMAKE_CURRENT_BINARY_DIR}/libheedful_emulator.so)
set(HEEDFUL_EMULATOR_ENVIRONMENT
  HEEDFUL_EMULATOR=1 HEEDFUL_CUDA_DRIVER=${library} HEEDFUL_NVRTC=${library} HEEDFUL_CACHE_MB=0
  ASAN_OPTIONS=handle_sigill=1 CACHE INTERNAL "")
list(JOIN HEEDFUL_EMULATOR_ENVIRONMENT " " assignments)
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/emulate CONTENT "#!/bin/sh\nexec env ${assignments} \"$@\"\n" @ONLY)
file(CHMOD ${PROJECT_BINARY_DIR}/emulate PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
