get_target_property(definitions heedful_objects COMPILE_DEFINITIONS)
if(NOT "HEEDFUL_WITH_CUDNN" IN_LIST definitions)
  return()
endif()

add_library(cudnn_cases OBJECT backend_test.cpp)
target_link_libraries(cudnn_cases PUBLIC attention_harness GTest::gtest_main)
add_executable(cudnn_test)
target_link_libraries(cudnn_test PRIVATE cudnn_cases)
add_test(NAME cudnn COMMAND cudnn_test)
set_tests_properties(cudnn PROPERTIES SKIP_REGULAR_EXPRESSION "no GPU: |cuDNN is not usable")

# This one has its own copy of the library, with the model in cuDNN's place.
if(HEEDFUL_EMULATOR_ENVIRONMENT)
  add_executable(cudnn_model_test model.cpp limits_test.cpp
    "$<FILTER:$<TARGET_OBJECTS:heedful_objects>,EXCLUDE,cudnn/(frontend|library)>")
  target_include_directories(cudnn_model_test PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(cudnn_model_test PRIVATE cudnn_cases $<TARGET_PROPERTY:heedful_objects,INTERFACE_LINK_LIBRARIES>)
  add_dependencies(cudnn_model_test heedful_emulator)
  add_test(NAME cudnn_model COMMAND cudnn_model_test)
  set_tests_properties(cudnn_model PROPERTIES ENVIRONMENT "${HEEDFUL_EMULATOR_ENVIRONMENT}")
endif()
