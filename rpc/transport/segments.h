#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>

#include "rpc/transport/socket.h"

// Shared memory that carries one message's arrays at a time, in one direction. It has no name, so
// nothing is left behind, and it is sealed, so neither process can take it from under the other.
// They share no lock: if one is killed, the other's mappings stay as they are.
namespace cleave {

class Segment {
 public:
  // Throws unless it is sealed memory that can be mapped.
  explicit Segment(const Socket& memory);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  [[nodiscard]] std::span<std::byte> bytes() const;
  // The sender sets it, and the receiver clears it once it has no more use for the arrays.
  [[nodiscard]] std::atomic_ref<uint32_t> in_use() const;

 private:
  std::byte* start_ = nullptr;
  size_t size_ = 0;
};

// The segments that one end of a connection writes to. They have numbers from 1.
class SegmentPool {
 public:
  static constexpr size_t kMostSegments = 64;

  struct Taken {
    uint32_t number = 0;  // 0 if there is no room
    std::span<std::byte> bytes;
    Socket memory{-1};  // for the receiver, if the segment is new
  };

  // Marks it as in use.
  Taken take(size_t bytes);
  // Frees one that has not been needed for a while, and gives its number, or 0.
  uint32_t retire();

 private:
  using Clock = std::chrono::steady_clock;

  struct Entry {
    std::unique_ptr<Segment> segment;
    Clock::time_point taken_at;
  };

  std::map<uint32_t, Entry> entries_;
  uint32_t last_number_ = 0;
};

}  // namespace cleave
