if(NOT HEEDFUL_CUDA)
  return()
endif()
include_directories(${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
link_libraries(${CMAKE_DL_LIBS})
set(host ${PROJECT_SOURCE_DIR}/src/cuda)
set(compiler_sources ${host}/binary.cpp ${host}/compiler.cpp ${host}/program.cpp ${host}/shared_library.cpp)

# Stands alone, so that editing a kernel rebuilds nothing.
add_executable(compile_kernel compile_kernel.cpp ${compiler_sources})
target_compile_options(compile_kernel PRIVATE -O0)
target_compile_definitions(compile_kernel PRIVATE HEEDFUL_SOURCE_ROOT="${PROJECT_SOURCE_DIR}/src")

find_path(HEEDFUL_TOOLKIT_INCLUDE nvrtc.h HINTS $ENV{CUDA_HOME} /usr/local/cuda PATH_SUFFIXES include)
if(HEEDFUL_TOOLKIT_INCLUDE)
  add_library(driver_api_check OBJECT driver_api_check.cpp)
  target_include_directories(driver_api_check SYSTEM PRIVATE ${HEEDFUL_TOOLKIT_INCLUDE})
endif()

# The launcher and the caches, with their own copy of the host code, built with the flags in ARGN.
function(add_host_test name)
  add_library(${name}_cuda SHARED fake_cuda.cpp)
  add_executable(${name} disk_cache_test.cpp launcher_test.cpp ${compiler_sources} ${host}/devices.cpp
    ${host}/disk_cache.cpp ${host}/driver.cpp ${host}/info.cpp ${host}/launcher.cpp ${host}/variants.cpp)
  target_compile_definitions(${name} PRIVATE HEEDFUL_FAKE_CUDA="$<TARGET_FILE:${name}_cuda>")
  target_link_libraries(${name} PRIVATE ${name}_cuda GTest::gtest_main)
  target_compile_options(${name}_cuda PUBLIC -O0 ${ARGN})
  target_link_options(${name}_cuda PUBLIC ${ARGN})
endfunction()

add_host_test(launcher_test)
add_test(NAME cuda.launcher COMMAND launcher_test)

# Built when it runs. It cannot share a program with another sanitizer.
if(NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  add_host_test(launcher_races -fsanitize=thread -g1)
  set_target_properties(launcher_races launcher_races_cuda PROPERTIES EXCLUDE_FROM_ALL ON)
  add_test(NAME cuda.races.build COMMAND ${CMAKE_COMMAND} --build ${PROJECT_BINARY_DIR} --target launcher_races)
  # Older ThreadSanitizers cannot cope with a randomised address space.
  add_test(NAME cuda.races COMMAND setarch --addr-no-randomize $<TARGET_FILE:launcher_races>)
  set_tests_properties(cuda.races.build PROPERTIES LABELS slow FIXTURES_SETUP races RUN_SERIAL ON)
  set_tests_properties(cuda.races PROPERTIES LABELS slow FIXTURES_REQUIRED races
    ENVIRONMENT TSAN_OPTIONS=halt_on_error=1)
endif()

add_executable(forward_tuning_test forward_tuning_test.cpp)
target_compile_options(forward_tuning_test PRIVATE -O0)
target_link_libraries(forward_tuning_test PRIVATE heedful_objects GTest::gtest_main)
add_test(NAME cuda.forward_tuning COMMAND forward_tuning_test)

add_executable(code_generation_test code_generation_test.cpp)
target_compile_options(code_generation_test PRIVATE -O0)
target_compile_definitions(code_generation_test PRIVATE
  HEEDFUL_WORKLOADS="${PROJECT_SOURCE_DIR}/python/heedful/_bench/data/gpu-workloads.csv")
target_link_libraries(code_generation_test PRIVATE heedful_objects GTest::gtest_main)
foreach(arch 80 86 89 90 100 120)
  add_test(NAME cuda.code_generation.sm_${arch} COMMAND code_generation_test)
  set_tests_properties(cuda.code_generation.sm_${arch} PROPERTIES SKIP_REGULAR_EXPRESSION "is not usable"
    ENVIRONMENT "HEEDFUL_OFFLINE_ARCH=${arch};HEEDFUL_CACHE_DIR=${PROJECT_BINARY_DIR}/tests/cubins")
endforeach()
