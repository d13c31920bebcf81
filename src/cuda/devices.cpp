#include "cuda/devices.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "core/settings.h"
#include "cuda/driver.h"
#include "cuda/integer_setting.h"
#include "cuda/lazy.h"

namespace heedful::cuda {
namespace {

constexpr int kOldestArch = 80;

struct Card {
  std::string name;
  DeviceInfo info;
  int handle = 0;
  Lazy<api::Context> primary_context;
};

struct Cards {
  bool offline = false;
  std::vector<Card> list;
};

void describe_typical(std::string_view arch, Card& card) {
  static constexpr std::array kArchs = {"80", "86", "87", "89", "90", "100", "103", "110", "120", "121"};
  static constexpr std::array kNames = {"A100", "RTX 3090", "Jetson AGX Orin", "RTX 4090", "H100",
                                        "B200", "B300",     "Jetson AGX Thor", "RTX 5090", "GB10"};
  static constexpr std::array<DeviceInfo, kArchs.size()> kInfos = {{{80, 108, 163 * kKiB, 40 * kMiB},
                                                                    {86, 82, 99 * kKiB, 6 * kMiB},
                                                                    {87, 16, 163 * kKiB, 4 * kMiB},
                                                                    {89, 128, 99 * kKiB, 72 * kMiB},
                                                                    {90, 132, 227 * kKiB, 50 * kMiB},
                                                                    {100, 148, 227 * kKiB, 126 * kMiB},
                                                                    {103, 148, 227 * kKiB, 126 * kMiB},
                                                                    {110, 20, 227 * kKiB, 32 * kMiB},
                                                                    {120, 170, 99 * kKiB, 96 * kMiB},
                                                                    {121, 48, 99 * kKiB, 24 * kMiB}}};
  const size_t which = index_among("HEEDFUL_OFFLINE_ARCH", arch, kArchs);
  card.name = concat("offline, like the ", kNames.at(which));
  card.info = kInfos.at(which);
}

void describe_real(const Driver& cuda, int index, Card& card) {
  cuda.check(cuda.device(&card.handle, index), "finding a GPU");
  const auto attribute = [&](int which) {
    int value = 0;
    cuda.check(cuda.device_attribute(&value, which, card.handle), "asking about a GPU");
    return value;
  };
  std::array<char, 256> name{};
  cuda.check(cuda.device_name(name.data(), name.size() - 1, card.handle), "asking for a GPU's name");
  card.name = name.data();
  card.info = {attribute(api::kCapabilityMajor) * 10 + attribute(api::kCapabilityMinor),
               attribute(api::kMultiprocessorCount), attribute(api::kMostSharedBytesPerBlock),
               attribute(api::kL2Bytes)};
}

Cards find_cards() {
  const std::optional<int64_t> shared_kib = integer_setting("HEEDFUL_SHARED_KB", 99, 1024);
  const std::string_view offline_arch = setting("HEEDFUL_OFFLINE_ARCH");
  Cards cards{!offline_arch.empty(), {}};
  cards.list = std::vector<Card>(cards.offline ? 1 : load_driver().library.devices);
  for (int index = 0; Card& card : cards.list) {
    if (cards.offline) {
      describe_typical(offline_arch, card);
    } else {
      describe_real(driver(), index++, card);
    }
    if (shared_kib)
      card.info.shared_bytes = lesser(card.info.shared_bytes, static_cast<int>(*shared_kib) * kKiB);
  }
  return cards;
}

Cards& cards() {
  static constinit Lazy<Cards> found;
  return found.get(find_cards);
}

Card& card(int device_index) {
  std::vector<Card>& list = cards().list;
  if (device_index >= 0 && device_index < std::ssize(list)) return list[device_index];
  fail(list.empty() ? HEEDFUL_MISSING_LIBRARY : HEEDFUL_INVALID_ARGUMENT,
       missing_device(device_index).value_or(""));
}

// Of the current context. A later context may have the same handle, but then has another id.
const Context& known_context(const Driver& cuda, api::Context handle) {
  static constinit Registry<std::pair<api::Context, uint64_t>, Lazy<Context>> contexts;
  uint64_t id = 0;
  cuda.check(cuda.context_id(handle, &id), "asking about the context");
  return contexts[{handle, id}].get([&] {
    const RelaxedCapture relaxed;
    Context context;
    cuda.check(cuda.context_device(&context.device_handle), "asking for the context's GPU");
    api::Resource part;
    if (cuda.context_resource != nullptr &&
        cuda.context_resource(handle, &part, api::kMultiprocessorResource) == 0) {
      context.multiprocessors = static_cast<int>(part.multiprocessors);
    } else {
      cuda.check(
          cuda.device_attribute(&context.multiprocessors, api::kMultiprocessorCount, context.device_handle),
          "asking about a GPU");
    }
    return context;
  });
}

}  // namespace

bool offline() { return cards().offline; }

int device_count() { return static_cast<int>(cards().list.size()); }

std::optional<std::string> missing_device(int device_index) {
  if (device_index >= 0 && device_index < device_count()) return std::nullopt;
  if (offline())
    return concat("there is no GPU ", device_index, ": HEEDFUL_OFFLINE_ARCH describes only GPU 0");
  if (!load_driver().failure.empty()) return load_driver().failure;
  return concat("there is no GPU ", device_index, ": the driver shows ", device_count(),
                "; see nvidia-smi and CUDA_VISIBLE_DEVICES");
}

const DeviceInfo& device_info(int device_index) { return card(device_index).info; }

const std::string& device_name(int device_index) { return card(device_index).name; }

CurrentContext::CurrentContext(int device_index, void* stream) {
  const Driver& cuda = driver();
  Card& chosen = card(device_index);
  api::Context current = nullptr;
  cuda.check(cuda.current_context(&current), "asking for the current context");
  const auto enter = [&](api::Context handle) {
    pushed_.pop();
    if (handle != current) pushed_.push(handle);
    context_ = &known_context(cuda, handle);
  };

  // Drivers before CUDA 13 do not name the context of a green context's stream, but take it in any.
  api::Context callers = nullptr;
  if (reinterpret_cast<uintptr_t>(stream) <= api::kLastDefaultStream ||
      cuda.stream_context(stream, &callers) != 0) {
    callers = current;
  }
  if (callers != nullptr) enter(callers);
  if (callers != nullptr && context_->device_handle == chosen.handle) return;
  enter(chosen.primary_context.get([&] {
    api::Context handle = nullptr;
    cuda.check(cuda.retain_primary_context(&handle, chosen.handle), "creating the GPU's context");
    return handle;
  }));
}

void CurrentContext::Pushed::push(void* handle) {
  driver().check(driver().push_context(handle), "making the GPU's context current");
  done = true;
}

void CurrentContext::Pushed::pop() {
  api::Context popped = nullptr;
  if (std::exchange(done, false)) driver().pop_context(&popped);
}

const Loaded<Compiler>& load_compiler() {
  static constinit Lazy<Loaded<Compiler>> loaded;
  return loaded.get([] { return Compiler::load(offline() ? 0 : load_driver().library.cuda_version); });
}

std::optional<std::string> unavailable(int device_index) {
  if (std::optional<std::string> reason = missing_device(device_index)) return reason;
  const Card& chosen = cards().list[device_index];
  if (chosen.info.arch < kOldestArch) {
    return concat(chosen.name, " is sm_", chosen.info.arch, ", but the kernels need sm_", kOldestArch,
                  " or later");
  }
  const Loaded<Compiler>& compiler = load_compiler();
  if (!compiler.failure.empty()) return compiler.failure;
  if (compiler.library.target_for(chosen.info.arch) == 0) {
    return concat(compiler.library.name(), " at ", compiler.library.path(), " cannot compile for sm_",
                  chosen.info.arch, ": install a newer one, and name it in HEEDFUL_NVRTC");
  }
  return std::nullopt;
}

}  // namespace heedful::cuda
