#include "harness/buffer.h"

#include <algorithm>
#include <stdexcept>

#include "harness/number.h"
#include "harness/random.h"

namespace harness {
namespace {

std::string layout_of(const Case& test, const std::string& name) {
  if (name.starts_with("d_captured")) return "compact";
  Random random(test.seed, "layout of " + name);
  if (test.layout == "random" && random.chance(0.4)) {
    return random.one_of({"odd", "stepped", "transposed", "reversed"});
  }
  if (lists("aligned,random", test.layout)) return random.one_of({"compact", "bhtd", "padded"});
  if (lists("compact,bhtd,padded,odd,stepped,transposed,reversed", test.layout)) return test.layout;
  throw std::invalid_argument("unknown layout: " + test.layout);
}

// The axes from the fastest in memory to the slowest.
std::vector<AxisIndex> memory_order(const Array& array, const std::string& layout) {
  std::vector<AxisIndex> order = array.axes;
  const auto head = std::ranges::find(order, kHead);
  const auto row = std::ranges::find(order, kRow);
  if (layout == "bhtd" && head != order.end() && row != order.end()) std::iter_swap(head, row);
  if (layout != "transposed") std::ranges::reverse(order);
  return order;
}

}  // namespace

template <class Function>
void Buffer::each_row(Function function) const {
  const int bytes = bytes_of(array_.dtype);
  Index index{};
  for (size_t place = 0; place < count_; place += array_.sizes[kColumn]) {
    int64_t element = first_;
    for (size_t axis = 0; axis < kColumn; ++axis) element += index[axis] * strides_[axis];
    function(place, element * bytes);
    for (size_t axis = kColumn; axis-- > 0 && ++index[axis] == array_.sizes[axis];) index[axis] = 0;
  }
}

Buffer::Buffer(const Case& test, std::string name, const Array& array, bool is_result)
    : name_(std::move(name)), count_(array.values.size()) {
  array_.dtype = array.dtype;
  array_.axes = array.axes;
  array_.sizes = array.sizes;
  array_.shown = array.shown;
  lay_out(test, is_result);
  const int64_t bytes = bytes_of(array_.dtype);
  image_.assign(pieces_ * piece_size_ * bytes, kPoison);
  if (!is_result) {
    each_row([&](size_t place, int64_t byte) {
      encode_all(std::span(array.values).subspan(place, array.sizes[kColumn]), array.dtype, &image_[byte],
                 strides_[kColumn] * bytes);
    });
  }
  memory_ = std::make_unique<Memory>(test.on_gpu(), ((pieces_ - 1) * piece_stride_ + piece_size_) * bytes);
  for (int64_t piece = 0; piece < pieces_; ++piece) {
    memory_->write(piece * piece_stride_ * bytes, image_.data() + piece * piece_size_ * bytes,
                   piece_size_ * bytes);
  }
  tensor_.data = count_ == 0 ? nullptr : memory_->data() + first_ * bytes;
  tensor_.dtype = array_.dtype;
  tensor_.device_type = test.on_gpu() ? HEEDFUL_DEVICE_CUDA : HEEDFUL_DEVICE_CPU;
}

void Buffer::lay_out(const Case& test, bool is_result) {
  const std::string layout = layout_of(test, name_);
  const bool is_far = lists(test.far, name_) && count_ != 0;
  const int far_axis = is_far ? array_.axes.at(test.far_axis) : -1;
  const int64_t guard = is_result ? kGuardBytes / bytes_of(array_.dtype) : 0;
  first_ = guard + (layout == "odd" ? 1 : 0) + (layout == "padded" ? 16 : 0);
  int64_t end = first_ + 1;
  int64_t stride = layout == "stepped" ? 2 : 1;
  for (const AxisIndex axis : memory_order(array_, layout)) {
    if (axis == far_axis) continue;
    const int64_t size = std::max<int64_t>(array_.sizes[axis], 1);
    const bool backwards = layout == "reversed" && !is_result;
    strides_[axis] = backwards ? -stride : stride;
    first_ += backwards ? (size - 1) * stride : 0;
    end += (size - 1) * stride;
    stride *= size;
    if (layout == "odd") stride |= 1;
    if (layout == "padded") stride = (stride / 16 + 1) * 16;
  }
  piece_size_ = count_ == 0 ? 0 : end + guard;
  if (is_far) {
    pieces_ = array_.sizes[far_axis];
    piece_stride_ = test.far_stride;
    strides_[far_axis] = piece_size_;
  }
  for (const AxisIndex axis : array_.axes) {
    const bool expanded = array_.shown[axis] != array_.sizes[axis];
    tensor_.sizes[tensor_.rank] = array_.shown[axis];
    tensor_.strides[tensor_.rank++] = axis == far_axis ? piece_stride_ : (expanded ? 0 : strides_[axis]);
  }
}

std::vector<unsigned char> Buffer::download() const {
  const int64_t bytes = bytes_of(array_.dtype);
  std::vector<unsigned char> image(image_.size());
  for (int64_t piece = 0; piece < pieces_; ++piece) {
    memory_->read(piece * piece_stride_ * bytes, image.data() + piece * piece_size_ * bytes,
                  piece_size_ * bytes);
  }
  return image;
}

Array Buffer::read_result() const {
  const int bytes = bytes_of(array_.dtype);
  std::vector<unsigned char> image = download();
  Array result = array_;
  result.values = Doubles(count_);
  const int64_t columns = array_.sizes[kColumn];
  const int64_t step = strides_[kColumn] * bytes;
  each_row([&](size_t place, int64_t byte) {
    decode_all(std::span(result.values).subspan(place, columns), array_.dtype, &image[byte], step);
    const int64_t run = step == bytes ? columns : 1;
    for (int64_t j = 0; j < columns; j += run) std::fill_n(&image[byte + j * step], run * bytes, kPoison);
  });
  if (image != image_) {
    const int64_t element = (std::ranges::mismatch(image, image_).in1 - image.begin()) / bytes - first_;
    throw std::runtime_error(
        text("memory beside ", name_, " was written, first at element offset ", element));
  }
  return result;
}

void Buffer::check_unchanged() const {
  if (download() != image_) throw std::runtime_error(text("the input ", name_, " was written"));
}

}  // namespace harness
