#include "framework/base/s3/object_writer.h"

#include <algorithm>
#include <deque>
#include <future>
#include <map>

namespace cleave::s3 {
namespace {

constexpr int64_t kLeastPartBytes = 8 << 20;
constexpr int64_t kMostParts = 10'000;  // that S3 allows
constexpr size_t kPartsUnderWay = 4;

class ObjectWriter final : public FileHandle {
 public:
  ObjectWriter(const Bucket& bucket, std::string key, int64_t bytes)
      : bucket_(bucket.until(stop_.get_token())),
        key_(std::move(key)),
        part_bytes_(std::max(kLeastPartBytes, (bytes / kMostParts) + 1)) {}
  ObjectWriter(const ObjectWriter&) = delete;
  ObjectWriter& operator=(const ObjectWriter&) = delete;

  ~ObjectWriter() override {
    stop_.request_stop();
    under_way_.clear();
    try {
      if (upload_) bucket_.in_haste().abort_upload(*upload_);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): see drop_unfinished_files.
    }
  }

  void write(int64_t offset, std::span<const std::byte> bytes) override {
    written_ += std::ssize(bytes);
    while (!bytes.empty()) {
      const int64_t number = offset / part_bytes_;
      const int64_t start = offset % part_bytes_;
      const int64_t count = std::min(std::ssize(bytes), part_bytes_ - start);
      Part& part = filling_[number];
      part.bytes.resize(std::max(std::ssize(part.bytes), start + count));
      std::copy_n(reinterpret_cast<const char*>(bytes.data()), count, &part.bytes[start]);
      bytes = bytes.subspan(count);
      offset += count;
      end_ = std::max(end_, offset);
      part.filled += count;
      if (part.filled == part_bytes_) send_part(number);
    }
  }

  void sync_and_close() override {
    if (written_ != end_) fail("{} was written with gaps or overlaps", bucket_.path_of(key_));
    if (!upload_) return bucket_.put(key_, filling_[0].bytes);
    if (!filling_.empty()) send_part(filling_.begin()->first);
    while (!under_way_.empty()) await_part();
    bucket_.finish_upload(*upload_, etags_, end_);
    upload_.reset();
  }

 private:
  struct Part {
    std::string bytes;
    int64_t filled = 0;
  };

  void send_part(int64_t number) {
    if (number >= kMostParts) fail("{} has more parts than a store takes", bucket_.path_of(key_));
    if (!upload_) upload_ = bucket_.start_upload(key_);
    if (under_way_.size() == kPartsUnderWay) await_part();
    etags_.resize(std::max<size_t>(etags_.size(), number + 1));
    auto send = [this, number, bytes = std::move(filling_.extract(number).mapped().bytes)] {
      return bucket_.put_part(*upload_, number + 1, bytes);
    };
    under_way_.emplace_back(number, std::async(std::launch::async, std::move(send)));
  }

  void await_part() {
    auto& [number, etag] = under_way_.front();
    while (etag.wait_for(std::chrono::milliseconds(50)) == std::future_status::timeout)
      check_interrupt_on_main_thread();
    etags_[number] = etag.get();
    under_way_.pop_front();
  }

  std::stop_source stop_;
  Bucket bucket_;
  std::string key_;
  int64_t part_bytes_;
  int64_t written_ = 0;
  int64_t end_ = 0;
  std::map<int64_t, Part> filling_;
  std::optional<Upload> upload_;
  std::deque<std::pair<int64_t, std::future<std::string>>> under_way_;
  std::vector<std::string> etags_;
};

}  // namespace

std::unique_ptr<FileHandle> create_object(const Bucket& bucket, const std::string& key,
                                          int64_t bytes) {
  return std::make_unique<ObjectWriter>(bucket, key, bytes);
}

}  // namespace cleave::s3
