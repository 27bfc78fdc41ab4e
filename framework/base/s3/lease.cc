#include "framework/base/s3/lease.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cmath>
#include <condition_variable>
#include <mutex>
#include <random>
#include <thread>

#include "framework/base/log.h"
#include "framework/base/owning_process.h"

namespace cleave::s3 {
namespace {

using LeaseClock = std::chrono::steady_clock;

// A lease's key is the lock's, this, its seconds, its kind and a random name.
constexpr std::string_view kLeaseInfix = ".lease-";

}  // namespace

class Lease::Holder {
 public:
  Holder(Bucket bucket, std::string key, std::chrono::seconds term)
      : bucket_(std::move(bucket)), key_(std::move(key)), term_(term) {
    // A new content gives a new etag, by which others see that the holder lives.
    bucket_.put(key_, unique_suffix());
    renewer_ = std::jthread([this](const std::stop_token& stop) { keep_renewing(stop); });
  }
  Holder(const Holder&) = delete;
  Holder& operator=(const Holder&) = delete;

  ~Holder() {
    renewer_ = {};
    try {
      bucket_.in_haste().remove(key_);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it runs out.
    }
  }

  [[nodiscard]] bool has_lasted() const { return LeaseClock::now() < end_.load(); }

  OwningProcess process;

 private:
  void keep_renewing(const std::stop_token& stop) {
    const Bucket bucket = bucket_.until(stop);
    std::mutex mutex;
    std::condition_variable_any stopped;
    std::unique_lock lock(mutex);
    // The system clock, since ThreadSanitizer does not know the wait that the steady one takes.
    const auto next = [&] { return std::chrono::system_clock::now() + (term_ / 5); };
    while (!stopped.wait_until(lock, stop, next(), [&] { return stop.stop_requested(); })) {
      const LeaseClock::time_point start = LeaseClock::now();
      try {
        bucket.put(key_, unique_suffix());
        if (has_lasted()) end_ = start + term_;  // after a gap, another may have held the lock
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the holder's own calls will fail.
      }
    }
  }

  Bucket bucket_;
  std::string key_;
  std::chrono::milliseconds term_;
  std::atomic<LeaseClock::time_point> end_ = LeaseClock::now() + term_;
  std::jthread renewer_;
};

Lease::Lease(Bucket bucket, std::string key) : bucket_(std::move(bucket)), key_(std::move(key)) {}

Lease::~Lease() {
  if (holder_ && holder_->process.is_another()) std::ignore = holder_.release();
}

bool Lease::is_at_path() const { return !holder_ || holder_->has_lasted(); }

Fields Lease::rivals(File::Lock kind, const std::string& own) const {
  const std::string prefix = key_ + std::string(kLeaseInfix);
  Fields found;
  for (const Listing::Object& lease : bucket_.list(prefix).objects) {
    if (lease.key == own || !lease.key.starts_with(prefix)) continue;
    const std::string_view name = std::string_view(lease.key).substr(prefix.size());
    int seconds = 0;
    if (std::from_chars(name.begin(), name.end(), seconds).ec != std::errc()) continue;
    if (lease.age_seconds >= seconds + 1.0) {
      bucket_.remove(lease.key);
    } else if (kind == File::Lock::kExclusive || name.find("exclusive") != std::string::npos) {
      found[lease.key] = lease.etag;
    }
  }
  return found;
}

bool Lease::lock(File::Lock kind, double patience) {
  const LeaseClock::time_point start = LeaseClock::now();
  const auto waited = [&] {
    return std::chrono::duration<double>(LeaseClock::now() - start).count();
  };
  const auto seconds = static_cast<int64_t>(std::ceil(bucket_.settings().lease_seconds));
  bool has_warned = false;
  while (true) {
    const std::string own =
        fmt::format("{}{}{}-{}-{}", key_, kLeaseInfix, seconds,
                    kind == File::Lock::kShared ? "shared" : "exclusive", unique_suffix());
    // Of two that write and then look, at least one sees the other.
    std::unique_ptr<Holder> holder;
    try {
      holder = std::make_unique<Holder>(bucket_, own, std::chrono::seconds(seconds));
    } catch (const Denied&) {
      return true;
    }
    const Fields first = rivals(kind, own);
    if (first.empty()) {
      holder_ = std::move(holder);
      return true;
    }
    holder.reset();
    if (patience <= 0) return false;
    for (Fields now = first; !now.empty(); now = rivals(kind, own)) {
      const bool one_lives = !std::ranges::includes(first, now);
      // Only a store that tells no times lets a lease outlast its term like that.
      constexpr double kLongestWait = 3600;
      if (waited() >= patience + (one_lives ? 0 : kLongestWait)) return false;
      if (waited() > 2 && !std::exchange(has_warned, true)) {
        log_line(LogLevel::kInfo,
                 fmt::format("process {} waits for the lock on {}, whose holder may have died",
                             ::getpid(), bucket_.path_of(key_)));
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(50 + (std::random_device()() % 200)));
      check_interrupt_on_main_thread();
    }
  }
}

}  // namespace cleave::s3
