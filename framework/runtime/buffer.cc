#include "framework/runtime/buffer.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <memory>
#include <mutex>
#include <new>

#include "framework/base/error.h"

namespace cleave {
namespace {

// They spare a large matrix, whose rows are read at random, most of its TLB misses.
void ask_for_huge_pages(void* memory, size_t bytes) {
  constexpr size_t kHugePage = size_t{2} << 20U;
  if (std::align(kHugePage, 2 * kHugePage, memory, bytes) == nullptr) return;
  ::madvise(memory, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
}

}  // namespace

struct Buffer::Header {
  std::atomic<int64_t> references = 1;
  size_t capacity = 0;  // 0 for a loan
  Header* next_free = nullptr;
  Pool* pool = nullptr;  // the GPU backend has another
};

struct Buffer::Loan : Header {
  std::shared_ptr<const void> owner;
  DeferredBytes* deferred = nullptr;  // the owner, if it is one
};

// One stack per size class: the buffer that was released last is the likeliest to be in cache.
class Buffer::FreeLists {
 public:
  static constexpr size_t kLargestKept = size_t{64} << 20U;

  explicit FreeLists(size_t most_bytes) : room_(most_bytes) {}

  // Four classes to each doubling waste under a quarter.
  static size_t round_up(size_t bytes) {
    if (bytes > kLargestKept) return bytes;
    const size_t step = std::max(kAlignment, std::bit_floor(bytes) / 4);
    return std::max(kAlignment, (bytes + step - 1) / step * step);
  }

  // Null if there is none.
  Header* take(size_t capacity) {
    if (capacity > kLargestKept) return nullptr;
    Header*& top = free_[size_class(capacity)];
    if (top == nullptr) return nullptr;
    room_ += capacity;
    top->references.store(1, std::memory_order_relaxed);
    return std::exchange(top, top->next_free);
  }

  bool keep(Header* header) {
    if (header->capacity > std::min(kLargestKept, room_)) return false;
    room_ -= header->capacity;
    header->next_free = std::exchange(free_[size_class(header->capacity)], header);
    return true;
  }

  void empty(auto release) {
    for (Header*& top : free_) {
      while (top != nullptr) release(take(top->capacity));
    }
  }

  static inline thread_local FreeLists* of_thread = nullptr;

 private:
  static size_t size_class(size_t capacity) {
    const size_t bits = std::bit_width(capacity);
    return (bits * 4) + ((capacity >> (bits - 3)) & 3U);
  }

  std::array<Header*, (std::bit_width(kLargestKept) + 1) * 4> free_{};
  size_t room_;
};

class Buffer::Pool {
 public:
  static Pool& instance() {
    // Never destroyed, because buffers may be released while the process exits.
    static Pool* const pool = [] {
      const auto unlock = [] { instance().mutex_.unlock(); };
      pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
      return new Pool;
    }();
    return *pool;
  }

  Header* take(size_t bytes) {
    const size_t capacity = FreeLists::round_up(bytes);
    if (FreeLists* own = FreeLists::of_thread) {
      if (Header* header = own->take(capacity)) return header;
    }
    if (const std::scoped_lock lock(mutex_); Header* header = free_.take(capacity)) return header;
    ++allocations;
    void* memory = operator new(capacity + kAlignment, std::align_val_t{kAlignment}, std::nothrow);
    if (memory == nullptr) fail("out of memory: could not allocate {} bytes", bytes);
    ask_for_huge_pages(memory, capacity);
    return new (memory) Header{.capacity = capacity, .pool = this};
  }

  void give_back(Header* header) {
    if (FreeLists* own = FreeLists::of_thread; own != nullptr && own->keep(header)) return;
    if (const std::scoped_lock lock(mutex_); free_.keep(header)) return;
    operator delete(header, std::align_val_t{kAlignment});
  }

  std::atomic<int64_t> allocations = 0;

 private:
  std::mutex mutex_;
  FreeLists free_{size_t{512} << 20U};
};

Buffer::Cache::Cache() : free_(std::make_unique<FreeLists>(size_t{8} << 20U)) {}

Buffer::Cache::~Cache() {
  free_->empty([](Header* header) { header->pool->give_back(header); });
}

Buffer::Cache::Use::Use(Cache& cache)
    : before_(std::exchange(FreeLists::of_thread, cache.free_.get())) {}

Buffer::Cache::Use::~Use() { FreeLists::of_thread = before_; }

Buffer::Buffer(size_t bytes)
    : header_(Pool::instance().take(bytes)),
      data_(reinterpret_cast<std::byte*>(header_) + kAlignment) {}

Buffer Buffer::borrow(const std::byte* data, std::shared_ptr<const void> owner) {
  Buffer buffer;
  buffer.header_ = new Loan{{}, std::move(owner)};
  buffer.data_ = const_cast<std::byte*>(data);
  return buffer;
}

Buffer::Buffer(std::shared_ptr<DeferredBytes> bytes) {
  DeferredBytes* own = bytes.get();
  header_ = new Loan{{}, std::move(bytes), own};
}

Buffer::Buffer(const Buffer& other) : header_(other.header_), data_(other.data_) {
  if (header_ != nullptr) header_->references.fetch_add(1, std::memory_order_relaxed);
}

Buffer::~Buffer() {
  if (header_ == nullptr) return;
  if (has_other_references() && header_->references.fetch_sub(1, std::memory_order_acq_rel) > 1)
    return;
  if (header_->capacity == 0) {
    delete static_cast<Loan*>(header_);
  } else {
    header_->pool->give_back(header_);
  }
}

size_t Buffer::capacity() const { return header_ == nullptr ? 0 : header_->capacity; }

bool Buffer::unique() const { return capacity() > 0 && !has_other_references(); }

bool Buffer::has_other_references() const {
  return header_ != nullptr && header_->references.load(std::memory_order_acquire) > 1;
}

DeferredBytes* Buffer::deferred() const {
  return header_ == nullptr || header_->capacity > 0 ? nullptr
                                                     : static_cast<Loan*>(header_)->deferred;
}

std::byte* Buffer::host_copy() const {
  DeferredBytes* bytes = deferred();
  return bytes == nullptr ? nullptr : const_cast<std::byte*>(bytes->host_copy());
}

int64_t Buffer::system_allocations() { return Pool::instance().allocations; }

}  // namespace cleave
