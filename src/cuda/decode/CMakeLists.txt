target_sources(heedful_objects PRIVATE decode.cpp)
