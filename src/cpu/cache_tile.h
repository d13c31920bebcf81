// Decode's view of a cache: one tile of K or V, for some neighbouring key heads.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/rows.h"

namespace heedful::cpu {

class CacheTile {
 public:
  // Hands out a tile's rows in the order of their addresses, in which memory serves them fastest.
  class Fetcher {
   public:
    void start(const CacheTile& tile, int first_key) {
      tile_ = &tile;
      key_ = first_key;
      head_ = 0;
    }

    Ahead take(int count) {
      for (int i = 0; i < count; ++i) {
        rows_[i] = tile_->rows_[key_] + head_ * tile_->head_bytes_;
        if (++head_ == tile_->heads_) {
          head_ = 0;
          key_ = lesser(key_ + 1, kDecodeTile - 1);
        }
      }
      return {rows_.data(), tile_->cache_->column == 1 ? tile_->columns_ * size_of(tile_->cache_->dtype) : 0};
    }

   private:
    const CacheTile* tile_ = nullptr;
    int key_ = 0;
    int head_ = 0;
    std::array<const char*, kDecodeTile> rows_{};
  };

  CacheTile(const View& cache, int columns)
      : cache_(&cache), columns_(columns), head_bytes_(cache.head * size_of(cache.dtype)) {}

  void locate(const Problem& problem, const Sequence& sequence, int64_t first_head, int heads, Range keys) {
    heads_ = heads;
    const int64_t step = cache_->row * size_of(cache_->dtype);
    for_each_stretch(problem, *cache_, sequence, first_head, keys,
                     [&](int32_t key, int count, const Matrix& stretch) {
                       const char** const rows = rows_.data() + (key - keys.begin);
                       const char* row = static_cast<const char*>(stretch.data);
                       for (int j = 0; j < count; ++j, row += step) rows[j] = row;
                     });
    std::fill(rows_.begin() + keys.size(), rows_.end(), rows_[keys.size() - 1]);
  }

  // The tile's rows `part` of one head: in place if they are whole strips of words, or else through
  // `staging`.
  template <class Real>
  CacheRows read(const Kernels<Real>& kernels, int head, Range part, Rows<Real> staging) {
    const int count = round_up(part.size(), kDecodePart);
    for (int j = 0; j < count; ++j) part_[j] = rows_[part.begin + j] + head * head_bytes_;
    const int whole = round_up(columns_, kStrip * kernels.per_word);
    if (cache_->column == 1 && columns_ == whole) return {part_.data(), cache_->dtype, part.size(), columns_};

    for (int j = 0; j < count; ++j) {
      const Rows<Real> row = from_row(staging, lesser(j, part.size() - 1));
      // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): it is only read
      const Matrix source{const_cast<char*>(part_[j]), cache_->dtype, 0, cache_->column};
      if (j < part.size()) kernels.load_words(source, 1, columns_, row);
      part_[j] = reinterpret_cast<const char*>(row.data);
    }
    return {part_.data(), kDType<Real>, part.size(), whole};
  }

 private:
  const View* cache_;
  int columns_;
  int64_t head_bytes_;
  int heads_ = 0;
  std::array<const char*, kDecodeTile> rows_{};  // of the first head; the last real one is repeated
  std::array<const char*, kDecodeTile> part_{};
};

}  // namespace heedful::cpu
