// Where threads are, in words.
#include <bit>

#include "machine.h"

namespace heedful::emulator {
namespace {

// Of a lane that has not exited; empty if another lane of its warp waits for it.
std::string wait_of(const Warp& warp, const Lane& lane) {
  if (lane.describe != nullptr) return lane.describe(lane.description);
  if (warp.gathered == warp.live) return "";
  return concat("the other lanes, in ", warp.instruction);
}

}  // namespace

std::string describe_place(const Lane& lane) {
  std::array<uint32_t, 16> calls{};
  const Module& module = *running_launch().module;
  module.trace(&lane == running_lane ? __builtin_frame_address(0) : lane.fiber.frame(), calls);
  return module.lines(calls);
}

std::string describe_waits(const Block& block) {
  std::string text;
  std::string previous_place;
  for (const Warp& warp : block.warps) {
    std::string previous_wait;
    for (uint32_t lanes = warp.live; lanes != 0; lanes &= lanes - 1) {
      const Lane& lane = warp.lanes[std::countr_zero(lanes)];
      const std::string wait = wait_of(warp, lane);
      if (wait.empty() || std::exchange(previous_wait, wait) == wait) continue;
      text += concat("    block ", block.index, ", warp ", warp.index, ", lane ", lane.index, " waits for ",
                     wait, "\n");
      const std::string place = describe_place(lane);
      if (std::exchange(previous_place, place) != place) text += place;
    }
  }
  return text;
}

}  // namespace heedful::emulator
