#include "cuda/launcher.h"

#include <algorithm>
#include <atomic>
#include <limits>

#include "cuda/devices.h"
#include "cuda/driver.h"
#include "cuda/kernels/stream_places.h"
#include "cuda/program.h"
#include "cuda/variants.h"

namespace heedful::cuda {
namespace {

// Older drivers cannot capture an early start in a graph.
constexpr int kEarlyStartDriver = 12030;

bool measures(const Call& call) { return call.context().action == HEEDFUL_MEASURE; }

std::string describe(const TensorMapShape& shape) {
  std::string text = concat(shape.element_bytes, "-byte elements at ", shape.base, ", (size, stride, box)");
  for (int axis = 0; axis < shape.rank; ++axis) {
    text +=
        concat(" (", shape.sizes.at(axis), ", ", shape.stride_bytes.at(axis), ", ", shape.box.at(axis), ")");
  }
  return text;
}

}  // namespace

Launcher::Launcher(Call& call) : call_(call), device_(device_info(call.device().index)) {
  if (offline() && call.runs()) {
    fail(HEEDFUL_UNSUPPORTED, "HEEDFUL_OFFLINE_ARCH is set, so kernels can be prepared but not run");
  }
  if (!measures(call) && !offline()) context_.emplace(call.device().index);
}

void Launcher::launch_bytes(const KernelSpec& spec, const Grid& grid, const void* params) {
  if (grid.blocks == 0) return;
  if (grid.blocks < 0 || grid.blocks > std::numeric_limits<int32_t>::max() ||
      grid.shared_bytes > device_.shared_bytes) {
    fail(HEEDFUL_UNSUPPORTED, describe(spec), " needs ", grid.blocks, " blocks with ", grid.shared_bytes,
         " bytes of shared memory, but the GPU has fewer than 2^31, with ", device_.shared_bytes);
  }
  if (measures(call_)) return;
  Variant& variant = Variant::find(spec, device_.arch);
  if (offline()) {
    variant.build();
    return;
  }
  const api::Function function = variant.function(call_.device().index, grid.shared_bytes);
  if (!call_.runs()) return;

  const Driver& cuda = driver();
  const bool early = grid.starts_early && device_.arch >= 90 && cuda.cuda_version >= kEarlyStartDriver;
  api::LaunchAttribute early_start{api::kProgrammaticStreamSerialization, {1}};
  const api::LaunchConfig config{.blocks = {static_cast<unsigned>(grid.blocks), 1, 1},
                                 .threads = {static_cast<unsigned>(grid.threads), 1, 1},
                                 .shared_bytes = static_cast<unsigned>(grid.shared_bytes),
                                 .stream = call_.context().stream,
                                 .attributes = early ? &early_start : nullptr,
                                 .attribute_count = early ? 1U : 0U};
  void* argument = const_cast<void*>(params);
  const api::Result result = cuda.launch(&config, function, &argument, nullptr);
  if (result != 0) {
    cuda.raise(result,
               concat("launching ", describe(spec), " on ", grid.blocks, " blocks of ", grid.threads));
  }
}

std::optional<int> Launcher::stream_place() const {
  static constinit std::array<std::atomic<uint64_t>, kStreamPlaces> owners{};  // a stream's id, plus 1
  if (!call_.runs()) return std::nullopt;
  const Driver& cuda = driver();
  const api::Stream stream = call_.context().stream;
  int captured = 0;
  uint64_t id = 0;  // unlike a handle, it is never used again
  if (cuda.capture_status(stream, &captured) != 0 || captured != 0 || cuda.stream_id(stream, &id) != 0) {
    return std::nullopt;
  }
  const auto place = static_cast<int>(id % kStreamPlaces);
  uint64_t owner = 0;
  const bool owns = owners.at(place).compare_exchange_strong(owner, id + 1) || owner == id + 1;
  return owns ? std::optional(place) : std::nullopt;
}

void Launcher::zero(void* data, size_t bytes) {
  if (!call_.runs() || bytes == 0) return;
  const Driver& cuda = driver();
  cuda.check(cuda.set_bytes(reinterpret_cast<uintptr_t>(data), 0, bytes, call_.context().stream),
             "clearing GPU memory");
}

TensorMap Launcher::tensor_map(const TensorMapShape& shape) const {
  static constexpr std::array<uint32_t, 5> kSteps = {1, 1, 1, 1, 1};
  // The driver refuses an empty tensor, which no kernel reads.
  if (!call_.runs() || std::count(shape.sizes.begin(), shape.sizes.begin() + shape.rank, 0) > 0) return {};
  // Not the returned object itself, which g++ may put in a temporary less aligned than the driver requires.
  std::array<TensorMap, 1> map;
  const int narrow_type = shape.element_bytes == 1 ? api::kMapUint8 : api::kMapUint16;
  const Driver& cuda = driver();
  const api::Result result = cuda.encode_tensor_map(
      map.data(), shape.element_bytes == 4 ? api::kMapFloat32 : narrow_type, shape.rank, shape.base,
      shape.sizes.data(), shape.stride_bytes.data() + 1, shape.box.data(), kSteps.data(),
      api::kMapInterleaveNone, api::kMapSwizzle128, api::kMapPromote128, api::kMapFillZero);
  if (result != 0) cuda.raise(result, concat("making a tensor map of ", describe(shape)));
  return map[0];
}

}  // namespace heedful::cuda
