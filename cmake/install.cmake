# The shared library's outside: what it exports, and how others find it. An installed tree can be moved.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(exports ${CMAKE_CURRENT_LIST_DIR}/heedful.map)
set_target_properties(heedful PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR} LINK_DEPENDS ${exports})
# Never unloaded, as threads and the GPU may still hold its code.
target_link_options(heedful PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/heedful)
install(TARGETS heedful EXPORT heedful INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/ TYPE INCLUDE)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE TYPE DOC)
install(EXPORT heedful NAMESPACE heedful:: FILE heedful-config.cmake DESTINATION ${package_dir})
write_basic_package_version_file(heedful-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/heedful-config-version.cmake DESTINATION ${package_dir})

cmake_path(RELATIVE_PATH CMAKE_INSTALL_PREFIX BASE_DIRECTORY ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
           OUTPUT_VARIABLE prefix_from_pkgconfig)
file(RELATIVE_PATH libdir_from_prefix ${CMAKE_INSTALL_PREFIX} ${CMAKE_INSTALL_FULL_LIBDIR})
file(RELATIVE_PATH includedir_from_prefix ${CMAKE_INSTALL_PREFIX} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(${CMAKE_CURRENT_LIST_DIR}/heedful.pc.in heedful.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/heedful.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
