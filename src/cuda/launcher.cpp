#include "cuda/launcher.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <limits>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "cuda/devices.h"
#include "cuda/driver.h"
#include "cuda/kernels/stream_places.h"
#include "cuda/program.h"
#include "cuda/variants.h"

namespace heedful::cuda {
namespace {

// Older drivers cannot capture a programmatic dependent launch in a graph.
constexpr int kDependentLaunchDriver = 12030;
constexpr int kLargeParamsDriver = 12010;

bool measures(const Call& call) { return call.context().action == HEEDFUL_MEASURE; }

std::string describe(const TensorMapShape& shape) {
  std::string text = concat(shape.element_bytes, "-byte elements at ", shape.base, ", (size, stride, box)");
  for (int axis = 0; axis < shape.rank; ++axis) {
    text +=
        concat(" (", shape.sizes.at(axis), ", ", shape.stride_bytes.at(axis), ", ", shape.box.at(axis), ")");
  }
  return text;
}

size_t measure(Device device, const Work& work) {
  Call call = Call::measuring(device);
  work(call);
  return call.workspace_bytes();
}

// What perform() tells the launchers that its work makes.
class Job {
 public:
  static thread_local Job* current;

  Job(Device device, const Work& work, const Work& expected_next)
      : device_(device), passes_{&work, &expected_next} {
    current = this;
  }
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job() { current = nullptr; }

  int multiprocessors = 0;           // to plan for, if not all
  const Context* context = nullptr;  // which is current

  // Measuring then meets every kernel, and they are compiled side by side: `own` by the caller's thread.
  void look_ahead(Variant& own) {
    if (std::exchange(looked_ahead_, true)) return;
    for (const Work* pass : passes_) {
      try {
        if (*pass) measure(device_, *pass);
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a pass that is run fails by itself
      }
    }
    // NVRTC's front end serves one thread at a time, so the longest compilations must reach it first: the
    // kernels with tiles, and a backward pass's before a forward pass's.
    std::vector<Met> order(met_.rbegin(), met_.rend());
    std::ranges::stable_partition(order, &Met::has_tiles);
    std::chrono::milliseconds delay{};
    std::chrono::milliseconds own_delay{};
    for (const Met& met : order) {
      if (met.variant == &own) {
        own_delay = delay;
      } else {
        try {
          compilers_.emplace_back(build_quietly, met.variant, delay);
        } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): its launch compiles it
        }
      }
      delay += kHeadStart;
    }
    own.build(own_delay);
  }

  void meet(const KernelSpec& spec, int arch, const Grid& grid) {
    if (!looked_ahead_) return;
    Variant& variant = Variant::find(spec, arch);
    if (variant.built() == nullptr && std::ranges::count(met_, &variant, &Met::variant) == 0)
      met_.push_back({&variant, grid.shared_bytes >= kLeastTileBytes});
  }

 private:
  static constexpr std::chrono::milliseconds kHeadStart{25};  // under the front end's least time
  static constexpr int kLeastTileBytes = 32 << 10;

  struct Met {
    Variant* variant;
    bool has_tiles;
  };

  static void build_quietly(Variant* variant, std::chrono::milliseconds delay) {
    try {
      variant->build(delay);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): its launch tries again, and reports
    }
  }

  Device device_;
  std::array<const Work*, 2> passes_;
  bool looked_ahead_ = false;
  std::vector<Met> met_;
  std::vector<std::jthread> compilers_;  // joined with the call, so none is left when the process exits
};

thread_local Job* Job::current = nullptr;

}  // namespace

void perform(Call& call, const Work& work, const Work& expected_next) {
  if (measures(call)) return work(call);
  const Device device = call.device();
  Job job(device, work, expected_next);
  const bool allocates = call.runs() && call.can_allocate();
  const size_t measured = allocates ? 0 : measure(device, work);
  // Back ends take workspace between their launches, and a call that is refused must have queued nothing.
  if (call.runs()) call.require_workspace(measured);

  std::optional<CurrentContext> current;
  if (!offline()) job.context = &current.emplace(device.index, call.context().stream).get();
  if (current && job.context->multiprocessors < device_info(device.index).multiprocessors) {
    // Callers measure in any context, so the plan for a part of the device must fit the whole one's
    // workspace.
    const size_t of_whole = allocates ? measure(device, work) : measured;
    job.multiprocessors = job.context->multiprocessors;
    if (measure(device, work) > of_whole) job.multiprocessors = 0;
  }
  work(call);
  if (!call.runs() && call.workspace_bytes() < measured) {
    call.take<char>(static_cast<int64_t>(measured - call.workspace_bytes()));
  }
}

Launcher::Launcher(Call& call) : call_(call), device_(device_info(call.device().index)) {
  const Job* const job = Job::current;
  if (job != nullptr && job->multiprocessors > 0) device_.multiprocessors = job->multiprocessors;
  if (measures(call)) return;
  if (job != nullptr && job->context != nullptr) {
    context_ = job->context;
  } else if (!offline()) {
    context_ = &entered_.emplace(call.device().index, call.context().stream).get();
  } else if (call.runs()) {
    fail(HEEDFUL_UNSUPPORTED, "HEEDFUL_OFFLINE_ARCH is set, so kernels can be prepared but not run");
  }
}

void Launcher::launch_bytes(const KernelSpec& spec, const Grid& grid, const void* params, size_t bytes) {
  if (grid.blocks == 0) return;
  if (grid.blocks < 0 || grid.blocks > std::numeric_limits<int32_t>::max() ||
      grid.shared_bytes > device_.shared_bytes) {
    fail(HEEDFUL_UNSUPPORTED, describe(spec), " needs ", grid.blocks, " blocks with ", grid.shared_bytes,
         " bytes of shared memory, but the GPU has fewer than 2^31, with ", device_.shared_bytes);
  }
  Job* const job = Job::current;
  if (measures(call_)) {
    if (job != nullptr) job->meet(spec, device_.arch, grid);
    return;
  }
  Variant& variant = Variant::find(spec, device_.arch);
  if (job != nullptr && variant.built() == nullptr) job->look_ahead(variant);
  if (context_ == nullptr) {
    variant.build();
    return;
  }
  if (spec.takes_captured() && bytes + sizeof(Captured) > kMostParamBytes &&
      driver().cuda_version < kLargeParamsDriver) {
    fail(HEEDFUL_UNSUPPORTED, "with a score_mod that captures tensors, this pass needs driver 530 or later");
  }
  const api::Function function = variant.function(*context_, grid.shared_bytes);
  if (!call_.runs()) return;

  const Driver& cuda = driver();
  const bool is_dependent =
      grid.dependent_launch && device_.arch >= 90 && cuda.cuda_version >= kDependentLaunchDriver;
  api::LaunchAttribute serialization{api::kProgrammaticStreamSerialization, {1}};
  const api::LaunchConfig config{.blocks = {static_cast<unsigned>(grid.blocks), 1, 1},
                                 .threads = {static_cast<unsigned>(grid.threads), 1, 1},
                                 .shared_bytes = static_cast<unsigned>(grid.shared_bytes),
                                 .stream = call_.context().stream,
                                 .attributes = is_dependent ? &serialization : nullptr,
                                 .attribute_count = is_dependent ? 1U : 0U};
  void* argument = const_cast<void*>(params);
  std::array<char, kMostParamBytes + sizeof(Captured)> joined;  // NOLINT(*-member-init): seldom used
  if (spec.takes_captured()) {
    argument = std::memcpy(joined.data(), captured_, sizeof(Captured));
    std::memcpy(joined.data() + sizeof(Captured), params, bytes);
  }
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
