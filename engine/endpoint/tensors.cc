#include "engine/endpoint/tensors.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace cleave::endpoint {
namespace {

using data::Cell;
using data::load;
using data::reject;
using data::shown;

struct Datatype {
  std::string_view name;
  size_t bytes;  // of an element, or of the length that precedes a text
  Cell (*read)(const char* place);
};

template <typename T>
constexpr Datatype number_type(std::string_view name) {
  return {name, sizeof(T), [](const char* place) {
            if constexpr (std::is_same_v<T, float>) {
              return Cell::of_float(load<T>(place));
            } else if constexpr (std::is_same_v<T, double>) {
              return Cell::of_double(load<T>(place));
            } else if constexpr (std::is_signed_v<T>) {
              return Cell::of_integer(load<T>(place));
            } else {
              return Cell::of_unsigned(load<T>(place));
            }
          }};
}

constexpr std::array kDatatypes{
    Datatype{"BYTES", sizeof(uint32_t), nullptr},
    Datatype{"BOOL", 1, [](const char* place) { return Cell::of_bool(*place != 0); }},
    number_type<float>("FP32"),
    number_type<double>("FP64"),
    number_type<int8_t>("INT8"),
    number_type<int16_t>("INT16"),
    number_type<int32_t>("INT32"),
    number_type<int64_t>("INT64"),
    number_type<uint8_t>("UINT8"),
    number_type<uint16_t>("UINT16"),
    number_type<uint32_t>("UINT32"),
    number_type<uint64_t>("UINT64"),
};

const Datatype& datatype_of(const InputTensor& tensor) {
  const auto* const found = std::ranges::find(kDatatypes, tensor.datatype, &Datatype::name);
  if (found != kDatatypes.end()) return *found;
  Names names;
  for (const Datatype& each : kDatatypes) names.emplace_back(each.name);
  reject("input {} has the datatype {}, and not one of {}", shown(tensor.name),
         shown(tensor.datatype), data::listed(names));
}

int64_t rows_in(const InputTensor& tensor) { return tensor.shape.empty() ? 1 : tensor.shape[0]; }

void check_shape(const InputTensor& tensor) {
  constexpr size_t kMostAxes = 8;
  if (tensor.shape.size() > kMostAxes) {
    reject("input {} has more than {} axes", shown(tensor.name), kMostAxes);
  }
  int64_t size = 1;
  bool is_sound = true;
  for (const int64_t length : tensor.shape)
    is_sound &= length >= 0 && !__builtin_mul_overflow(size, length, &size);
  if (!is_sound || size != std::ssize(tensor.elements)) {
    reject("input {} has the shape [{}], but {} elements", shown(tensor.name),
           fmt::join(tensor.shape, ", "), tensor.elements.size());
  }
}

Cell cell_in_row(const InputTensor& tensor, int64_t row) {
  if (std::ssize(tensor.elements) == rows_in(tensor)) return tensor.elements[row];
  const size_t width = tensor.elements.size() / rows_in(tensor);
  return Cell::of_entries(Cell::kList, std::span(tensor.elements).subspan(row * width, width));
}

}  // namespace

void InputTensor::check_kind() const {
  if (!data::is_utf8(name)) reject("the name of input {} is not UTF-8", shown(name));
  datatype_of(*this);
}

void InputTensor::read_binary(std::string_view bytes, int64_t earlier,
                              const RequestLimits& limits) {
  const Datatype& type = datatype_of(*this);
  const auto take = [&](size_t count) {
    if (count > bytes.size()) reject("input {} ends within an element", shown(name));
    return std::exchange(bytes, bytes.substr(count)).substr(0, count);
  };
  if (type.read != nullptr) {
    limits.check_elements(earlier + static_cast<int64_t>(bytes.size() / type.bytes));
    elements.reserve(bytes.size() / type.bytes);
  }
  while (!bytes.empty()) {
    if (type.read == nullptr) limits.check_elements(earlier + std::ssize(elements) + 1);
    const std::string_view next = take(type.bytes);
    const char* place = std::to_address(next.begin());
    elements.push_back(type.read != nullptr ? type.read(place)
                                            : Cell::of_bytes(take(load<uint32_t>(place))));
  }
}

Feed batch_of_tensors(const std::vector<InputTensor>& tensors, data::RawRows& raw,
                      const RequestLimits& limits) {
  if (tensors.empty()) reject("the request has no inputs; give one for each column");
  const InputTensor* sets_rows = tensors.data();
  for (const InputTensor& tensor : tensors) {
    check_shape(tensor);
    if (rows_in(*sets_rows) == 1) sets_rows = &tensor;
    if (rows_in(tensor) != 1 && rows_in(tensor) != rows_in(*sets_rows)) {
      reject("input {} has {} rows, and input {} has {}", shown(sets_rows->name),
             rows_in(*sets_rows), shown(tensor.name), rows_in(tensor));
    }
  }
  const int64_t rows = rows_in(*sets_rows);
  limits.check_rows(rows);
  raw.reserve(rows);

  std::vector<std::pair<int, const InputTensor*>> own;
  std::vector<bool> is_taken;
  for (const InputTensor& tensor : tensors) {
    const int place = raw.place_of(tensor.name);
    if (place < 0) continue;
    if (place >= std::ssize(is_taken)) is_taken.resize(place + 1);
    if (is_taken[place]) reject("the column {} has two inputs", shown(tensor.name));
    is_taken[place] = true;
    if (rows_in(tensor) == 1) {
      raw.set(place, cell_in_row(tensor, 0));
    } else {
      own.emplace_back(place, &tensor);
    }
  }
  raw.end_shared();
  for (int64_t row = 0; row < rows; ++row) {
    for (const auto& [place, tensor] : own) raw.set(place, cell_in_row(*tensor, row));
    raw.end_row();
  }
  return limits.batch_within(raw);
}

}  // namespace cleave::endpoint
