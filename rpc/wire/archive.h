#pragma once

#include <filesystem>
#include <optional>
#include <ranges>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "rpc/wire/message.h"

namespace cleave {

// State on its way to another process of the same build. One function of a class both writes it and
// reads it back, so the two cannot drift apart. Tensors are not copied: they travel as values.
class Archive {
 public:
  Archive() = default;
  // To read what `pack` gave.
  explicit Archive(std::vector<Value> packed);

  [[nodiscard]] bool is_reading() const { return is_reading_; }
  [[nodiscard]] std::vector<Value> pack() &&;

  // Throws if it reads past the end.
  void operator()(auto&... fields) { (transfer(fields), ...); }

 private:
  void move_bytes(void* start, size_t count);
  size_t transfer_size(size_t size);

  void transfer(std::string& text);
  void transfer(std::filesystem::path& path);
  void transfer(google::protobuf::MessageLite& header);
  void transfer(Tensor& tensor);
  void transfer(Value& value) { (*this)(value.kind, value.data, value.index); }
  void transfer(Message& message) { (*this)(message.header, message.values, message.bfloat16); }

  template <typename T>
    requires std::is_arithmetic_v<T> || std::is_enum_v<T>
  void transfer(T& number) {
    move_bytes(&number, sizeof number);
  }
  template <typename T>
    requires requires(T& object, Archive& archive) { object.transfer(archive); }
  void transfer(T& object) {
    object.transfer(*this);
  }
  template <typename T>
    requires requires(T& object, Archive& archive) { transfer_fields(archive, object); }
  void transfer(T& object) {
    transfer_fields(*this, object);
  }
  template <typename T>
    requires requires { sizeof(std::tuple_size<T>); }
  void transfer(T& tuple) {
    std::apply([this](auto&... fields) { (*this)(fields...); }, tuple);
  }
  template <typename T>
  void transfer(std::optional<T>& optional) {
    if (transfer_size(optional ? 1 : 0) == 0) return optional.reset();
    if (!optional) optional = T{};
    transfer(*optional);
  }
  template <std::ranges::range T>
    requires requires(T& sequence) { sequence.resize(0); }
  void transfer(T& sequence) {
    sequence.resize(transfer_size(sequence.size()));
    for (auto& element : sequence) transfer(element);
  }
  template <typename T>
    requires requires { typename T::mapped_type; }
  void transfer(T& map) {
    std::vector<typename T::key_type> keys;
    keys.reserve(map.size());
    for (const auto& entry : map) keys.push_back(entry.first);
    transfer(keys);
    if (is_reading_) map.clear();
    for (const auto& key : keys) transfer(map[key]);
  }

  bool is_reading_ = false;
  std::string bytes_;
  std::vector<Value> tensors_;
  size_t next_byte_ = 0;
  size_t next_tensor_ = 0;
};

}  // namespace cleave
