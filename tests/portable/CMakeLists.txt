if(NOT HEEDFUL_CUDA)
  return()
endif()

add_executable(portable_tests schedules_test.cpp tiling_test.cpp ../attention/target.cpp
  ${PROJECT_SOURCE_DIR}/src/cuda/portable/tiling.cpp)
target_include_directories(portable_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(portable_tests PRIVATE attention_harness GTest::gtest)

add_test(NAME portable.tiling COMMAND portable_tests --gtest_filter=Tiling.*)

function(add_schedules_test name labels)
  add_test(NAME portable.${name} COMMAND portable_tests --gtest_brief=1 --gtest_filter=Schedules.*)
  set_tests_properties(portable.${name} PROPERTIES SKIP_RETURN_CODE 77 LABELS "${labels}"
                       ENVIRONMENT "HEEDFUL_TEST_BACKEND=portable;${ARGN}")
endfunction()

add_schedules_test(gpu gpu)
add_schedules_test(gpu.small gpu HEEDFUL_SHARED_KB=99)
if(HEEDFUL_EMULATOR_ENVIRONMENT)
  add_dependencies(portable_tests heedful_emulator)
  add_schedules_test(emulated.small emulated ${HEEDFUL_EMULATOR_ENVIRONMENT} HEEDFUL_EMULATOR_ARCH=86
                     HEEDFUL_EMULATOR_SHARED_KB=99 HEEDFUL_EMULATOR_MULTIPROCESSORS=14)
endif()

add_executable(prepare_cases prepare_cases.cpp)
target_link_libraries(prepare_cases PRIVATE attention_harness)
foreach(arch 86 90)
  add_test(NAME portable.code_generation.sm_${arch} COMMAND prepare_cases ${CMAKE_CURRENT_SOURCE_DIR}/variants.txt ${arch})
  set_tests_properties(portable.code_generation.sm_${arch} PROPERTIES LABELS slow SKIP_RETURN_CODE 77
    FAIL_REGULAR_EXPRESSION "[1-9][0-9]* of stack"
    ENVIRONMENT "HEEDFUL_LOG=1;HEEDFUL_OFFLINE_ARCH=${arch};HEEDFUL_CACHE_DIR=${PROJECT_BINARY_DIR}/tests/cubins")
endforeach()
