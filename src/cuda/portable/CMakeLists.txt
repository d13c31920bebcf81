target_sources(heedful_objects PRIVATE backend.cpp passes.cpp tiling.cpp)
