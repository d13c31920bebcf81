// A large result usually comes straight from the system, and then each of its pages faults when it is first
// written. Mapping them together saves a third of that time, and lets the products fetch their lines.
#pragma once

#include "cpu/team.h"

namespace heedful::cpu {

// For a result that will be overwritten whole, and may be absent. It clears a few of its bytes.
void map_fresh_pages(const Team& team, const View& view, const Extent& extent, int columns);

}  // namespace heedful::cpu
