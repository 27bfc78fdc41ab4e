#pragma once

#include <memory>
#include <string>

#include "framework/base/s3/bucket.h"
#include "framework/base/storage.h"

namespace cleave::s3 {

// Takes an object's bytes in any order, and sends each part as soon as it is full. `bytes` is its
// size, or 0 if that is not known.
std::unique_ptr<FileHandle> create_object(const Bucket& bucket, const std::string& key,
                                          int64_t bytes);

}  // namespace cleave::s3
