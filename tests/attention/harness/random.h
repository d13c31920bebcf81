// Seeded draws.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <random>
#include <span>
#include <string>

namespace harness {

class Random {
 public:
  // Each purpose has its own stream, so that adding an option to a case changes no other tensor.
  Random(int64_t seed, const std::string& purpose)
      : engine_(std::hash<std::string>()(purpose + std::to_string(seed))) {}

  int64_t between(int64_t least, int64_t most) {
    return std::uniform_int_distribution<int64_t>(least, most)(engine_);
  }
  double uniform() { return std::uniform_real_distribution<double>()(engine_); }
  double normal() { return normal_(engine_); }
  uint64_t bits() { return engine_(); }
  bool chance(double probability) { return uniform() < probability; }

  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }

 private:
  std::mt19937_64 engine_;
  std::normal_distribution<double> normal_;
};

// The first values of that stream's normal(), several times as fast.
void draw_normals(int64_t seed, const std::string& purpose, std::span<double> values);

}  // namespace harness
