# The sources that NVRTC compiles at run time travel inside the library.
set(root ${PROJECT_SOURCE_DIR}/src)
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS RELATIVE ${root} kernels/*.cuh kernels/*.h)
foreach(name append base bounds dropout fp8 lists lse modifiers operations problem sequence tangents view)
  list(APPEND kernel_sources core/${name}.h)
endforeach()
list(TRANSFORM kernel_sources PREPEND ${root}/ OUTPUT_VARIABLE kernel_files)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/embedded_headers.cpp)
add_custom_command(
  OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DROOT=${root} "-DFILES=${kernel_sources}" -DOUTPUT=${embedded}
          -P ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake
  DEPENDS embed.cmake ${kernel_files}
  COMMENT "Embedding the kernel sources"
  VERBATIM)
add_custom_target(heedful_embedded_headers DEPENDS ${embedded})
add_dependencies(heedful_objects heedful_embedded_headers)

add_sources_together(launch
  binary.cpp compiler.cpp devices.cpp disk_cache.cpp driver.cpp launcher.cpp program.cpp shared_library.cpp
  variants.cpp)
target_sources(heedful_objects PRIVATE info.cpp ${embedded})
target_compile_definitions(heedful_objects PUBLIC HEEDFUL_WITH_CUDA)
target_link_libraries(heedful_objects PUBLIC ${CMAKE_DL_LIBS})

foreach(folder support hopper portable decode)
  add_subdirectory(${folder})
endforeach()
if(HEEDFUL_CUDNN)
  add_subdirectory(../cudnn ${PROJECT_BINARY_DIR}/src/cudnn)
endif()
