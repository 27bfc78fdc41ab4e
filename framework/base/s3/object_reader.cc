#include "framework/base/s3/object_reader.h"

#include <algorithm>
#include <future>
#include <list>
#include <mutex>

#include "framework/base/owning_process.h"
#include "framework/base/s3/lease.h"

namespace cleave::s3 {
namespace {

// Opening fetches the head, which is all of a small file and all that most looks at a large one
// need.
constexpr int64_t kHeadBytes = 128 << 10;
constexpr int64_t kBlockBytes = 2 << 20;
constexpr int64_t kBlocksAhead = 3;
// A table's ids, rows and slots are read side by side, and each takes a few.
constexpr size_t kMostBlocks = 32;

// The bytes after the head.
class Blocks {
 public:
  using Bytes = std::shared_future<std::string>;

  Blocks(const Bucket& bucket, std::string key, const Range& head)
      : bucket_(bucket.until(stop_.get_token())), key_(std::move(key)), head_(&head) {}
  Blocks(const Blocks&) = delete;
  Blocks& operator=(const Blocks&) = delete;
  ~Blocks() { stop_.request_stop(); }

  // The result is ready, and holds no error.
  Bytes get(int64_t number) {
    Bytes bytes = find(number);
    while (bytes.wait_for(std::chrono::milliseconds(50)) == std::future_status::timeout)
      check_interrupt_on_main_thread();
    try {
      bytes.get();
      return bytes;
    } catch (...) {
      const std::scoped_lock lock(mutex_);
      recent_.remove_if([&](const Block& block) { return block.number == number; });
      throw;
    }
  }

  OwningProcess process;

 private:
  struct Block {
    int64_t number;
    Bytes bytes;
  };

  Bytes find(int64_t number) {
    std::list<Block> spent;  // their threads are waited for after the lock has gone
    const std::scoped_lock lock(mutex_);
    Bytes bytes = use(number, std::launch::deferred);
    if (const auto before = place_of(number - 1); before != recent_.end()) {
      spent.splice(spent.end(), recent_, before);
      for (int64_t next = number + 1; next <= number + kBlocksAhead; ++next) {
        if (start_of(next) < head_->object_bytes) use(next, std::launch::async);
      }
    }
    while (recent_.size() > kMostBlocks) spent.splice(spent.end(), recent_, recent_.begin());
    return bytes;
  }

  Bytes use(int64_t number, std::launch how) {
    if (const auto at = place_of(number); at != recent_.end()) {
      recent_.splice(recent_.end(), recent_, at);
    } else {
      recent_.push_back({number, std::async(how, [this, number] { return fetch(number); })});
    }
    return recent_.back().bytes;
  }

  [[nodiscard]] std::string fetch(int64_t number) const {
    std::optional<Range> range = bucket_.get(key_, start_of(number), kBlockBytes, head_->etag);
    if (!range || range->object_bytes != head_->object_bytes)
      fail("{} was removed or replaced while it was being read", bucket_.path_of(key_));
    return std::move(range->bytes);
  }

  std::list<Block>::iterator place_of(int64_t number) {
    return std::ranges::find(recent_, number, &Block::number);
  }
  static int64_t start_of(int64_t number) { return kHeadBytes + (number * kBlockBytes); }

  std::stop_source stop_;
  Bucket bucket_;
  std::string key_;
  const Range* head_;
  std::mutex mutex_;
  std::list<Block> recent_;  // the latest last
};

class ObjectReader final : public Lease {
 public:
  ObjectReader(const Bucket& bucket, const std::string& key, Range head)
      : Lease(bucket, key),
        path_(bucket.path_of(key)),
        head_(std::move(head)),
        blocks_(std::make_unique<Blocks>(bucket, key, head_)) {}

  ~ObjectReader() override {
    if (blocks_->process.is_another()) std::ignore = blocks_.release();
  }

  [[nodiscard]] int64_t size() const override { return head_.object_bytes; }
  [[nodiscard]] std::string version() const override { return head_.etag; }

  void read(int64_t offset, std::span<std::byte> bytes) const override {
    if (!bytes.empty() && offset + std::ssize(bytes) > size()) fail("{} is cut short", path_);
    const auto take = [&](const std::string& from, int64_t start) {
      const size_t count = from.copy(reinterpret_cast<char*>(bytes.data()), bytes.size(), start);
      bytes = bytes.subspan(count);
      offset += static_cast<int64_t>(count);
    };
    if (!bytes.empty() && offset < kHeadBytes) take(head_.bytes, offset);
    while (!bytes.empty()) {
      blocks_->process.check_is_this("open object");
      const int64_t after_head = offset - kHeadBytes;
      take(blocks_->get(after_head / kBlockBytes).get(), after_head % kBlockBytes);
    }
  }

 private:
  std::string path_;
  Range head_;
  std::unique_ptr<Blocks> blocks_;
};

}  // namespace

std::unique_ptr<FileHandle> open_object(const Bucket& bucket, const std::string& key) {
  std::optional<Range> head = bucket.get(key, 0, kHeadBytes);
  return head ? std::make_unique<ObjectReader>(bucket, key, std::move(*head)) : nullptr;
}

}  // namespace cleave::s3
