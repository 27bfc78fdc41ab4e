#pragma once

#include <memory>
#include <string>

#include "framework/base/s3/bucket.h"
#include "framework/base/storage.h"

namespace cleave::s3 {

// A lock in a store. Each holder keeps writing an object of its own, whose name starts with the
// lock's. One that has not been written for its number of seconds belongs to a process that died.
class Lease : public FileHandle {
 public:
  // The lock on a folder has a key that is empty or ends with '/'.
  Lease(Bucket bucket, std::string key);
  ~Lease() override;

  bool lock(File::Lock kind, double patience) override;
  [[nodiscard]] bool is_locked() const override { return holder_ != nullptr; }
  [[nodiscard]] bool is_at_path() const override;

 private:
  class Holder;

  // The etags of the leases in the way, by their keys.
  [[nodiscard]] Fields rivals(File::Lock kind, const std::string& own) const;

  Bucket bucket_;
  std::string key_;
  std::unique_ptr<Holder> holder_;
};

}  // namespace cleave::s3
