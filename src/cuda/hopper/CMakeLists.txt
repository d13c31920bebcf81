target_sources(heedful_objects PRIVATE backend.cpp backward.cpp bias_gradient.cpp forward.cpp operands.cpp planner.cpp tuning.cpp)
