// A user's function as instructions for one call, whose sizes and strides are then constants.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "core/function.h"
#include "core/problem.h"
#include "cpu/functions/operations.h"

namespace heedful::cpu {

// A value is worked out in the first stage that knows all it depends on.
enum Stage : uint8_t {
  kPerSequence,
  kPerRow,  // a head and a query
  kPerKey,
  kSpread,       // values of the keys, laid out like the scores
  kPerDistance,  // a head and query - key, so it is the same along a tile's diagonal
  kPerScore,
  kInTile,  // the caller's scores
  kStages
};

struct Register {
  Stage stage = kPerSequence;
  DType type = DType::kAbsent;
  int32_t number = 0;  // within the stage
};

struct Instruction {
  Operation operation;  // none in kSpread
  Register result;
  std::array<Register, 3> operands;
  const void* tensor = nullptr;
};

struct Program {
  static constexpr Register kBatch = {kPerSequence, DType::kInt32, 0};
  static constexpr Register kHead = {kPerRow, DType::kInt32, 0};
  static constexpr Register kQuery = {kPerRow, DType::kInt32, 1};
  static constexpr Register kKey = {kPerKey, DType::kInt32, 0};
  static constexpr Register kDistance = {kPerDistance, DType::kInt32, 0};

  struct Constant {
    Register place;
    int64_t bits;  // as in a Node
  };

  // `wanted` are the nodes of the outputs, which may be kNoNode. An integer among them has 32 bits if its
  // node is narrow, else 64. If the first is a real, it replaces the scores.
  Program(const Function& function, std::span<const int32_t> wanted, const Problem& problem);

  DType real;
  std::vector<Constant> constants;
  std::array<std::vector<Instruction>, kStages> instructions;
  std::array<int32_t, kStages> registers = {1, 2, 1, 0, 1, 0, 0};
  std::vector<Register> outputs;
  bool checks_indices = false;  // false if bounds show them all to be in range
};

}  // namespace heedful::cpu
