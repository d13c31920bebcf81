#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>

#include "cuda/lazy.h"

namespace heedful::cuda::cudnn {

// For any thread. When it is full, it forgets the value that has gone unused for longest; whoever still holds
// that value keeps it alive.
template <class Key, class Value>
class BoundedCache {
 public:
  explicit BoundedCache(size_t capacity) : capacity_(capacity) {}

  // A key that is new gets a default value.
  std::shared_ptr<Value> operator[](const Key& key) {
    std::shared_ptr<Value> forgotten;  // destroyed after the lock is released
    const std::lock_guard hold(lock_);
    auto place = entries_.find(key);
    if (place == entries_.end()) {
      if (entries_.size() == capacity_) {
        const auto oldest =
            std::ranges::min_element(entries_, {}, [](auto& item) { return item.second.used; });
        forgotten = std::move(oldest->second.value);
        entries_.erase(oldest);
      }
      place = entries_.emplace(key, Entry{std::make_shared<Value>(), 0}).first;
    }
    place->second.used = ++clock_;
    return place->second.value;
  }

 private:
  struct Entry {
    std::shared_ptr<Value> value;
    uint64_t used;
  };

  size_t capacity_;
  ProcessLock lock_;
  std::map<Key, Entry> entries_;
  uint64_t clock_ = 0;
};

}  // namespace heedful::cuda::cudnn
