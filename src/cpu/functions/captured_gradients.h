// The gradients of the tensors that score_mod captures. Like all sums, they have one order at any thread
// count.
//
// Blocks that may touch the same element share a chain (see chains.h). That is enough for a tensor that is
// indexed by the key itself, or that gives each row elements of its own. For any other, each block sums apart
// and adds its sums in its turn, or, if the tensor is too large for that, begins only in its turn.
#pragma once

#include "cpu/chains.h"
#include "cpu/functions/interpreter.h"

namespace heedful::cpu {

template <class Real>
class CapturedGradients {
 public:
  // The problem need not have a score_mod.
  CapturedGradients(const Problem& problem, const Gradients& gradients);

  // Adds what these sums ask of the schedule.
  Sharing constrain(Sharing sharing) const;
  // Call this before any of them is summed.
  void take_sums(int64_t copies, Call& call);

  // With the derivatives among its outputs; null if there is none.
  const CompiledFunction* score_mod() const { return score_mod_ ? &*score_mod_ : nullptr; }

  void clear() const;
  void finish() const;

  class Worker;

 private:
  enum class Order : uint8_t { kByKey, kByBlock, kOneAtATime };

  struct Tensor {
    Real* result;
    int64_t elements;
    uint8_t own_indices = 0;  // such as kOnHead: scores that differ in one of them share no element
    Order order = Order::kByKey;
    double* sums = nullptr;  // the copies; a large tensor is summed in place

    bool is_large() const { return elements > kMostCopied; }
  };
  // A load's part. The numbers are of outputs.
  struct Term {
    size_t tensor, element;
    std::optional<size_t> factor;  // none if it is 1
    bool is_narrow;                // the element has 32 bits
  };

  static constexpr int64_t kMostCopied = 1 << 20;

  std::vector<Tensor> tensors_;
  std::vector<Term> terms_;
  std::optional<CompiledFunction> score_mod_;
  bool has_derivative_ = false;
  int64_t copies_ = 1;
};

template <class Real>
class CapturedGradients<Real>::Worker {
 public:
  Worker(const CapturedGradients& shared, const Kernels<Real>& kernels, Call& call);

  void begin(const Turn& turn);
  // Takes the gradient of the results of score_mod's last run, and turns it into that of the scores.
  void pass_back(const Link& link, const Evaluator& score_mod, Lines<Real> gradient);
  void end(const Link& link, const Turn& turn);

 private:
  // One tensor's sums within a block. Only those in [begin, end) are valid.
  struct Own {
    double* sums = nullptr;
    int64_t begin = 0;
    int64_t end = 0;

    void add(int64_t element, Real term);
  };

  Lines<Real> sum_diagonals(Lines<Real> terms, Real* sums) const;

  const CapturedGradients& shared_;
  const Kernels<Real>& kernels_;
  Rows<Real> products_;
  std::vector<Own> own_;
};

}  // namespace heedful::cpu
