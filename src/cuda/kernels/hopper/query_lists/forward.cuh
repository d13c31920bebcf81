// The forward pass of one chunk. A step's rows meet one key tile only, so it is a whole attention: each of
// three warpgroups takes every third, and the others' products run beside its softmax.
#pragma once

#include "cuda/kernels/hopper/query_lists/stream.cuh"
#include "cuda/kernels/scores/softmax.cuh"

namespace heedful::cuda::hopper::query_lists {

template <class Config>
struct Forward {
  using Params = ChunkParams;
  static constexpr int kConsumers = 3;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroup;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kScoreCount = Config::kKeyTile / 2;
  static constexpr DType kType = Config::kType;
  using Stream = PairStream<Config, kConsumers, 1>;

  struct Shared {
    typename Stream::Tiles tiles;
    Stream stream;
  };
  static_assert(sizeof(Shared) <= kSharedBytes, "use fewer stages");

  static HEEDFUL_DEVICE void mask(float (&scores)[kScoreCount], const Entry (&entries)[2]) {
    const auto whole = [](Entry entry) { return entry.end - entry.begin == Config::kKeyTile; };
    if (!any_lane(!whole(entries[0]) || !whole(entries[1]))) return;
    HEEDFUL_UNROLL
    for (int i = 0; i < kScoreCount; ++i) {
      const Entry& entry = entries[half_of(i)];
      if (column_of(i) < entry.begin - lane_column() || column_of(i) >= entry.end - lane_column())
        scores[i] = -infinity();
    }
  }

  static HEEDFUL_DEVICE void hide_keys(float (&scores)[kScoreCount], const Stream& stream,
                                       uint32_t key_stage) {
    if (!any_lane(stream.hidden_keys(key_stage, lane() % (Config::kKeyTile / 16)) != 0)) return;
    HEEDFUL_UNROLL
    for (int i = 0; i < kScoreCount; ++i) {
      const uint32_t hidden = stream.hidden_keys(key_stage, column_of(i) / 16) >> lane_column();
      if ((hidden >> column_of(i) % 16 & 1) != 0) scores[i] = -infinity();
    }
  }

  static HEEDFUL_DEVICE void take_step(const Params& params, Shared& shared, int first_row, int32_t step,
                                       uint32_t key_stage) {
    Stream& stream = shared.stream;
    const uint32_t stage = Stream::stage_of(step);
    const int rows[2] = {first_row + lane_row(0), first_row + lane_row(1)};
    stream.await_step(step);
    const Entry entries[2] = {stream.entry(stage, rows[0] / Config::kBundleRows),
                              stream.entry(stage, rows[1] / Config::kBundleRows)};
    float scores[kScoreCount];
    multiply_rows<kType>(scores, shared.tiles.q[stage], 0, shared.tiles.k[key_stage]);
    finish<0>(scores);
    stream.release_step(step);

    mask(scores, entries);
    if constexpr (Config::kKeyMask) hide_keys(scores, stream, key_stage);
    Softmax softmax;
    softmax.absorb<true>(scores, params.constants.unit, 0);
    uint32_t weights[kScoreCount / 8][4];
    pack_operands<kType>(weights, scores);
    float out[Stream::ValueTile::kColumns / 2];
    multiply<kType>(out, weights, shared.tiles.v[key_stage], false);

    float factors[2];
    HEEDFUL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const PartialTotals totals{softmax.running_max(half), softmax.sum(half)};
      factors[half] = totals.sum == 0 ? 0 : fast_reciprocal(totals.sum);
      const int64_t pair = entries[half].pair - params.partial.first_pair;
      if (pair >= 0 && lane_column() == 0)
        params.partial.totals[pair * Config::kBundleRows + rows[half] % Config::kBundleRows] = totals;
    }
    finish<0>(out, weights);
    HEEDFUL_UNROLL
    for (int half = 0; half < 2; ++half) {
      Stream::template store_row<Config::kValueDim>(params.partial, entries[half].pair, rows[half], half, 0,
                                                    out, factors[half]);
    }
  }

  static HEEDFUL_DEVICE void run(const Params& params) {
    auto& shared = shared_memory<Shared>();
    Stream& stream = shared.stream;
    if (thread_index() == 0) {
      prefetch_tensor_maps(params.q, params.k, params.v);
      stream.init();
      wait_for_previous_kernel();
      stream.take_share(params, block_index());
    }
    split_roles<kConsumers, 56>(
        [&](int warp) {
          let_next_kernel_start();
          stream.produce(params, shared.tiles, warp, [&](int32_t step) {
            stream.load_step(params, shared.tiles, step, 0, [](uint32_t) {}, [](uint32_t, const auto&) {});
          });
        },
        [&](int warp) {
          int32_t step = warp / 4;
          stream.for_each_run([&](const Run&, int32_t end, Cursor<Config::kKeyStages> use) {
            for (; step < end; step += kConsumers)
              take_step(params, shared, warp % 4 * 16, step, use.stage());
            stream.release_keys(use);
          });
        });
  }
};

}  // namespace heedful::cuda::hopper::query_lists
