// A kernel may keep state from one launch to the next, in a table with a place for each stream.
#pragma once

namespace heedful::cuda {

constexpr int kStreamPlaces = 1024;

}  // namespace heedful::cuda
