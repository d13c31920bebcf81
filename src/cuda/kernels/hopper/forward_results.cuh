// How a warp's rows leave a forward kernel: as out and lse, or as a partial result of split-KV.
#pragma once

#include "cuda/kernels/hopper/forward_block.cuh"

namespace heedful::cuda::hopper {

template <class Config>
class RowWriter {
 public:
  using Block = ForwardBlock<Config>;
  using WorkUse = typename Block::WorkUse;

  HEEDFUL_DEVICE RowWriter(const ForwardParams& params, typename Block::Shared& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  template <int kCount>
  HEEDFUL_DEVICE void write(WorkUse use, const Softmax& softmax, const float (&out)[kCount]) const {
    float factors[2];
    write_totals(use, softmax, factors);
    write_columns(use, {0, Config::kValueDim}, out, factors);
  }

  // The two halves of that. The first gives the factors that normalise the output.
  HEEDFUL_DEVICE void write_totals(WorkUse use, const Softmax& softmax, float (&factors)[2]) const {
    const ForwardWorkTile& work = shared_.control.queue.at(use);
    if (!is_partial(work)) {
      write_lse(work, softmax, factors);
      return;
    }
    HEEDFUL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const PartialTotals totals{softmax.running_max(half), softmax.sum(half)};
      if (lane_column() == 0) params_.partials.totals[first_partial_row(work) + lane_row(half)] = totals;
      factors[half] = 1;
    }
  }

  template <int kCount>
  HEEDFUL_DEVICE void write_columns(WorkUse use, Range columns, const float (&out)[kCount],
                                    const float (&factors)[2]) const {
    const ForwardWorkTile& work = shared_.control.queue.at(use);
    const int count = columns.end - columns.begin;
    if (is_partial(work)) {
      store_rows<DType::kFloat32>({.data = params_.partials.outs, .row = Config::kValueDim},
                                  first_partial_row(work) * Config::kValueDim + columns.begin,
                                  rows_left(work), count, out, {1, 1});
    } else if constexpr (Config::kWritesTiles) {
      if (elect_one()) bulk_wait_read<0>();
      sync_warp();
      store_scaled<Config::kType>(shared_.out[warp_], 0, 0, out, factors);
    } else {
      const View& to = params_.results.out;
      store_rows<Config::kOutType>({.data = to.data, .row = tiling().row_stride(to)},
                                   first_out(work) + columns.begin, rows_left(work), count, out, factors);
    }
  }

  // Ends the work tile. Best some time after write(), so that the fence has nothing left to wait for.
  HEEDFUL_DEVICE void send(WorkUse use) const {
    if constexpr (Config::kWritesTiles) {
      const ForwardWorkTile& work = shared_.control.queue.at(use);
      const Rows rows = Rows::at(first_out(work), tiling().row_stride(params_.results.out),
                                 clamped(rows_left(work), 0, kWarpRows), kWarpRows);
      fence_shared_for_async();
      sync_warp();
      if (!is_partial(work) && elect_one()) {
        shared_.out[warp_].store(params_.out, rows);
        bulk_commit();
      }
    }
    shared_.control.queue.release(use);
  }

  // Before the block ends.
  HEEDFUL_DEVICE static void drain() {
    if (Config::kWritesTiles && elect_one()) bulk_wait<0>();
  }

 private:
  HEEDFUL_DEVICE static constexpr Tiling tiling() { return Block::Stream::tiling(); }

  HEEDFUL_DEVICE static bool is_partial(const WorkTile& work) {
    return Config::kSplitsKeys && uniform<int>(work.parts) > 1;
  }

  HEEDFUL_DEVICE WarpRows rows_of(const WorkTile& work) const { return tiling().warp_rows(work.tile, warp_); }

  HEEDFUL_DEVICE int rows_left(const ForwardWorkTile& work) const {
    return tiling().rows_left(work.ending.rows, rows_of(work));
  }

  HEEDFUL_DEVICE int64_t first_out(const ForwardWorkTile& work) const {
    const View& out = params_.results.out;
    return work.out + rows_of(work).head * out.head + rows_of(work).first_query * out.row;
  }

  HEEDFUL_DEVICE int64_t first_partial_row(const WorkTile& work) const {
    return int64_t{work.partial} * Config::kQueryTile + kWarpRows * warp_;
  }

  HEEDFUL_DEVICE void write_lse(const ForwardWorkTile& work, const Softmax& softmax,
                                float (&factors)[2]) const {
    const WarpRows rows = rows_of(work);
    const Results& to = params_.results;
    const View& sinks = params_.problem.sinks;
    const auto sink = [&](int half) {
      if (Config::kPackedHeads == 1 || !sinks.given()) return work.ending.sink;
      const int32_t head = work.head + rows.head + (Block::kHeadRows ? lane_row(half) : 0);
      return load_float(sinks.data, sinks.dtype, sinks.offset(work.sequence.batch, head));
    };
    const Softmax::Ending own{
        work.ending.lse + to.lse.offset({}, rows.head, rows.first_query),
        work.ending.lse_residual + to.lse_residual.offset({}, rows.head, rows.first_query), 0,
        rows_left(work)};
    softmax.finish(factors, own, {sink(0), sink(1)}, 0, Block::kHeadRows ? &View::head : &View::row, to,
                   params_.constants);
  }

  const ForwardParams& params_;
  typename Block::Shared& shared_;
  const int warp_;
};

}  // namespace heedful::cuda::hopper
