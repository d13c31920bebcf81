#include "harness/random.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace harness {

// Marsaglia's polar method, a batch at a time, so that no branch depends on a draw.
[[gnu::flatten]] void draw_normals(int64_t seed, const std::string& purpose, std::span<double> values) {
  constexpr size_t kPairs = 156;
  Random random(seed, purpose);
  const auto coordinate = [&] {
    const uint64_t bits = random.bits();
    const double whole = 0x1p32 * static_cast<uint32_t>(bits >> 32) + static_cast<uint32_t>(bits);
    return 2 * std::min(whole * 0x1p-64, 1 - 0x1p-53) - 1;
  };
  while (!values.empty()) {
    std::array<double, 2 * kPairs> points;
    std::array<double, kPairs> squares;
    std::array<double, kPairs> logs;
    const size_t tried = std::min(kPairs, values.size());
    for (size_t i = 0; i < 2 * tried; ++i) points[i] = coordinate();
    size_t kept = 0;
    for (size_t i = 0; i < tried; ++i) {
      const double x = points[2 * i];
      const double y = points[2 * i + 1];
      const double square = x * x + y * y;
      points[2 * kept] = y;
      points[2 * kept + 1] = x;
      squares[kept] = square;
      kept += static_cast<size_t>(square <= 1) & static_cast<size_t>(square > 0);
    }
    for (size_t i = 0; i < kept; ++i) logs[i] = std::log(squares[i]);
    for (size_t i = 0; i < kept; ++i) {
      const double factor = std::sqrt(-2 * logs[i] / squares[i]);
      points[2 * i] *= factor;
      points[2 * i + 1] *= factor;
    }
    const size_t count = std::min(2 * kept, values.size());
    std::copy_n(points.begin(), count, values.begin());
    values = values.subspan(count);
  }
}

}  // namespace harness
