#pragma once

#include <cstdint>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "framework/base/error.h"
#include "framework/base/s3/http.h"

namespace cleave::s3 {

// The keys do not allow it.
class Denied : public Error {
 public:
  using Error::Error;
};

// Some bytes of an object.
struct Range {
  std::string bytes;
  int64_t object_bytes = 0;
  std::string etag;
};

struct Listing {
  struct Object {
    std::string key;
    std::string etag;
    double age_seconds = 0;  // by the store's clock, which counts whole seconds
  };
  std::vector<Object> objects;
  std::vector<std::string> folders;  // each ends with '/'
};

struct Upload {
  std::string key;
  std::string id;
};

// S3's calls on one bucket. Each is repeated while its failure may pass, up to the settings'
// patience, and then throws. Threads can share one.
class Bucket {
 public:
  explicit Bucket(std::string name) : name_(std::move(name)) {}

  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] std::string path_of(const std::string& key) const;
  // One whose calls throw once a stop is requested.
  [[nodiscard]] Bucket until(std::stop_token stop) const;
  // One whose calls give up soon, for what need not succeed.
  [[nodiscard]] Bucket in_haste() const;

  // Up to `count` bytes. Nothing if there is no such object, or none with a given etag.
  [[nodiscard]] std::optional<Range> get(const std::string& key, int64_t offset, int64_t count,
                                         const std::string& etag = {}) const;
  void put(const std::string& key, std::string_view bytes) const;
  // False unless the object has this etag, or with an empty one, unless there is no object.
  [[nodiscard]] bool put_if(const std::string& key, std::string_view bytes,
                            const std::string& etag) const;
  void remove(const std::string& key) const;
  // What starts with the prefix, down to the next '/'.
  [[nodiscard]] Listing list(const std::string& prefix) const;
  [[nodiscard]] bool has_any(const std::string& prefix) const;

  [[nodiscard]] Upload start_upload(const std::string& key) const;
  // Parts count from 1. Returns the part's etag.
  [[nodiscard]] std::string put_part(const Upload& upload, int64_t number,
                                     std::string_view bytes) const;
  void finish_upload(const Upload& upload, const std::vector<std::string>& etags,
                     int64_t bytes) const;
  void abort_upload(const Upload& upload) const;
  [[nodiscard]] std::vector<Upload> uploads(const std::string& prefix) const;

 private:
  // Returns a success, or an error with one of the `expected` statuses.
  Reply send(const Request& request, std::string_view action,
             std::initializer_list<int> expected = {}) const;
  [[nodiscard]] std::string subject_of(const Request& request) const;

  std::string name_;
  Settings settings_;
  std::stop_token stop_;
  bool is_interruptible_ = true;
};

// Lets Ctrl-C end a wait. Other threads go on, since they may be making a job's last save, unless
// their InterruptOnStop ends it.
void check_interrupt_on_main_thread();

}  // namespace cleave::s3
