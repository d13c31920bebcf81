if(NOT HEEDFUL_CUDA)
  return()
endif()

# The product's launch code, but with kernel sources read from disk, so that the test kernels are among them.
add_executable(primitives_test copies_test.cpp device.cpp faults_test.cpp products_test.cpp warps_test.cpp
  "$<FILTER:$<TARGET_OBJECTS:heedful_objects>,INCLUDE,unity_launch>")
target_include_directories(primitives_test PRIVATE .. ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(primitives_test PRIVATE HEEDFUL_PROJECT_ROOT="${PROJECT_SOURCE_DIR}")
target_compile_options(primitives_test PRIVATE -O0)
target_link_libraries(primitives_test PRIVATE GTest::gtest_main ${CMAKE_DL_LIBS})

add_test(NAME primitives.gpu COMMAND primitives_test --gtest_filter=-Faults.*)
set_tests_properties(primitives.gpu PROPERTIES LABELS gpu SKIP_REGULAR_EXPRESSION "PASSED  ] 0 tests.\n.  SKIPPED")
if(HEEDFUL_EMULATOR_ENVIRONMENT)
  add_dependencies(primitives_test heedful_emulator)
  add_test(NAME primitives.emulator COMMAND primitives_test)
  set_tests_properties(primitives.emulator PROPERTIES LABELS emulated ENVIRONMENT "${HEEDFUL_EMULATOR_ENVIRONMENT}")
endif()
