if(NOT HEEDFUL_CUDA)
  return()
endif()

add_executable(prepare_cases prepare_cases.cpp)
target_link_libraries(prepare_cases PRIVATE attention_harness)
