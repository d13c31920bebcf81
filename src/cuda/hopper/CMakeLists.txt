add_sources_together(hopper
  backend.cpp backward.cpp backward_tuning.cpp bias_gradient.cpp forward.cpp forward_tuning.cpp operands.cpp
  planner.cpp query_lists.cpp short_backward.cpp short_tuning.cpp split_planner.cpp token_backward.cpp
  fp32.cpp fp32_tuning.cpp wide_backward.cpp)
