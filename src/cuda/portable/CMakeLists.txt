add_sources_together(portable backend.cpp derivatives.cpp on_chip_sums.cpp passes.cpp tiling.cpp)
