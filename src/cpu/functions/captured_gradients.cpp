#include "cpu/functions/captured_gradients.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "cpu/functions/offsets.h"

namespace heedful::cpu {
namespace {

// The indices that stand alone on one axis of the tensor in all its loads.
uint8_t own_indices_of(const Function& function, int tensor) {
  int axis = 0;
  for (int n = 0; n < tensor; ++n) axis += function.signature.tensors[n].rank;
  uint8_t own = 0;
  for (const int end = axis + function.signature.tensors[tensor].rank; axis < end; ++axis) {
    uint8_t common = kOnBatch | kOnHead | kOnQuery | kOnKey;
    for (const Node& node : function.nodes) {
      if (node.op != Op::kPosition || node.constant != axis) continue;
      const Node& index = function.nodes[node.operands[0]];
      common &= index.op >= Op::kBatch && index.op <= Op::kKey ? index.depends : 0;
    }
    own |= common;
  }
  return own;
}

// Lines or lanes that share their elements are summed first. A zero is not added to shared sums: its element
// may be one that an unused index was clamped to, and so belong to another chain.
template <class Element, class Real, class Sums>
[[gnu::always_inline]] inline void scatter(Lines<Real> terms, Operand elements, Sums&& sums) {
  const auto add = [&](int64_t element, Real term) {
    if constexpr (std::is_pointer_v<std::decay_t<Sums>>) {
      if (term != 0) sums[element] += term;
    } else {
      sums.add(element, term);
    }
  };
  if (runs_along_row<Element>(elements, terms.count, 0) && !are_all_one(elements.line<Element>(0))) {
    for (int lane = 0; lane < kStrip; ++lane) {
      if constexpr (std::is_pointer_v<std::decay_t<Sums>>)
        fetch_next_tile(sums + elements.line<Element>(terms.count - 1)[lane]);
      for (int line = 0; line < terms.count; ++line)
        add(elements.line<Element>(line)[lane], terms.data[line * terms.pitch + lane]);
    }
    return;
  }
  for (int line = 0; line < terms.count;) {
    const Element* const at = elements.line<Element>(line);
    const auto repeats = [&](const Element* next) {
      return next == at || (next[0] == at[0] && std::equal(at, at + kStrip, next));
    };
    Real lanes[kStrip] = {};
    do {
      for (int lane = 0; lane < kStrip; ++lane) lanes[lane] += terms.data[line * terms.pitch + lane];
    } while (++line < terms.count && repeats(elements.line<Element>(line)));
    if (are_all_one(at)) {
      add(at[0], std::reduce(lanes, lanes + kStrip));
    } else {
#pragma GCC unroll 4
      for (int lane = 0; lane < kStrip; ++lane) add(at[lane], lanes[lane]);
    }
  }
}

}  // namespace

template <class Real>
CapturedGradients<Real>::CapturedGradients(const Problem& problem, const Gradients& gradients) {
  const Function* const function = problem.modifiers.score_mod;
  const Function* const either = function != nullptr ? function : problem.mask_mod;
  has_derivative_ = function != nullptr && function->derivative != kNoNode;
  std::vector<int32_t> outputs = {has_derivative_ ? function->derivative : kNoNode};
  const auto add_output = [&](int32_t node) {
    outputs.push_back(node);
    return outputs.size();  // the result comes before them
  };
  for (int n = 0; gradients.d_captured != nullptr && n < std::ssize(either->signature.tensors); ++n) {
    if (gradients.d_captured[n].elements == 0) continue;
    Tensor tensor{static_cast<Real*>(gradients.d_captured[n].data), gradients.d_captured[n].elements};
    tensor.own_indices = kOnBatch | kOnHead | kOnKey;
    for (const Partial& partial : either->partials) {
      if (partial.tensor != n) continue;
      tensor.own_indices = own_indices_of(*either, n);
      const Node& factor = either->nodes[partial.factor];
      Term& term = terms_.emplace_back(
          Term{tensors_.size(), add_output(partial.element), {}, either->nodes[partial.element].is_narrow()});
      if (factor.op != Op::kConstant || std::bit_cast<double>(factor.constant) != 1)
        term.factor = add_output(partial.factor);
    }
    const auto owns = [&](uint8_t indices) { return (tensor.own_indices & indices) == indices; };
    const bool owns_rows =
        problem.outer_batch == 1 && owns(kOnHead | kOnQuery | (problem.inner_batch > 1 ? kOnBatch : 0));
    if (!owns(kOnKey) && !owns_rows) tensor.order = tensor.is_large() ? Order::kOneAtATime : Order::kByBlock;
    tensors_.push_back(tensor);
  }
  if (function != nullptr) score_mod_.emplace(*function, problem, std::move(outputs));
}

template <class Real>
Sharing CapturedGradients<Real>::constrain(Sharing sharing) const {
  for (const Term& term : terms_) {
    const Tensor& tensor = tensors_[term.tensor];
    sharing.outer = true;
    sharing.inner |= (tensor.own_indices & kOnBatch) == 0;
    sharing.kv_heads |= (tensor.own_indices & kOnHead) == 0;
    sharing.most_copies = lesser(sharing.most_copies, kMostCopied / tensor.elements);
    sharing.fixed_blocks |= tensor.order != Order::kByKey;
  }
  return sharing;
}

template <class Real>
void CapturedGradients<Real>::take_sums(int64_t copies, Call& call) {
  copies_ = copies;
  for (const Term& term : terms_) {
    Tensor& tensor = tensors_[term.tensor];
    const bool is_first = &term == terms_.data() || (&term - 1)->tensor != term.tensor;
    if (is_first && !tensor.is_large()) tensor.sums = call.take<double>(copies * tensor.elements);
  }
}

template <class Real>
void CapturedGradients<Real>::clear() const {
  for (const Tensor& tensor : tensors_) {
    std::fill_n(tensor.result, tensor.elements, 0);
    if (tensor.sums != nullptr) std::fill_n(tensor.sums, copies_ * tensor.elements, 0);
  }
}

template <class Real>
void CapturedGradients<Real>::finish() const {
  for (const Tensor& tensor : tensors_) {
    if (tensor.sums == nullptr) continue;
    for (int64_t copy = 1; copy < copies_; ++copy) {
      for (int64_t n = 0; n < tensor.elements; ++n) tensor.sums[n] += tensor.sums[copy * tensor.elements + n];
    }
    std::copy_n(tensor.sums, tensor.elements, tensor.result);
  }
  if (score_mod_) score_mod_->refuse_stray_index();
}

template <class Real>
CapturedGradients<Real>::Worker::Worker(const CapturedGradients& shared, const Kernels<Real>& kernels,
                                        Call& call)
    : shared_(shared),
      kernels_(kernels),
      products_(take_rows<Real>(call, shared.terms_.empty() ? 0 : kKeyTile, kStrip)) {
  for (const Tensor& tensor : shared.tensors_)
    own_.push_back({call.take<double>(tensor.order == Order::kByBlock ? tensor.elements : 0)});
}

template <class Real>
[[gnu::always_inline]] inline void CapturedGradients<Real>::Worker::Own::add(int64_t element, Real term) {
  if (static_cast<uint64_t>(element - begin) >= static_cast<uint64_t>(end - begin)) [[unlikely]] {
    if (term == 0) return;
    if (begin == end) begin = end = element;
    while (element < begin) sums[--begin] = 0;
    while (element >= end) sums[end++] = 0;
  }
  sums[element] += term;
}

template <class Real>
void CapturedGradients<Real>::Worker::begin(const Turn& turn) {
  for (const Tensor& tensor : shared_.tensors_) {
    if (tensor.order == Order::kOneAtATime) turn.wait_for(Turn::kEnd);
  }
}

// In the order of the evaluator's diagonals. Lines a strip apart do not overlap, so they go together.
template <class Real>
Lines<Real> CapturedGradients<Real>::Worker::sum_diagonals(Lines<Real> terms, Real* sums) const {
  const int last = terms.count - 1;
  const int lines = ceil_div(last + kStrip, kStrip);
  std::fill_n(sums, lines * kStrip, 0);
  for (int line = 0; line < lesser(terms.count, kStrip); ++line) {
    kernels_.add({terms.data + line * terms.pitch, kStrip * terms.pitch},
                 ceil_div(terms.count - line, kStrip), kStrip, {sums + last - line, -kStrip});
  }
  return {sums, kStrip, lines};
}

template <class Real>
void CapturedGradients<Real>::Worker::pass_back(const Link& link, const Evaluator& score_mod,
                                                Lines<Real> gradient) {
  for (const Term& term : shared_.terms_) {
    Lines<Real> terms = gradient;
    if (term.factor) {
      kernels_.scale_by(gradient, as_rows<Real>(score_mod.output(*term.factor)), products_);
      terms = {products_.data, products_.pitch, gradient.count};
    }
    Operand elements = score_mod.output(term.element);
    alignas(kCacheLine) Real diagonals[kKeyTile + kStrip];
    if (elements.pitch < 0) {
      elements = {elements.line<char>(terms.count - 1), kStrip * -elements.pitch};
      terms = sum_diagonals(terms, diagonals);
    }
    const Tensor& tensor = shared_.tensors_[term.tensor];
    const auto scatter_to = [&](auto&& sums) __attribute__((always_inline)) {
      term.is_narrow ? scatter<int32_t>(terms, elements, sums) : scatter<int64_t>(terms, elements, sums);
    };
    if (tensor.order == Order::kByBlock) {
      Own own = own_[term.tensor];  // a copy stays in registers
      scatter_to(own);
      own_[term.tensor] = own;
    } else if (tensor.is_large()) {
      scatter_to(tensor.result);
    } else {
      scatter_to(tensor.sums + link.copy * tensor.elements);
    }
  }
  if (shared_.has_derivative_)
    kernels_.scale_by(gradient, as_rows<Real>(score_mod.output(1)), {gradient.data, gradient.pitch});
}

template <class Real>
void CapturedGradients<Real>::Worker::end(const Link& link, const Turn& turn) {
  for (size_t n = 0; n < own_.size(); ++n) {
    Own& own = own_[n];
    if (own.begin < own.end) turn.wait_for(Turn::kEnd);
    const Tensor& tensor = shared_.tensors_[n];
    for (; own.begin < own.end; ++own.begin) {
      if (own.sums[own.begin] != 0)
        tensor.sums[link.copy * tensor.elements + own.begin] += own.sums[own.begin];
    }
  }
}

template class CapturedGradients<float>;
template class CapturedGradients<double>;

}  // namespace heedful::cpu
