target_sources(heedful_objects PRIVATE
  abi.cpp arguments.cpp dispatch.cpp validate.cpp validate_indices.cpp validate_merge.cpp)
