// Runs blocks, warps and lanes in an order drawn from the launch's seed. A warp runs until all its lanes
// wait.
#include <algorithm>
#include <bit>
#include <memory>
#include <numeric>
#include <random>

#include "machine.h"

namespace heedful::emulator {
namespace {

constexpr int kRegisterFile = 65536;

template <class T>
T take_at(std::vector<T>& items, size_t index) {
  std::swap(items[index], items.back());
  T item = std::move(items.back());
  items.pop_back();
  return item;
}

struct Scheduler {
  explicit Scheduler(const Launch& to_run);

  void run();
  void start_block(size_t slot);
  void finish_block(Block& block);
  Warp& next_warp();
  [[noreturn]] void report_deadlock() const;

  const Launch& launch;
  std::mt19937 random;
  uint32_t early_in_eight;  // asynchronous operations that land at once
  uint32_t eager_in_eight;  // turns that go to the warp woken last, which lets a few run far ahead
  std::vector<int> unstarted;
  std::vector<std::unique_ptr<Block>> resident;
  std::vector<Warp*> runnable;
  std::vector<Delivery> deliveries;
  WaitList pollers;
  bool polled_in_vain = false;
  Fiber host;
  std::string report;
};

Scheduler* scheduler = nullptr;

void schedule(Warp& warp) {
  if (!std::exchange(warp.scheduled, true)) scheduler->runnable.push_back(&warp);
}

Lane& take_ready_lane(Warp& warp) {
  const int index = warp.descending ? std::bit_width(warp.ready) - 1 : std::countr_zero(warp.ready);
  warp.ready &= ~(1U << index);
  running_lane = &warp.lanes[index];
  return *running_lane;
}

[[gnu::always_inline]] inline void leave(bool ends) {
  Lane& lane = *running_lane;
  lane.fiber.switch_to(lane.warp->ready != 0 ? take_ready_lane(*lane.warp).fiber : scheduler->host, ends);
}

[[noreturn]] [[gnu::noinline]] void report_divergence(const Warp& warp, const char* instruction) {
  fault("divergence: this lane is in ", instruction, " while others are in ", warp.instruction, ", at\n",
        describe_place(warp.lanes[std::countr_zero(warp.gathered)]));
}

void lane_main() {
  Fiber::begin();
  try {
    scheduler->launch.module->entry().run(scheduler->launch.params);
  } catch (const std::exception& error) {
    scheduler->report = error.what();
  }
  if (!scheduler->report.empty()) running_lane->fiber.switch_to(scheduler->host, true);

  Warp& warp = running_warp();
  warp.live &= ~(1U << running_lane->index);
  if (warp.live == 0) {
    warp.block->live_warps &= ~(1U << warp.index);
    try_to_open(*warp.block, warp.block->named_barriers[0]);
  } else if (warp.gathered == warp.live) {
    warp.ready = 1U << std::countr_zero(warp.gathered);  // to act for the rest
  }
  leave(true);
}

Scheduler::Scheduler(const Launch& to_run) : launch(to_run), random(to_run.seed), unstarted(to_run.blocks) {
  early_in_eight = std::array{0, 0, 4, 8}[random() % 4];
  eager_in_eight = std::array{0, 7}[random() % 2];
  std::iota(unstarted.begin(), unstarted.end(), 0);
  std::shuffle(unstarted.begin(), unstarted.end(), random);

  int room = std::min(launch.resident_blocks, Fiber::kMostFibers / round_up(launch.threads, kLanes));
  // Other kernels may hold part of a GPU.
  if (random() % 4 == 0) room = 1 + static_cast<int>(random() % room);
  resident.resize(std::min(room, launch.blocks));
}

void Scheduler::start_block(size_t slot) {
  static std::deque<SharedMemory> memories;  // kept, as fresh pages are costly
  if (memories.size() <= slot) memories.resize(slot + 1);

  resident[slot] = std::make_unique<Block>();
  Block& block = *resident[slot];
  block.index = take_at(unstarted, unstarted.size() - 1);
  block.shared = &memories[slot];
  block.shared->reset(launch.shared_bytes);
  block.may_touch_global = !launch.dependent_launch;

  const KernelEntry& entry = launch.module->entry();
  const int registers =
      kRegisterFile / (entry.threads * std::max(entry.blocks_per_multiprocessor, 1)) / 8 * 8;
  const int warps = ceil_div(launch.threads, kLanes);
  block.warps.resize(warps);
  for (Warp& warp : block.warps) {
    warp.block = &block;
    warp.index = block.shared->add_agent(concat("warp ", &warp - block.warps.data()));
    warp.clock.seen[warp.index] = 1;
    warp.registers = std::min(registers, 256);
    warp.descending = random() % 2 == 0;
    for (int index = 0; index < std::min(kLanes, launch.threads - warp.index * kLanes); ++index) {
      Lane& lane = warp.lanes[index];
      lane.warp = &warp;
      lane.index = index;
      lane.fiber.prepare((static_cast<int>(slot) * warps + warp.index) * kLanes + index, lane_main);
      warp.live |= 1U << index;
    }
    warp.ready = warp.live;
    block.live_warps |= 1U << warp.index;
    schedule(warp);
  }
}

void Scheduler::finish_block(Block& block) {
  Clock known;
  for (Warp& warp : block.warps) {
    known.join(warp.clock);
    for (Lane& lane : warp.lanes) {
      while (!lane.bulk_stores.empty()) take_at(lane.bulk_stores, random() % lane.bulk_stores.size()).land();
    }
  }
  // The next block would get shared memory that is still in use.
  const auto& agents = block.shared->agents();
  for (size_t agent = 0; agent < agents.size(); ++agent) {
    if (agents[agent].latest > known.seen[agent]) {
      fault("missing wait: block ", block.index, " ended before ", agents[agent].name, " had finished");
    }
  }
  std::erase_if(deliveries, [&](const Delivery& delivery) {
    return std::ranges::any_of(block.memory_barriers, [&](auto& own) { return &own == delivery.barrier; });
  });

  const size_t slot = std::ranges::find(resident, &block, &std::unique_ptr<Block>::get) - resident.begin();
  resident[slot].reset();
  if (!unstarted.empty()) start_block(slot);
}

Warp& Scheduler::next_warp() {
  while (!deliveries.empty() && (runnable.empty() || lands_early())) {
    take_at(deliveries, random() % deliveries.size()).land();
  }
  if (runnable.empty()) {
    // A plain store, which wakes nobody, may have set a counter.
    if (pollers.empty() || std::exchange(polled_in_vain, true)) report_deadlock();
    wake(pollers);
  }
  const bool eager = random() % 8 < eager_in_eight;
  return *take_at(runnable, eager ? runnable.size() - 1 : random() % runnable.size());
}

void Scheduler::report_deadlock() const {
  std::string waits;
  int blocks = 0;
  for (const auto& block : resident) {
    if (block && ++blocks <= 4) waits += describe_waits(*block);
  }
  fault("deadlock of ", blocks, " resident blocks, with ", unstarted.size(), " not started:\n", waits);
}

void Scheduler::run() {
  for (size_t slot = 0; slot < resident.size(); ++slot) start_block(slot);
  for (int finished = 0; finished < launch.blocks;) {
    Warp& warp = next_warp();
    host.switch_to(take_ready_lane(warp).fiber);
    running_lane = nullptr;
    if (!report.empty()) throw std::runtime_error(report);
    warp.scheduled = false;
    if (warp.ready != 0) {
      schedule(warp);
      std::swap(runnable.front(), runnable.back());  // it yielded
    }
    if (warp.block->live_warps == 0) {
      finish_block(*warp.block);
      polled_in_vain = false;
      ++finished;
    }
  }
}

}  // namespace

void run(const Launch& launch) {
  launch_in_progress = launch;
  launch_in_progress.params_bytes = launch.module->entry().params_bytes;
  Scheduler own(launch);
  scheduler = &own;
  try {
    own.run();
  } catch (...) {
    Fiber::abandon_all();
    throw;
  }
}

void abort_launch(const std::string& message) {
  std::string report =
      concat(scheduler->launch.module->name, ": ", message, message.ends_with('\n') ? "" : "\n");
  if (running_lane != nullptr) {
    const int thread = running_warp().index * kLanes + running_lane->index;
    report += concat("    in thread ", thread, " of block ", running_block().index, ", at\n",
                     describe_place(*running_lane));
  }
  throw std::runtime_error(report);
}

uint32_t random_below(uint32_t bound) { return scheduler->random() % bound; }
bool lands_early() { return random_below(8) < scheduler->early_in_eight; }
void deliver_later(const Delivery& delivery) { scheduler->deliveries.push_back(delivery); }
WaitList& pollers() { return scheduler->pollers; }

void yield() {
  scheduler->polled_in_vain = false;
  if (random_below(2) == 0) return;
  running_warp().ready |= 1U << running_lane->index;
  running_lane->fiber.switch_to(scheduler->host);
}

void suspend() { leave(false); }

void wake(WaitList& waiters) {
  for (const Lane* lane : waiters) {
    lane->warp->ready |= 1U << lane->index;
    schedule(*lane->warp);
  }
  waiters.clear();
}

bool gather(const char* instruction, void* operands) {
  Lane& lane = *running_lane;
  Warp& warp = *lane.warp;
  if (warp.gathered != 0 && warp.instruction != instruction) [[unlikely]] {
    report_divergence(warp, instruction);
  }
  warp.instruction = instruction;
  lane.operands = operands;
  warp.gathered |= 1U << lane.index;
  if (warp.gathered != warp.live) leave(false);
  return (warp.gathered >> lane.index & 1) != 0;
}

void scatter() {
  Warp& warp = running_warp();
  warp.ready |= std::exchange(warp.gathered, 0) & ~(1U << running_lane->index);
  warp.descending = random_below(2) == 0;
}

}  // namespace heedful::emulator
