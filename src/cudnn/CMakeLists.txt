# Only headers are needed here: cudnn-frontend's, cuDNN's and CUDA's, from their wheels or the toolkit.
find_program(HEEDFUL_HEADERS_PYTHON NAMES ${Python_EXECUTABLE} python3 HINTS ${PROJECT_SOURCE_DIR}/.venv/bin)
if(HEEDFUL_HEADERS_PYTHON)
  execute_process(COMMAND ${HEEDFUL_HEADERS_PYTHON} -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
                  OUTPUT_VARIABLE packages ERROR_QUIET)
endif()
set(toolkits $ENV{CUDA_HOME} $ENV{CUDA_PATH} /usr/local/cuda)
find_path(HEEDFUL_CUDNN_FRONTEND_INCLUDE cudnn_frontend.h HINTS ${packages} PATH_SUFFIXES include)
# Wheels come first, since a toolkit may be too old to compile with.
find_path(HEEDFUL_CUDNN_INCLUDE cudnn.h HINTS ${packages} ${toolkits}
          PATH_SUFFIXES nvidia/cudnn_jit/include nvidia/cudnn/include include)
find_path(HEEDFUL_CUDA_INCLUDE crt/host_config.h HINTS ${packages} ${toolkits}
          PATH_SUFFIXES nvidia/cu13/include include)

if(NOT HEEDFUL_CUDNN_FRONTEND_INCLUDE OR NOT HEEDFUL_CUDNN_INCLUDE OR NOT HEEDFUL_CUDA_INCLUDE)
  message(STATUS "The cudnn back end is left out. It needs `pip install nvidia-cudnn-frontend==1.23.0`, "
                 "and the headers of cuDNN and CUDA under CUDA_HOME")
  return()
endif()
message(STATUS "The cudnn back end uses ${HEEDFUL_CUDNN_FRONTEND_INCLUDE}")

add_sources_together(cudnn backend.cpp limits.cpp pass.cpp plans.cpp sizes.cpp)
target_sources(heedful_objects PRIVATE frontend.cpp library.cpp)
target_compile_definitions(heedful_objects PUBLIC HEEDFUL_WITH_CUDNN)

# Optimising it would take minutes, and save microseconds.
set(options -O0 -DNV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING -DCUDNN_FRONTEND_SKIP_JSON_LIB)
foreach(folder ${HEEDFUL_CUDNN_FRONTEND_INCLUDE} ${HEEDFUL_CUDNN_INCLUDE} ${HEEDFUL_CUDA_INCLUDE})
  if(NOT folder IN_LIST CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES)
    list(APPEND options -isystem${folder})
  endif()
endforeach()
set_source_files_properties(frontend.cpp TARGET_DIRECTORY heedful_objects PROPERTIES COMPILE_OPTIONS "${options}")
