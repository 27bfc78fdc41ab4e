#include "rpc/wire/archive.h"

#include <cstring>

#include "framework/base/error.h"

namespace cleave {

Archive::Archive(std::vector<Value> packed) : is_reading_(true), tensors_(std::move(packed)) {
  if (tensors_.empty()) fail("an archive is empty");
  bytes_ = tensors_.back().data.as_bytes_view();
  tensors_.pop_back();
}

std::vector<Value> Archive::pack() && {
  tensors_.emplace_back(Tensor::of_bytes(bytes_));
  return std::move(tensors_);
}

void Archive::move_bytes(void* start, size_t count) {
  if (!is_reading_) {
    bytes_.append(static_cast<const char*>(start), count);
    return;
  }
  if (count > bytes_.size() - next_byte_) fail("an archive ends too soon");
  std::memcpy(start, bytes_.data() + next_byte_, count);
  next_byte_ += count;
}

size_t Archive::transfer_size(size_t size) {
  transfer(size);
  // Each element takes a byte or more.
  if (is_reading_ && size > bytes_.size() - next_byte_) fail("an archive ends too soon");
  return size;
}

void Archive::transfer(std::string& text) {
  text.resize(transfer_size(text.size()));
  move_bytes(text.data(), text.size());
}

void Archive::transfer(std::filesystem::path& path) {
  std::string text = path.native();
  transfer(text);
  if (is_reading_) path = text;
}

void Archive::transfer(google::protobuf::MessageLite& header) {
  std::string text = is_reading_ ? "" : header.SerializeAsString();
  transfer(text);
  if (is_reading_ && !header.ParseFromString(text)) fail("an archive has a malformed header");
}

void Archive::transfer(Tensor& tensor) {
  uint8_t count = tensor.defined() ? 1 : 0;
  transfer(count);
  if (count == 0) {
    tensor = {};
  } else if (!is_reading_) {
    tensors_.emplace_back(tensor);
  } else if (next_tensor_ < tensors_.size()) {
    tensor = std::move(tensors_[next_tensor_++].data);
  } else {
    fail("an archive lacks a tensor");
  }
}

}  // namespace cleave
