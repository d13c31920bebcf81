// The nodes of a user's function as statements of a kernel, made of our own words and of integers.
#pragma once

#include <map>
#include <set>
#include <string>

#include "core/error.h"
#include "core/function.h"

namespace heedful::cuda {

// Writes a statement for each node. The compiler works out once what several scores have in common.
class Values {
 public:
  explicit Values(const Function& function);

  static std::string name(int32_t node) { return concat("v", node); }
  static const char* type_of(const Node& node);

  // Later statements take this node from elsewhere.
  void give(int32_t node, std::string expression) { given_[node] = std::move(expression); }
  // Later statements may take the score as `product` times `scale`.
  void give_product() { has_product_ = true; }

  // Those nodes and what they are made from, in order, as far back as the given ones.
  std::vector<int32_t> needed_for(std::span<const int32_t> outputs) const;
  std::string statements(std::span<const int32_t> outputs) const;
  // Roughly how many instructions those give the compiler to optimise.
  int size(std::span<const int32_t> outputs) const;

  std::string load(const Node& node, const std::string& offset) const;

 private:
  // A load that is part of 16 bytes of a row, all of which the function takes.
  struct InPiece {
    int32_t row;     // the node of its offset, if the tensor has other axes
    int32_t first;   // element of the piece
    int32_t place;   // within it
    int32_t leader;  // the load that names the piece
  };

  void find_pieces();
  void find_rough();
  const Node& at(int32_t node) const { return function_.nodes[node]; }

  std::string expression(const Node& node) const;
  bool is_test_of_distance(const Node& node) const;
  std::string test_of_distance(const Node& node) const;
  std::string as_real(int32_t index, int depth = 3) const;
  std::string of_reals(const Node& node) const;
  static std::string roughly(const Node& node);
  std::string library(const char* name, bool is_long) const;
  std::string of_integers(const Node& node) const;

  const Function& function_;
  std::map<int32_t, std::string> given_;
  std::map<int32_t, InPiece> pieces_;
  std::set<int32_t> rough_;        // those that take rough_math.cuh
  bool calls_elementary_ = false;  // each long one is compiled once, and not for each use
  bool has_product_ = false;
};

}  // namespace heedful::cuda
