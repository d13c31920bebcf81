add_library(attention_harness STATIC
  harness/buffer.cpp harness/case.cpp harness/check.cpp harness/inputs.cpp harness/memory.cpp
  harness/number.cpp harness/reference.cpp harness/run.cpp)
target_include_directories(attention_harness PUBLIC .)
target_link_libraries(attention_harness PUBLIC heedful ${CMAKE_DL_LIBS})
# Only the reference is worth the time that -O3 takes.
target_compile_options(attention_harness PUBLIC -O1)
set_source_files_properties(harness/reference.cpp PROPERTIES COMPILE_OPTIONS -O3)

add_executable(attention_case attention_case.cpp)
target_link_libraries(attention_case PRIVATE attention_harness)
