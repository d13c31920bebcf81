target_sources(heedful_objects PRIVATE support.cpp tile_map.cpp)
