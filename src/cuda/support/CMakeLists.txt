add_sources_together(support append.cpp destination.cpp function_source.cpp function_values.cpp
  functions.cpp support.cpp tile_lists.cpp tile_map.cpp)
