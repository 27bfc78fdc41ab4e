#include "operators/cuda/release.h"

#include <cstdlib>
#include <mutex>
#include <tuple>

#include "framework/base/owning_process.h"

namespace cleave::cuda {
namespace {

struct Releases {
  std::mutex mutex;
  bool have_ended = false;
  OwningProcess owner;  // a forked child has no use of CUDA
};

Releases& releases() {
  static auto* const all = new Releases;
  return *all;
}

}  // namespace

void release(const std::function<void()>& free) {
  if (releases().owner.is_another()) return;
  const std::scoped_lock lock(releases().mutex);
  if (!releases().have_ended) free();
}

void end_releases_at_exit() {
  std::ignore = releases();
  std::ignore = std::atexit([] { release([] { releases().have_ended = true; }); });
}

}  // namespace cleave::cuda
