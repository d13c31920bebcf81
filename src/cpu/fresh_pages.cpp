#include "cpu/fresh_pages.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>

namespace heedful::cpu {
namespace {

// mincore would tell too, but hardened services are often forbidden to call it.
bool faults_on_write(volatile char* byte) {
  rusage before{}, after{};
  getrusage(RUSAGE_THREAD, &before);
  *byte = 0;
  getrusage(RUSAGE_THREAD, &after);
  return after.ru_minflt != before.ru_minflt;
}

}  // namespace

void map_fresh_pages(const Team& team, const View& view, const Extent& extent, int columns) {
  constexpr int64_t kPieceBytes = 1 << 20;
  // MADV_POPULATE_WRITE, which older headers lack. Before Linux 5.14 it only fails.
  constexpr int kPopulateWrite = 23;
  static const int64_t kPage = sysconf(_SC_PAGESIZE);
  if (!view.given()) return;
  const int64_t elements = extent.total_rows() * columns;
  const int64_t skipped = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(view.data) % kPage);
  const int64_t bytes = (elements * size_of(view.dtype) - skipped) / kPage * kPage;
  if (bytes < kPieceBytes) return;
  // What lies in a result's gaps is not ours.
  if (std::min({view.outer, view.inner, view.head, view.row, view.column}) < 0) return;
  if (view.offset({extent.outer - 1, extent.inner - 1}, extent.heads - 1, extent.rows - 1, columns - 1) !=
      elements - 1)
    return;
  team.for_each(ceil_div(bytes, kPieceBytes), [&](int, int64_t piece) {
    char* const first = static_cast<char*>(view.data) + skipped + piece * kPieceBytes;
    const int64_t size = lesser(kPieceBytes, bytes - piece * kPieceBytes);
    // Asking for pages that are there already is slow, and one fault may have brought a huge page.
    if (faults_on_write(first) && faults_on_write(first + size / 2)) madvise(first, size, kPopulateWrite);
  });
}

}  // namespace heedful::cpu
