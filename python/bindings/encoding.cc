// Whole arrays as text and as bytes, where Python would take one element at a time.

#include <google/protobuf/io/coded_stream.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string_view.h>

#include <array>
#include <charconv>
#include <cmath>
#include <span>
#include <string>
#include <vector>

#include "framework/base/error.h"
#include "python/bindings/convert.h"

namespace cleave::python {
namespace {

// The fewest digits that give this float32 back, laid out as Python's repr lays out a float.
void append_decimal(float number, std::string& text) {
  if (std::isnan(number)) {
    text += "nan";
    return;
  }
  std::array<char, 32> room{};
  const auto shortest = [&](auto value, std::chars_format format) {
    return std::string_view(room.data(),
                            std::to_chars(room.begin(), room.end(), value, format).ptr);
  };
  const float size = std::abs(number);
  if (size >= 1e16F || (size < 1e-4F && size != 0)) {
    text += shortest(number, std::chars_format::scientific);
    return;
  }
  std::string_view digits;
  if (size < 0x1p24F) {
    digits = shortest(number, std::chars_format::fixed);
  } else {  // where the fixed format of a float would spell out the digits that say nothing
    digits = shortest(number, std::chars_format::scientific);
    double rounded = 0;
    std::from_chars(digits.begin(), digits.end(), rounded);
    digits = shortest(rounded, std::chars_format::fixed);
  }
  text += digits;
  if (digits.find('.') == std::string_view::npos) text += ".0";
}

nb::typed<nb::list, nb::str> decimal_rows(const HostArray<float, 2>& matrix,
                                          std::string_view separator) {
  nb::list rows;
  std::string text;
  for (size_t row = 0; row < matrix.shape(0); ++row) {
    text.clear();
    for (size_t column = 0; column < matrix.shape(1); ++column) {
      if (column > 0) text += separator;
      append_decimal(matrix(row, column), text);
    }
    rows.append(nb::str(text.data(), text.size()));
  }
  return rows;
}

nb::typed<nb::list, nb::str> split_text(const HostArray<uint8_t, 1>& bytes,
                                        const HostArray<int64_t, 1>& offsets) {
  const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  nb::list cells;
  for (size_t i = 1; i < offsets.size(); ++i) {
    const std::span<const char> cell = text.substr(offsets(i - 1), offsets(i) - offsets(i - 1));
    PyObject* decoded = PyUnicode_DecodeUTF8(cell.data(), std::ssize(cell), nullptr);
    if (decoded == nullptr) nb::raise_python_error();
    cells.append(nb::steal(decoded));
  }
  return cells;
}

nb::bytes tagged_varints(uint32_t tag, const HostArray<int64_t, 1>& numbers) {
  using Output = google::protobuf::io::CodedOutputStream;
  const size_t most_bytes = Output::VarintSize32(tag) + Output::VarintSize64(UINT64_MAX);
  std::vector<uint8_t> bytes(numbers.size() * most_bytes);
  uint8_t* end = bytes.data();
  for (const int64_t number : std::span(numbers.data(), numbers.size())) {
    end = Output::WriteVarint64ToArray(number, Output::WriteTagToArray(tag, end));
  }
  return nb::bytes(bytes.data(), end - bytes.data());
}

}  // namespace

void bind_encoding(nb::module_& module) {
  using nb::literals::operator""_a;
  module.def("decimal_rows", &decimal_rows, "matrix"_a, "separator"_a,
             "Each row's numbers, with the fewest digits that give the same float32.");
  module.def("split_text", &split_text, "utf8"_a, "offsets"_a,
             "The text between each offset and the next.");
  module.def("tagged_varints", &tagged_varints, "tag"_a, "numbers"_a,
             "Each number after the tag, in the wire format of Protocol Buffers.");
}

}  // namespace cleave::python
