// Stands in for cuDNN on the emulator, so that everything around it runs with no GPU. It computes what a
// Graph says, in plain loops, and promises no more than cuDNN does: it leaves padding unwritten, gives NaN
// for a row with no key, multiplies the rest of a tile by zero, and overflows where cuDNN does.
#include <cmath>
#include <map>
#include <numbers>

#include "cudnn/frontend.h"
#include "cudnn/library.h"
#include "harness/number.h"

// The frontend's class, which the engine holds.
class cudnn_frontend::graph::Graph : public heedful::cuda::cudnn::Graph {};

namespace heedful::cuda::cudnn {
namespace {

using Index = std::array<int64_t, 4>;

class Model {
 public:
  Model(const Graph& graph, const Pointers& pointers) : graph_(graph), pointers_(pointers) {}

  void run() {
    const Index& sizes = graph_.tensors[kQ].sizes;
    if (sizes[2] == 1 && !graph_.backward())
      fail(HEEDFUL_RUNTIME_ERROR, "one query would not repeat its bits");
    for (b_ = 0; b_ < sizes[0]; ++b_) {
      queries_ = has(kQLengths) ? static_cast<int64_t>(read(kQLengths, {b_})) : sizes[2];
      keys_ = has(kKvLengths) ? static_cast<int64_t>(read(kKvLengths, {b_})) : graph_.tensors[kK].sizes[2];
      if (queries_ > sizes[2]) fail(HEEDFUL_RUNTIME_ERROR, "a sequence is longer than the graph says");
      for (h_ = 0; h_ < sizes[1]; ++h_) {
        for (i_ = 0; i_ < queries_; ++i_) graph_.backward() ? backward_row() : forward_row();
      }
    }
    for (const auto& [address, sum] : sums_) harness::encode(sum.second, sum.first, address);
  }

 private:
  bool has(int slot) const { return graph_.tensors.at(slot).given(); }
  int64_t columns(Slot slot) const { return graph_.tensors[slot].sizes[3]; }
  Index query(int64_t column = 0) const { return {b_, h_, i_, column}; }

  Index key(int64_t j, int64_t column = 0) const {
    const Index& sizes = graph_.tensors[kK].sizes;
    const int64_t head = h_ / (graph_.tensors[kQ].sizes[1] / sizes[1]);
    if (!has(kKPages)) return {b_, head, j, column};
    return {static_cast<int64_t>(read(kKPages, {b_, 0, j / sizes[2]})), head, j % sizes[2], column};
  }

  unsigned char* address(int slot, const Index& index) const {
    const Tensor& tensor = graph_.tensors.at(slot);
    const bool packed = slot < kPackable && has(kOffsets + slot);
    int64_t offset = packed ? static_cast<int64_t>(read(kOffsets + slot, {index[0]})) : 0;
    for (size_t axis = packed ? 1 : 0; axis < index.size(); ++axis) {
      if (tensor.sizes[axis] > 1) offset += index[axis] * tensor.strides[axis];
    }
    return static_cast<unsigned char*>(pointers_.at(slot)) + offset * size_of(tensor.dtype);
  }

  double read(int slot, const Index& index) const {
    const DType dtype = graph_.tensors.at(slot).dtype;
    if (dtype >= DType::kFloat16)
      return harness::decode(address(slot, index), static_cast<heedful_dtype>(dtype));
    return static_cast<double>(View{.data = address(slot, index), .dtype = dtype}.integer(0));
  }

  void add(Slot slot, const Index& index, double value) {
    auto& [dtype, sum] = sums_[address(slot, index)];
    dtype = static_cast<heedful_dtype>(graph_.tensors[slot].dtype);
    sum += value;
  }

  double dot(Slot a, Slot b, Index row) const {
    double sum = 0;
    for (row[3] = 0; row[3] < columns(a); ++row[3]) sum += read(a, query(row[3])) * read(b, row);
    return sum;
  }

  // In base 2 and fp32, so the lowest number overflows.
  static float in_base_2(double logit) { return static_cast<float>(logit) * std::numbers::log2e_v<float>; }

  float logit(int64_t j) const {
    const Band& band = graph_.band;
    const int64_t distance = j - i_ - (band.bottom_right ? keys_ - queries_ : 0);
    if ((band.left && distance <= -*band.left) || (band.right && distance > *band.right)) return -INFINITY;
    return in_base_2(dot(kQ, kK, key(j)) * graph_.scale + (has(kBias) ? read(kBias, query(j)) : 0));
  }

  double kept(int64_t j) const {
    if (!has(kSeed)) return 1;
    const auto seed = static_cast<int64_t>(read(kSeed, {}));
    const size_t draw = std::hash<std::string>()(concat(seed, " ", b_, " ", h_, " ", i_, " ", j));
    return static_cast<float>(draw % 65536) < graph_.dropout * 65536 ? 0 : 1 / (1 - graph_.dropout);
  }

  void forward_row() {
    const float sink = has(kSinks) ? in_base_2(read(kSinks, {0, h_})) : -INFINITY;
    float largest = sink;
    for (int64_t j = 0; j < keys_; ++j) largest = std::max(largest, logit(j));
    double sum = std::exp2(sink - largest);
    for (int64_t j = 0; j < keys_; ++j) sum += std::exp2(logit(j) - largest);
    for (int64_t j = 0; j < keys_; ++j) {
      const double weight = std::exp2(logit(j) - largest) / sum * kept(j);
      for (int64_t c = 0; c < columns(kV); ++c) add(kOut, query(c), weight * read(kV, key(j, c)));
    }
    for (int64_t j = keys_; j < tile_end(kV, keys_) && !has(kKPages); ++j)
      add(kOut, query(), 0 * read(kV, key(j)));
    if (has(kStats)) add(kStats, query(), (largest + std::log2(sum)) * std::numbers::ln2);
  }

  int64_t tile_end(Slot slot, int64_t length) const {
    return std::min(round_up<int64_t>(length, 128), graph_.tensors[slot].sizes[2]);
  }

  void backward_row() {
    for (int64_t i = queries_; i_ == 0 && i < tile_end(kQ, queries_); ++i) {
      const Index row{b_, h_, i, 0};
      add(kDK, key(0), 0 * read(kQ, row) * read(kOut, row) * read(kDOut, row));
    }
    for (int64_t j = keys_; j < tile_end(kK, keys_); ++j) add(kDQ, query(), 0 * read(kK, key(j)));
    const float lse = in_base_2(read(kStats, query()));
    const double delta = dot(kDOut, kOut, query());
    // A key past the end has the logit 0, and is itself 0.
    if (keys_ % 128 != 0) add(kDQ, query(), 0 * std::exp2(-lse));
    for (int64_t j = 0; j < keys_; ++j) {
      const double weight = std::exp2(logit(j) - lse);
      const double dropped = weight * kept(j);
      const double d_logit = dropped * dot(kDOut, kV, key(j)) - weight * delta;
      if (has(kDBias) && weight != 0) add(kDBias, query(j), d_logit);
      for (int64_t c = 0; c < columns(kV); ++c) add(kDV, key(j, c), dropped * read(kDOut, query(c)));
      for (int64_t c = 0; c < columns(kQ); ++c) {
        add(kDQ, query(c), d_logit * graph_.scale * read(kK, key(j, c)));
        add(kDK, key(j, c), d_logit * graph_.scale * read(kQ, query(c)));
      }
    }
  }

  const Graph& graph_;
  const Pointers& pointers_;
  std::map<unsigned char*, std::pair<heedful_dtype, double>> sums_;
  int64_t b_ = 0, h_ = 0, i_ = 0;  // the row at hand
  int64_t queries_ = 0, keys_ = 0;
};

}  // namespace

Engine::Engine(const Graph& graph, const Context& context)
    : graph_(std::make_shared<cudnn_frontend::graph::Graph>(graph)), context_(&context) {}

void Engine::build() { workspace_bytes_ = 64; }

void Engine::execute(const Pointers& pointers, void* /*workspace*/, void* /*stream*/) const {
  if (context_ != &CurrentContext(0).get()) fail(HEEDFUL_RUNTIME_ERROR, "the plan is of another context");
  Model(*graph_, pointers).run();
}

const Loaded<Library>& load_library() {
  static const Loaded<Library> kLoaded{{.path = "the tests' model", .version = 91900}, ""};
  return kLoaded;
}

std::string library_state() { return load_library().library.path; }

}  // namespace heedful::cuda::cudnn
