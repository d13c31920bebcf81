target_sources(heedful_objects PRIVATE destination.cpp support.cpp tile_map.cpp)
