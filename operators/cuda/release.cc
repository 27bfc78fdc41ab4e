#include "operators/cuda/release.h"

#include <unistd.h>

#include <cstdlib>
#include <mutex>
#include <tuple>

namespace cleave::cuda {
namespace {

struct Releases {
  std::mutex mutex;
  bool have_ended = false;
  pid_t process = getpid();  // a forked child has no use of CUDA
};

Releases& releases() {
  static auto* const all = new Releases;
  return *all;
}

}  // namespace

void release(const std::function<void()>& free) {
  if (getpid() != releases().process) return;
  const std::scoped_lock lock(releases().mutex);
  if (!releases().have_ended) free();
}

void end_releases_at_exit() {
  std::ignore = releases();
  std::ignore = std::atexit([] { release([] { releases().have_ended = true; }); });
}

}  // namespace cleave::cuda
