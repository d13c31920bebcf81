// Builds every primitive for one instruction set.
#pragma once

#include "cpu/isa/copy.h"
#include "cpu/isa/decode.h"
#include "cpu/isa/modifiers.h"
#include "cpu/isa/operations.h"
#include "cpu/isa/product.h"
#include "cpu/isa/softmax.h"

namespace heedful::cpu {

template <class Isa>
consteval Kernels<typename Isa::Real> kernels_of() {
  return {
      .per_word = Isa::kPerWord,
      .multiply = Products<Isa>::multiply,
      .load = Copies<Isa>::load,
      .load_words = Copies<Isa>::load_words,
      .load_stacked = Copies<Isa>::load_stacked,
      .store = Copies<Isa>::store,
      .transpose = Copies<Isa>::template transpose<false>,
      .add_transposed = Copies<Isa>::template transpose<true>,
      .copy_and_transpose = Copies<Isa>::copy_and_transpose,
      .store_transposed = Copies<Isa>::store_transposed,
      .add = Copies<Isa>::add,
      .row_dots = Copies<Isa>::template row_dots<false>,
      .word_dots = Copies<Isa>::template row_dots<Isa::kPerWord == 2>,
      .modify = Modifying<Isa>::modify,
      .hide = Softmax<Isa>::hide,
      .scale_by = Softmax<Isa>::scale_by,
      .softmax_step = Softmax<Isa>::softmax_step,
      .softmax_end = Softmax<Isa>::softmax_end,
      .gradient_step = Softmax<Isa>::gradient_step,
      .gradient_words = Isa::kPerWord == 2 ? Softmax<Isa>::gradient_words : nullptr,
      .sum_weights = Softmax<Isa>::sum_weights,
      .settle_whole_weights = Softmax<Isa>::settle_whole_weights,
      .decode_reorder = Decoding<Isa>::reorder,
      .decode_logits = Decoding<Isa>::logits,
      .decode_softmax = Decoding<Isa>::softmax,
      .decode_values = Decoding<Isa>::values,
  };
}

template <class Floats, class Doubles>
consteval KernelSet kernel_set() {
  return {kernels_of<Floats>(), kernels_of<Doubles>(), Operations<Floats, Doubles>::find};
}

}  // namespace heedful::cpu
