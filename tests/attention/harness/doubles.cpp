#include "harness/doubles.h"

#include <algorithm>
#include <cstring>
#include <mutex>

namespace harness {
namespace {

constexpr size_t kLeastKept = size_t{1} << 13;
constexpr size_t kMostKept = size_t{1} << 22;
constexpr size_t kMostSpares = 48;

struct Spares {
  std::mutex lock;
  std::vector<std::vector<double>> oldest_first;
};

// Never destroyed, since static arrays may end later.
Spares& spares() {
  static auto* const all = new Spares;
  return *all;
}

// Empty, with the least room that is enough, if there is such a one.
std::vector<double> take_spare(size_t count) {
  if (count < kLeastKept) return {};
  const std::lock_guard hold(spares().lock);
  auto& kept = spares().oldest_first;
  const auto best = std::ranges::min_element(kept, {}, [count](auto& one) { return one.capacity() - count; });
  if (best == kept.end() || best->capacity() < count) return {};
  std::vector<double> taken = std::move(*best);
  kept.erase(best);
  return taken;
}

}  // namespace

Doubles::Doubles(size_t count, double value) : vector(take_spare(count)) {
  resize(count);
  if (value != 0) std::ranges::fill(*this, value);
}

Doubles::Doubles(const Doubles& other) : Doubles(other.size()) {
  if (!empty())
    std::memcpy(data(), other.data(), size() * sizeof(double));  // the sanitizer's memmove is slow
}

Doubles::~Doubles() {
  if (capacity() < kLeastKept || capacity() > kMostKept) return;
  clear();
  const std::lock_guard hold(spares().lock);
  auto& kept = spares().oldest_first;
  if (kept.size() == kMostSpares) kept.erase(kept.begin());
  kept.emplace_back().swap(*this);
}

}  // namespace harness
