if(NOT HEEDFUL_CUDA)
  return()
endif()
set(host ${PROJECT_SOURCE_DIR}/src/cuda)

# Stands alone, so that editing a kernel rebuilds nothing.
add_executable(compile_kernel compile_kernel.cpp
  ${host}/binary.cpp ${host}/compiler.cpp ${host}/program.cpp ${host}/shared_library.cpp)
target_include_directories(compile_kernel PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(compile_kernel PRIVATE HEEDFUL_SOURCE_ROOT="${PROJECT_SOURCE_DIR}/src")
target_link_libraries(compile_kernel PRIVATE ${CMAKE_DL_LIBS})
