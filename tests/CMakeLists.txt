include(${PROJECT_SOURCE_DIR}/cmake/googletest.cmake)

foreach(folder emulator primitives cuda cpu core attention portable cudnn)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endforeach()
