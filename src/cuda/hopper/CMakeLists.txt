add_sources_together(hopper
  backend.cpp backward.cpp backward_tuning.cpp bias_gradient.cpp forward.cpp forward_tuning.cpp fp32.cpp
  fp32_tuning.cpp fused_bias_gradient.cpp operands.cpp planner.cpp query_lists.cpp short_backward.cpp
  short_tuning.cpp split_planner.cpp stored_scores.cpp token_backward.cpp whole_backward.cpp wide_backward.cpp)
