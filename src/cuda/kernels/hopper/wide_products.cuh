// Multiplies a chunk's stored tiles out. A work tile is 128 rows of dK, dV or dQ by one slice of its columns,
// and a step is 64 rows of the other side. Each sum has one owner at a time, so the bits repeat.
#pragma once

#include "cuda/kernels/hopper/panel_stream.cuh"
#include "cuda/kernels/hopper/roles.cuh"
#include "cuda/kernels/hopper/wide_params.h"
#include "cuda/kernels/scores/functions.cuh"
#include "cuda/kernels/sparse/walk.cuh"

namespace heedful::cuda::hopper {

template <class Config>
struct WideProducts {
  using Params = WideProductsParams;
  static constexpr int kThreads = 3 * kWarpgroup;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kStep = 64;
  static constexpr int kDescribed = 2;
  static constexpr int kHeadSlice = slice_columns(Config::kHeadDim);
  static constexpr int kValueSlice = slice_columns(Config::kValueDim);
  using Panel = Tile<kStep, kPanelColumns>;

  enum Kind : int32_t { kKeys, kValues, kQueries, kNoMoreWork };

  struct Work {
    Kind kind;
    int32_t steps;
    int32_t rows, columns;
    int64_t result, sums;  // elements
    bool begins, ends;     // the sum
  };

  struct Stage {
    Panel left[2];  // one for each warpgroup
    Panel right[greater(kHeadSlice, kValueSlice) / kPanelColumns];
  };

  struct Shared {
    Stage stages[Config::kStages];
    Pipe<Config::kStages> pipe;
    Descriptions<Work, kDescribed> work;
  };
  static_assert(sizeof(Shared) <= kSharedBytes, "use fewer stages");

  class Producer {
   public:
    HEEDFUL_DEVICE Producer(const Params& params, Shared& shared)
        : params_(params), chunk_(params.chunk), shared_(shared), slots_(chunk_.slots()) {}

    // Under a causal mask the first keys and the last queries have the most steps.
    HEEDFUL_DEVICE void run() {
      const Range keys = chunk_.keys_reached();
      const int32_t key_slices = params_.d_k.slices + params_.d_v.slices;
      const int32_t of_key_slot = ceil_div(chunk_.heads, chunk_.group) * params_.parts * key_slices;
      const int32_t of_query_slot = chunk_.heads * params_.d_q.slices;
      const int32_t key_work = keys.size() * of_key_slot;
      for (int32_t index = block_index(); index < key_work + slots_.size() * of_query_slot; index = draw()) {
        if (index < key_work) {
          take_keys(chunk_.keys[keys.begin + index / of_key_slot], index % of_key_slot / key_slices,
                    index % key_slices);
        } else {
          index -= key_work;
          take_queries(chunk_.queries[slots_.end - 1 - index / of_query_slot],
                       chunk_.first_head + index % of_query_slot / params_.d_q.slices,
                       index % params_.d_q.slices);
        }
      }
      shared_.work.send(work_use_, 0, [](Work& work) { work.kind = kNoMoreWork; });
    }

   private:
    // What a pair of steps loads.
    struct Prepared {
      int64_t stored, right;  // elements
      int32_t rows;
    };

    HEEDFUL_DEVICE int32_t draw() const {
      return uniform(lane() == 0 ? static_cast<int32_t>(atomic_add(chunk_.next_work, 1U)) : 0) +
             block_count();
    }

    // `unit` counts the parts of the chunk's key heads.
    HEEDFUL_DEVICE void take_keys(const TileSlot& slot, int32_t unit, int32_t slice) {
      const Range all{slot.first_other + slot.others.begin, slot.first_other + slot.others.end};
      const Range own = common_part(all, slots_);
      const int32_t heads = lesser(chunk_.heads, chunk_.group);
      const int32_t first_head = chunk_.first_head + unit / params_.parts * heads;
      if (slot.rows.empty() || (own.empty() && !all.empty())) return;
      const bool of_values = slice >= params_.d_k.slices;
      const WideProduct& product = of_values ? params_.d_v : params_.d_k;
      const int width = of_values ? kValueSlice : kHeadSlice;
      const int column = (of_values ? slice - params_.d_k.slices : slice) * width;
      const Range part = even_part(own.size() * heads, unit % params_.parts, params_.parts);
      const Sequence& s = slot.sequence;
      // From the last query, where the work tiles of neighbouring keys begin too.
      const auto query_tile = [&](int32_t n) { return own.end - 1 - n / heads - slot.first_other; };
      const auto coverage = [&](int32_t n) {
        return chunk_.coverage<Config>(s, first_head + n % heads, query_tile(n), slot.tile);
      };
      const int32_t steps = 2 * count_stored(part, coverage);
      // Offsets that run backwards may cut a sum that the host knew to be whole.
      const bool whole = all.empty() || !product.sums.given();
      const bool begins = whole || (all.begin == own.begin && first_head % chunk_.group == 0);
      const bool ends = whole || (all.end == own.end && (first_head + heads) % chunk_.group == 0);
      if (steps == 0 && !begins && !ends) return;
      shared_.work.send(work_use_, 0, [&](Work& work) {
        const int32_t row = s.kv_first_row + slot.rows.begin;
        const int32_t plane = chunk_.first_head / chunk_.group * params_.parts + unit;
        work = {of_values ? kValues : kKeys,
                steps,
                slot.rows.size(),
                (of_values ? Config::kValueDim : Config::kHeadDim) - column,
                product.result.offset(s.batch, plane, row, column),
                product.sums.offset(s.batch, unit, row, column),
                begins,
                ends};
      });
      load<true>(product, column, width, part, coverage, [&](int32_t n) {
        const TileSlot& queries = chunk_.queries[slot.first_other + query_tile(n)];
        const int32_t head = first_head + n % heads;
        const int32_t row = query_tile(n) * kWideTile;
        return Prepared{chunk_.stored_at(queries, slot.tile, head) + (of_values ? 0 : 2 * kStoredPanel),
                        product.right.offset(s.batch, head, s.q_first_row + row), s.q_length - row};
      });
    }

    HEEDFUL_DEVICE void take_queries(const TileSlot& slot, int32_t head, int32_t slice) {
      if (slot.rows.empty()) return;
      const WideProduct& product = params_.d_q;
      const int column = slice * kHeadSlice;
      const Sequence& s = slot.sequence;
      const auto coverage = [&](int32_t tile) { return chunk_.coverage<Config>(s, head, slot.tile, tile); };
      const int32_t steps = 2 * count_stored(slot.others, coverage);
      shared_.work.send(work_use_, 0, [&](Work& work) {
        work = {kQueries,
                steps,
                slot.rows.size(),
                Config::kHeadDim - column,
                product.result.offset(s.batch, head, s.q_first_row + slot.rows.begin, column),
                0,
                true,
                true};
      });
      load<false>(product, column, kHeadSlice, slot.others, coverage, [&](int32_t tile) {
        const int32_t row = s.kv_start + tile * kWideTile;
        return Prepared{chunk_.stored_at(slot, tile, head) + 2 * kStoredPanel,
                        product.right.offset(s.batch, head / chunk_.group, s.kv_first_row + row),
                        s.kv_length - row};
      });
    }

    // A bit for each of the first 32 of `tiles`.
    template <class Coverage>
    HEEDFUL_DEVICE static uint32_t stored_among(Range tiles, Coverage coverage) {
      return ballot(lane() < tiles.size() && (coverage(tiles.begin + lane()) & kSomeVisible) != 0);
    }

    template <class Coverage>
    HEEDFUL_DEVICE static int32_t count_stored(Range tiles, Coverage coverage) {
      if constexpr (!kHasTables<Config>) return tiles.size();
      int32_t count = 0;
      for (; !tiles.empty(); tiles.begin += 32) count += count_bits(stored_among(tiles, coverage));
      return count;
    }

    // Each lane prepares one of the next 32 tiles, and then loads it.
    template <bool kOfKeys, class Coverage, class Prepare>
    HEEDFUL_DEVICE void load(const WideProduct& product, int column, int width, Range tiles,
                             Coverage coverage, Prepare prepare) {
      for (; !tiles.empty(); tiles.begin += 32) {
        const Prepared own = prepare(lesser(tiles.begin + lane(), tiles.end - 1));
        for (uint32_t left = stored_among(tiles, coverage); left != 0; left &= left - 1) {
          HEEDFUL_NO_UNROLL
          for (int half = 0; half < 2; ++half, use_.advance()) {
            Mbarrier& barrier = shared_.pipe.acquire(use_);
            if (lane() == lowest_bit(left)) load_step<kOfKeys>(product, column, width, own, half, barrier);
          }
        }
      }
    }

    template <bool kOfKeys>
    HEEDFUL_DEVICE void load_step(const WideProduct& product, int column, int width, const Prepared& tile,
                                  int half, Mbarrier& barrier) const {
      Stage& stage = shared_.stages[use_.stage()];
      mbarrier_arrive_expecting(barrier, (2 + width / kPanelColumns) * Panel::kBytes);
      HEEDFUL_UNROLL
      for (int side = 0; side < 2; ++side) {
        const int quarter = kOfKeys ? 2 * side + half : 2 * half + side;
        stage.left[side].load(params_.stored,
                              Rows::at(tile.stored + quarter * kStoredPanel / 2, 0, kStep, kStep), barrier);
      }
      const int64_t stride = product.right.row;
      const Rows rows = Rows::at(tile.right + half * kStep * stride, stride,
                                 clamped(tile.rows - half * kStep, 0, +kStep), kStep);
      for (int panel = 0; panel < width / kPanelColumns; ++panel)
        stage.right[panel].load(product.map, rows, barrier, Eviction::kNormal,
                                column + panel * kPanelColumns);
    }

    const Params& params_;
    const WideChunk& chunk_;
    Shared& shared_;
    const Range slots_;
    Cursor<Config::kStages> use_;
    Cursor<kDescribed> work_use_;
  };

  // The inverse of store_rows(), in fp32.
  template <int kCount>
  static HEEDFUL_DEVICE void load_sums(float (&d)[kCount], const View& sums, int64_t first, int rows,
                                       int columns) {
    HEEDFUL_UNROLL
    for (int i = 0; i < kCount; i += 2) {
      const float* row = static_cast<const float*>(sums.data) + first + lane_row(half_of(i)) * sums.row;
      Floats2 pair{};
      if (lane_row(half_of(i)) < rows && column_of(i) < columns)
        pair = *reinterpret_cast<const Floats2*>(row + lane_column() + column_of(i));
      d[i] = pair.value[0];
      d[i + 1] = pair.value[1];
    }
  }

  template <bool kTransposed, int kCount>
  static HEEDFUL_DEVICE void multiply_steps(float (&d)[kCount], int32_t steps, Shared& shared,
                                            Cursor<Config::kStages>& use, int side) {
    const auto issue = [&] {
      shared.pipe.wait(use);
      const Stage& stage = shared.stages[use.stage()];
      const uint32_t left = stage.left[side].descriptor();
      const uint32_t right = stage.right[0].descriptor();
      wgmma_fence();
      HEEDFUL_UNROLL
      for (int k = 0; k < kStep; k += 16) {
        wgmma<Config::kType, kTransposed, true>(
            d, advanced(left, kTransposed ? Panel::offset(k, 0) : Panel::offset(0, k)),
            advanced(right, Panel::offset(k, 0)), true);
      }
      wgmma_commit();
    };
    pin(d);
    issue();
    HEEDFUL_NO_UNROLL
    while (use.advance(), --steps > 0) {
      issue();
      wgmma_wait<1>();
      shared.pipe.release(use.previous());
    }
    finish<0>(d);
    shared.pipe.release(use.previous());
  }

  template <int kWidth, bool kOfKeys>
  static HEEDFUL_DEVICE void compute(const WideProduct& product, const Work& work, Shared& shared,
                                     Cursor<Config::kStages>& use, int warp) {
    const int first_row = kWarpRows * warp;
    float d[kWidth / 2];
    if (kOfKeys && !work.begins) {
      load_sums(d, product.sums, work.sums + first_row * product.sums.row, work.rows - first_row,
                work.columns);
    } else {
      clear(d);
    }
    const int32_t steps = uniform(work.steps);
    if (steps > 0) multiply_steps<kOfKeys>(d, steps, shared, use, warp / 4);

    if (kOfKeys && !work.ends) {
      store_rows<DType::kFloat32>(product.sums, work.sums + first_row * product.sums.row,
                                  work.rows - first_row, work.columns, d, {1, 1});
    } else {
      store_rows<kOfKeys ? Config::kKeyGradientType : Config::kGradientType>(
          product.result, work.result + first_row * product.result.row, work.rows - first_row, work.columns,
          d, {product.factor, product.factor});
    }
  }

  static HEEDFUL_DEVICE void consume(const Params& params, Shared& shared, int warp) {
    Cursor<Config::kStages> use;
    for (Cursor<kDescribed> work_use;; work_use.advance()) {
      const Work& work = shared.work.wait(work_use);
      const int32_t kind = uniform<int32_t>(work.kind);
      if (kind == kNoMoreWork) return;
      if (kind == kQueries) {
        compute<kHeadSlice, false>(params.d_q, work, shared, use, warp);
      } else if (kHeadSlice == kValueSlice || kind == kKeys) {
        compute<kHeadSlice, true>(kind == kKeys ? params.d_k : params.d_v, work, shared, use, warp);
      } else {
        compute<kValueSlice, true>(params.d_v, work, shared, use, warp);
      }
      shared.work.pipe.release(work_use);
    }
  }

  static HEEDFUL_DEVICE void run(const Params& params) {
    auto& shared = shared_memory<Shared>();
    if (thread_index() == 0) {
      shared.pipe.init(2 * kWarpgroup);
      shared.work.pipe.init(2 * kWarpgroup);
    }
    let_next_kernel_start();
    split_roles<2, Config::kHelperRegisters>(
        [&](int warp) {
          if (warp == 0) Producer(params, shared).run();
        },
        [&](int warp) { consume(params, shared, warp); });
  }
};

}  // namespace heedful::cuda::hopper
