#include "framework/tables/disk.h"

#include <absl/cleanup/cleanup.h>
#include <fcntl.h>
#include <libaio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <system_error>

#include "framework/base/error.h"
#include "framework/base/file.h"

namespace cleave {
namespace {

// Linux's older asynchronous calls are as quick here as io_uring, which containers often forbid.
constexpr int kUnderWay = 256;
constexpr int kSubmittedAtOnce = 64;

}  // namespace

Disk::Disk(std::filesystem::path folder) : folder_(std::move(folder)) {
  make_folder(folder_);
  std::string path = folder_ / "cleave-spill-XXXXXX";
  descriptor_ = ::mkostemp(path.data(), O_CLOEXEC);
  if (descriptor_ < 0) fail_to("make a file in", errno);
  ::unlink(path.c_str());
  io_context* context = nullptr;
  const bool is_direct = ::fcntl(descriptor_, F_SETFL, O_DIRECT) == 0;
  if (const int error = is_direct ? -io_setup(kUnderWay, &context) : errno; error != 0) {
    ::close(descriptor_);
    fail_to("use direct I/O in", error);
  }
  idle_contexts_.push_back(context);
}

Disk::~Disk() {
  for (io_context* context : idle_contexts_) io_destroy(context);
  ::close(descriptor_);
}

// The system has a limit on them, at which threads take turns.
io_context* Disk::take_context() {
  std::unique_lock lock(mutex_);
  if (io_context* made = nullptr; idle_contexts_.empty() && io_setup(kUnderWay, &made) == 0)
    return made;
  has_idle_context_.wait(lock, [&] { return !idle_contexts_.empty(); });
  io_context* context = idle_contexts_.back();
  idle_contexts_.pop_back();
  return context;
}

void Disk::fail_to(const char* action, int error) const {
  fail("cannot {} the spill folder {}: {}", action, folder_.string(),
       std::generic_category().message(error));
}

std::shared_ptr<std::byte> Disk::borrow(size_t bytes) {
  constexpr size_t kUsualBytes = size_t{1} << 20U;
  bytes = std::max(bytes, kUsualBytes);
  const std::scoped_lock lock(mutex_);
  auto idle = idle_memory_.find(bytes);
  if (idle == idle_memory_.end())
    idle = idle_memory_.emplace(bytes, Pages(bytes, PageSize::kSmall));
  auto* const start = idle->second.as<std::byte>();
  return {start, [this, node = idle_memory_.extract(idle)](std::byte*) mutable {
            const std::scoped_lock again(mutex_);
            idle_memory_.insert(std::move(node));
          }};
}

// A write that made the file longer would not be asynchronous.
int64_t Disk::allocate(size_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (std::vector<int64_t>& free = released_[bytes]; !free.empty()) {
    const int64_t offset = free.back();
    free.pop_back();
    return offset;
  }
  const auto size = static_cast<int64_t>(bytes);
  if (const int error = ::posix_fallocate(descriptor_, end_, size)) fail_to("write to", error);
  return std::exchange(end_, end_ + size);
}

void Disk::release(int64_t offset, size_t bytes) {
  const std::scoped_lock lock(mutex_);
  released_[bytes].push_back(offset);
}

void Disk::move(std::span<const Transfer> transfers, bool writes) {
  std::vector<iocb> blocks(transfers.size());
  std::vector<iocb*> queue(transfers.size());
  for (size_t i = 0; const auto& [offset, bytes] : transfers) {
    queue[i] = &blocks[i];
    (writes ? io_prep_pwrite : io_prep_pread)(queue[i++], descriptor_, bytes.data(), bytes.size(),
                                              offset);
  }
  io_context* const context = take_context();
  const absl::Cleanup give_back = [&] {
    const std::scoped_lock lock(mutex_);
    idle_contexts_.push_back(context);
    has_idle_context_.notify_one();
  };
  std::array<io_event, kUnderWay> events;  // NOLINT(*-member-init)
  int error = 0;
  int under_way = 0;
  // After an error it still waits for the rest, which use the caller's memory.
  for (std::span<iocb*> left = queue; under_way > 0 || (error == 0 && !left.empty());) {
    if (error == 0 && !left.empty() && under_way + kSubmittedAtOnce <= kUnderWay) {
      const int taken =
          io_submit(context, std::min<int64_t>(std::ssize(left), kSubmittedAtOnce), left.data());
      error = std::max(-taken, 0);
      under_way += std::max(taken, 0);
      left = left.subspan(std::max(taken, 0));
      continue;
    }
    const int done = io_getevents(context, std::min(under_way, kSubmittedAtOnce), kUnderWay,
                                  events.data(), nullptr);
    if (done < 0 && done != -EINTR) fail_to("wait for", -done);
    for (int i = 0; i < done; ++i, --under_way) {
      const auto result = static_cast<int>(events[i].res);
      if (events[i].res != events[i].obj->u.c.nbytes) error = result < 0 ? -result : EIO;
    }
  }
  if (error != 0) fail_to(writes ? "write to" : "read from", error);
}

}  // namespace cleave
