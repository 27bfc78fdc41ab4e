#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

namespace cleave {

// Bytes that become one array in host memory only when they are read: those on a GPU, or those
// still in a transport's buffers. Thread-safe.
class DeferredBytes {
 public:
  virtual ~DeferredBytes() = default;
  // The first call makes it, and may have to wait.
  virtual const std::byte* host_copy() = 0;
};

// A counted reference to 64-byte-aligned memory. Released memory goes to a pool, from which the
// next request of about that size takes it, so that a warm step allocates none.
class Buffer {
 public:
  class Cache;

  Buffer() = default;
  explicit Buffer(size_t bytes);
  // Someone else's memory, of any alignment, which `owner` keeps alive. It is never unique.
  static Buffer borrow(const std::byte* data, std::shared_ptr<const void> owner);
  // Its `data` is their host copy. It is never unique.
  explicit Buffer(std::shared_ptr<DeferredBytes> bytes);
  Buffer(const Buffer& other);
  Buffer(Buffer&& other) noexcept
      : header_(std::exchange(other.header_, nullptr)),
        data_(std::exchange(other.data_, nullptr)) {}
  Buffer& operator=(Buffer other) noexcept {
    std::swap(header_, other.header_);
    std::swap(data_, other.data_);
    return *this;
  }
  ~Buffer();

  explicit operator bool() const { return header_ != nullptr; }
  [[nodiscard]] std::byte* data() const { return data_ != nullptr ? data_ : host_copy(); }
  [[nodiscard]] size_t capacity() const;
  // True if no other reference exists, so that writing is safe.
  [[nodiscard]] bool unique() const;
  [[nodiscard]] bool has_other_references() const;
  // Null for plain memory.
  [[nodiscard]] DeferredBytes* deferred() const;

  // How often the pool has had to ask the system for memory.
  static int64_t system_allocations();

 private:
  static constexpr size_t kAlignment = 64;
  struct Header;
  struct Loan;
  class FreeLists;
  class Pool;

  [[nodiscard]] std::byte* host_copy() const;

  Header* header_ = nullptr;
  std::byte* data_ = nullptr;
};

// Keeps what one thread at a time releases for that thread's next requests, which then take no lock
// and get memory that is in its core's cache.
class Buffer::Cache {
 public:
  Cache();
  Cache(const Cache&) = delete;
  Cache& operator=(const Cache&) = delete;
  ~Cache();

  // The calling thread has the cache while this lives.
  class Use {
   public:
    explicit Use(Cache& cache);
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    ~Use();

   private:
    FreeLists* before_;
  };

 private:
  std::unique_ptr<FreeLists> free_;
};

}  // namespace cleave
