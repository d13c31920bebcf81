option(HEEDFUL_XLA "Build the handlers for JAX if jaxlib's headers are found" ON)
if(NOT HEEDFUL_XLA)
  return()
endif()

execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(*u.find_spec('jaxlib').submodule_search_locations)"
  OUTPUT_VARIABLE jaxlib_dir OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_path(HEEDFUL_XLA_INCLUDE xla/ffi/api/c_api.h HINTS ${jaxlib_dir}/include NO_CMAKE_SYSTEM_PATH)
if(NOT HEEDFUL_XLA_INCLUDE)
  message(NOTICE "heedful.jax is left out: ${Python_EXECUTABLE} has no jaxlib")
  return()
endif()
file(STRINGS ${HEEDFUL_XLA_INCLUDE}/xla/ffi/api/c_api.h too_old REGEX "^#define XLA_FFI_API_MINOR [012]$")
if(too_old)
  message(NOTICE "heedful.jax is left out: it needs jaxlib 0.10 or later")
  return()
endif()

add_library(_xla_handlers MODULE handlers.cpp)
set_target_properties(_xla_handlers PROPERTIES PREFIX "")
target_include_directories(_xla_handlers SYSTEM PRIVATE ${HEEDFUL_XLA_INCLUDE})
heedful_add_to_package(_xla_handlers)
