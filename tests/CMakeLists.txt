include(${PROJECT_SOURCE_DIR}/cmake/googletest.cmake)

foreach(folder emulator primitives cuda cpu core attention portable cudnn)
  add_subdirectory(${folder})
endforeach()
