// The matrix product on AMX's tiles of 16 by 16 words. All else in bf16 is avx512_bf16.cpp's.
//
// Tiles 0 to 3 hold 2 by 2 sums, 4 and 5 hold A, and 6 and 7 hold B. The assembly is spelled out since GCC's
// intrinsics do not say that they touch memory.
#include "cpu/isa/avx512.h"
#include "cpu/isa/product.h"

namespace heedful::cpu {
namespace {

struct Amx : Avx512Floats<Amx> {};

constexpr int kSide = 16;

struct alignas(kCacheLine) Shapes {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {kSide, kSide, kSide, kSide, kSide, kSide, kSide, kSide};
};
constexpr Shapes kShapes;

struct alignas(kCacheLine) Square {
  float words[kSide][kSide];
};

// Whole rows of a tile.
struct Source {
  const float* data;
  int64_t pitch;

  // What lies beyond an operand may be NaN, or unmapped, so an edge goes through `spare`.
  HEEDFUL_FORCE_INLINE Source padded(int rows, int words, Square& spare) const {
    if (rows >= kSide && words >= kSide) return *this;
    const auto used = static_cast<__mmask16>((1U << lesser(words, kSide)) - 1);
    for (int row = 0; row < kSide; ++row)
      Amx::store(spare.words[row], row < rows ? _mm512_maskz_loadu_ps(used, data + row * pitch) : Amx::Vec{});
    return {spare.words[0], kSide};
  }
};

template <int kTile>
HEEDFUL_FORCE_INLINE void load_tile(Source from) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from.data), "r"(from.pitch), "i"(kTile) : "memory");
}

template <int kRow, int kColumn>
HEEDFUL_FORCE_INLINE void add_product(bool first) {
  if (first) asm volatile("tilezero %%tmm%c0" : : "i"(2 * kRow + kColumn));
  asm volatile("tdpbf16ps %%tmm%c0, %%tmm%c1, %%tmm%c2"
               :
               : "i"(6 + kColumn), "i"(4 + kRow), "i"(2 * kRow + kColumn));
}

template <int kTile>
HEEDFUL_FORCE_INLINE void store_tile(Square (&to)[4]) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)"
               :
               : "r"(&to[kTile]), "r"(int64_t{kSide}), "i"(kTile)
               : "memory");
}

// kColumns tiles of lanes, from `lane` on.
template <Update kUpdate, int kColumns>
class Panel {
 public:
  Panel(const Product<float>& product, int lane) : p_(product), lane_(lane) {
    const int last = (p_.depth - 1) / kSide * kSide;
    for (int n = 0; n < kColumns; ++n) last_b_[n] = b_at(last, n).padded(p_.depth - last, kSide, spare_b_[n]);
  }

  // A block's sums meet C while the next block's are in the making.
  void run() {
    for (int row = 0; row < p_.rows; row += 2 * kSide) {
      const bool has_two = p_.rows - row > kSide;
      for (int k = 0; k < p_.depth; k += kSide) step(row, has_two, k);
      if (row > 0) write(row - 2 * kSide);
      store_tile<0>(sums_);
      if constexpr (kColumns == 2) store_tile<1>(sums_);
      if (has_two) store_tile<2>(sums_);
      if (has_two && kColumns == 2) store_tile<3>(sums_);
    }
    write((p_.rows - 1) / (2 * kSide) * (2 * kSide));
  }

 private:
  Source b_at(int k, int n) const { return {p_.b.data + k * p_.b.pitch + lane_ + n * kSide, p_.b.pitch}; }

  HEEDFUL_FORCE_INLINE void step(int row, bool has_two, int k) {
    const auto a = [&](int m) {
      const int first = row + m * kSide;
      return Source{p_.a + first * p_.a_row + k, p_.a_row}.padded(p_.rows - first, p_.depth - k, spare_a_[m]);
    };
    const auto b = [&](int n) { return p_.depth - k > kSide ? b_at(k, n) : last_b_[n]; };
    load_tile<4>(a(0));
    load_tile<6>(b(0));
    add_product<0, 0>(k == 0);
    if constexpr (kColumns == 2) {
      load_tile<7>(b(1));
      add_product<0, 1>(k == 0);
    }
    if (!has_two) return;
    load_tile<5>(a(1));
    add_product<1, 0>(k == 0);
    if constexpr (kColumns == 2) add_product<1, 1>(k == 0);
  }

  HEEDFUL_FORCE_INLINE void write(int first) {
    const int rows = lesser(p_.rows - first, 2 * kSide);
    const float scale = p_.scale;
    const float* const rescale = p_.rescale;
    const int64_t pitch = p_.c.pitch;
    const int lane = lane_;
    float* c = p_.c.data + first * pitch;
    DueLines<Amx> due;
    const int lines = due.take(*p_.wanted, int64_t{rows} * kColumns * kStrip * p_.depth, due.kMost);
    for (int i = 0; i < lines; ++i) __builtin_prefetch(due.lines[i], 0, 2);
    for (int row = 0; row < rows; ++row, c += pitch) {
      HEEDFUL_UNROLLED for (int n = 0; n < kColumns; ++n) {
        update<Amx, kUpdate>(c, Amx::load(sums_[row / kSide * 2 + n].words[row % kSide]), scale, rescale,
                             lane + n * kSide);
      }
    }
  }

  Square sums_[4], spare_a_[2], spare_b_[kColumns];
  Source last_b_[kColumns];
  const Product<float>& p_;
  int lane_;
};

}  // namespace

// Other libraries use the tiles on the same threads, so nothing is left in them.
void multiply_on_tiles(const Product<float>& product) {
  if (product.rows == 0) return;
  asm volatile("ldtilecfg %0" : : "m"(kShapes));
  with_update(product.update, [&](auto kind) {
    int lane = 0;
    for (; product.lanes - lane > kSide; lane += 2 * kSide) Panel<kind(), 2>(product, lane).run();
    if (lane < product.lanes) Panel<kind(), 1>(product, lane).run();
  });
  asm volatile("tilerelease");
}

}  // namespace heedful::cpu
