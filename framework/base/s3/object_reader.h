#pragma once

#include <memory>
#include <string>

#include "framework/base/s3/bucket.h"
#include "framework/base/storage.h"

namespace cleave::s3 {

// Reads one version of an object, and fetches ahead of each run of consecutive reads. Null if there
// is no such object.
std::unique_ptr<FileHandle> open_object(const Bucket& bucket, const std::string& key);

}  // namespace cleave::s3
