#include "formats/arrow.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <unordered_map>

#include "formats/moment.h"

namespace cleave::data {

// An array, as one column sees it: of a struct, it has only the child that leads to that column.
struct ArrowCells::Array {
  // Reads `count` cells from the array's own place `first` on, to every `stride`th of `cells`.
  using Read = void (*)(const Array&, int64_t first, int64_t count, Cell* cells, size_t stride,
                        Arena&);

  const ArrowArray* data = nullptr;
  Read read = nullptr;
  // Of a dictionary; see ArrowCells::look_up.
  void (*look_up)(const Array&, int64_t first, std::span<const int64_t>,
                  std::span<int64_t>) = nullptr;
  int64_t size = 0;   // of a value in bytes or entries, or the ticks of a second
  int64_t scale = 0;  // of a decimal
  std::vector<Array> children;
  std::string_view name;

  template <typename T>
  [[nodiscard]] T value(int buffer, int64_t place) const {
    T result;  // Arrow only recommends alignment
    std::memcpy(&result, bytes(buffer) + (place * sizeof(T)), sizeof(T));
    return result;
  }
  [[nodiscard]] const char* bytes(int buffer) const {
    return static_cast<const char*>(data->buffers[buffer]);
  }
  [[nodiscard]] bool bit(int buffer, int64_t place) const {
    return ((value<uint8_t>(buffer, place >> 3) >> (place & 7)) & 1) != 0;
  }
  [[nodiscard]] bool has_nulls() const {
    return data->null_count != 0 && data->n_buffers > 0 && data->buffers[0] != nullptr;
  }
  [[nodiscard]] Cell cell(int64_t place, Arena& arena) const {
    Cell result;
    read(*this, place, 1, &result, 1, arena);
    return result;
  }
};

namespace {

using Array = ArrowCells::Array;
// The cell at a place in the buffers, which is not null.
using Get = Cell (*)(const Array&, int64_t place, Arena&);

// What lies in the place of a null number can be read, but not what lies in that of an offset.
template <Get kGet, bool kIsNumber = false>
void read_with(const Array& array, int64_t first, int64_t count, Cell* cells, size_t stride,
               Arena& arena) {
  const bool has_nulls = array.has_nulls();
  first += array.data->offset;
  for (int64_t place = first; place < first + count; ++place, cells += stride) {
    const bool is_present = !has_nulls || array.bit(0, place);
    *cells = kIsNumber || is_present ? kGet(array, place, arena).or_missing(is_present) : Cell();
  }
}

Cell get_null(const Array& /*array*/, int64_t /*place*/, Arena& /*arena*/) { return {}; }
Cell get_unknown(const Array& /*array*/, int64_t /*place*/, Arena& /*arena*/) {
  return Cell::unknown();
}
Cell get_bool(const Array& array, int64_t place, Arena& /*arena*/) {
  return Cell::of_bool(array.bit(1, place));
}

template <typename T>
Cell get_number(const Array& array, int64_t place, Arena& /*arena*/) {
  const T value = array.value<T>(1, place);
  if constexpr (std::is_same_v<T, float>) {
    return Cell::of_float(value);
  } else if constexpr (std::is_same_v<T, double>) {
    return Cell::of_double(value);
  } else if constexpr (std::is_same_v<T, uint64_t>) {
    return Cell::of_unsigned(value);
  } else {
    return Cell::of_integer(value);
  }
}

Cell get_half(const Array& array, int64_t place, Arena& /*arena*/) {
  const int bits = array.value<uint16_t>(1, place);
  const int exponent = (bits >> 10) & 31;
  const int fraction = bits & 1023;
  const float size = exponent == 0 ? std::ldexp(static_cast<float>(fraction), -24)
                     : exponent < 31
                         ? std::ldexp(static_cast<float>(1024 + fraction), exponent - 25)
                     : fraction == 0 ? INFINITY
                                     : NAN;
  return Cell::of_float(bits >> 15 != 0 ? -size : size);
}

template <bool kIsText>
Cell bytes_as(std::string_view bytes) {
  return kIsText ? Cell::of_text(trim(bytes)) : Cell::of_bytes(bytes);
}

template <typename Offset, bool kIsText>
Cell get_bytes(const Array& array, int64_t place, Arena& /*arena*/) {
  const auto start = array.value<Offset>(1, place);
  const auto size = static_cast<size_t>(array.value<Offset>(1, place + 1) - start);
  return bytes_as<kIsText>({array.bytes(2) + start, size});
}

// Sixteen bytes: the length, and then either the bytes or where they are.
template <bool kIsText>
Cell get_view(const Array& array, int64_t place, Arena& /*arena*/) {
  const auto word = [&](int number) { return array.value<int32_t>(1, (4 * place) + number); };
  const char* start =
      word(0) <= 12 ? array.bytes(1) + (16 * place) + 4 : array.bytes(2 + word(2)) + word(3);
  return bytes_as<kIsText>({start, static_cast<size_t>(word(0))});
}

std::string_view fixed_bytes(const Array& array, int64_t place) {
  return {array.bytes(1) + (place * array.size), static_cast<size_t>(array.size)};
}

Cell get_fixed_bytes(const Array& array, int64_t place, Arena& /*arena*/) {
  return Cell::of_bytes(fixed_bytes(array, place));
}

Cell get_uuid(const Array& array, int64_t place, Arena& arena) {
  return Cell::of_text(arena.keep(uuid_text(fixed_bytes(array, place))));
}

// Its digits, which can be more than any other kind of cell holds.
Cell get_decimal(const Array& array, int64_t place, Arena& arena) {
  constexpr uint64_t kNineDigits = 1'000'000'000;
  std::array<uint32_t, 8> storage{};
  const std::span words = std::span(storage).first(array.size / 4);
  std::memcpy(words.data(), fixed_bytes(array, place).data(), array.size);
  const bool is_negative = words.back() >> 31U != 0;
  for (bool carry = true; uint32_t& word : words.first(is_negative ? words.size() : 0)) {
    word = ~word + static_cast<uint32_t>(carry);
    carry = carry && word == 0;
  }
  std::string digits;
  while (std::ranges::any_of(words, std::identity())) {
    uint64_t rest = 0;
    for (size_t i = words.size(); i-- > 0;) {
      rest = (rest << 32U) | words[i];
      words[i] = static_cast<uint32_t>(rest / kNineDigits);
      rest %= kNineDigits;
    }
    digits.insert(0, fmt::format("{:09}", rest));
  }
  digits.erase(0, digits.find_first_not_of('0'));
  if (digits.empty()) return Cell::of_integer(0);
  if (array.scale <= 0) {
    digits.append(-array.scale, '0');
  } else {
    digits.insert(0, std::max<int64_t>(array.scale + 1 - std::ssize(digits), 0), '0');
    digits.insert(digits.size() - array.scale, ".");
    digits.erase(digits.find_last_not_of('0') + 1);
    if (digits.back() == '.') digits.pop_back();
  }
  return Cell::of_text(arena.keep(is_negative ? '-' + digits : digits));
}

Cell get_date(const Array& array, int64_t place, Arena& /*arena*/) {
  return Cell::of_moment(array.value<int32_t>(1, place) * kSecondsInADay, 0);
}

Cell get_timestamp(const Array& array, int64_t place, Arena& /*arena*/) {
  const Moment moment = Moment::of_ticks(array.value<int64_t>(1, place), array.size);
  return Cell::of_moment(moment.seconds, moment.nanoseconds);
}

template <typename Ticks>
Cell get_time(const Array& array, int64_t place, Arena& arena) {
  Moment moment = Moment::of_ticks(array.value<Ticks>(1, place), array.size);
  moment.has_date = false;
  return Cell::of_text(arena.keep(to_string(moment)));
}

Cell get_duration(const Array& array, int64_t place, Arena& /*arena*/) {
  const Moment length = Moment::of_ticks(array.value<int64_t>(1, place), array.size);
  return Cell::of_double(seconds_of(length.seconds, length.nanoseconds));
}

template <typename Index>
Cell get_indexed(const Array& array, int64_t place, Arena& arena) {
  return array.children[0].cell(static_cast<int64_t>(array.value<Index>(1, place)), arena);
}

Cell get_field(const Array& array, int64_t place, Arena& arena) {
  return array.children[0].cell(place, arena);
}

// A dict of weights becomes a struct with every key that any row has.
Cell get_fields(const Array& array, int64_t place, Arena& arena) {
  Cells pairs;
  for (const Array& field : array.children) {
    const Cell value = field.cell(place, arena);
    if (!value.is_missing()) pairs.insert(pairs.end(), {Cell::of_text(field.name), value});
  }
  return arena.map(pairs);
}

// One child has the entries of a list, and two have the keys and the values of a map.
Cell entries_of(const Array& array, int64_t first, int64_t count, Arena& arena) {
  const size_t parts = array.children.size();
  const std::span<Cell> entries = arena.allocate(count * parts);
  for (size_t part = 0; part < parts && count > 0; ++part) {
    const Array& child = array.children[part];
    child.read(child, first, count, &entries[part], parts, arena);
  }
  if (parts == 2) return arena.map(entries);
  const bool is_flat = std::ranges::none_of(entries, &Cell::has_entries);
  return is_flat ? Cell::of_entries(Cell::kList, entries) : arena.list(entries);
}

template <typename Offset>
Cell get_list(const Array& array, int64_t place, Arena& arena) {
  const auto first = array.value<Offset>(1, place);
  return entries_of(array, first, array.value<Offset>(1, place + 1) - first, arena);
}

template <typename Offset>
Cell get_list_view(const Array& array, int64_t place, Arena& arena) {
  return entries_of(array, array.value<Offset>(1, place), array.value<Offset>(2, place), arena);
}

Cell get_fixed_list(const Array& array, int64_t place, Arena& arena) {
  return entries_of(array, place * array.size, array.size, arena);
}

// By the start of a type's format; the first that fits counts.
constexpr std::array<std::pair<std::string_view, Array::Read>, 34> kReaders{{
    {"n", read_with<get_null>},
    {"b", read_with<get_bool>},
    {"c", read_with<get_number<int8_t>, true>},
    {"C", read_with<get_number<uint8_t>, true>},
    {"s", read_with<get_number<int16_t>, true>},
    {"S", read_with<get_number<uint16_t>, true>},
    {"i", read_with<get_number<int32_t>, true>},
    {"I", read_with<get_number<uint32_t>, true>},
    {"l", read_with<get_number<int64_t>, true>},
    {"L", read_with<get_number<uint64_t>, true>},
    {"e", read_with<get_half>},
    {"f", read_with<get_number<float>, true>},
    {"g", read_with<get_number<double>, true>},
    {"u", read_with<get_bytes<int32_t, true>>},
    {"U", read_with<get_bytes<int64_t, true>>},
    {"z", read_with<get_bytes<int32_t, false>>},
    {"Z", read_with<get_bytes<int64_t, false>>},
    {"vu", read_with<get_view<true>>},
    {"vz", read_with<get_view<false>>},
    {"w:", read_with<get_fixed_bytes>},
    {"d:", read_with<get_decimal>},
    {"tdD", read_with<get_date>},
    {"tdm", read_with<get_timestamp>},
    {"ts", read_with<get_timestamp>},
    {"tts", read_with<get_time<int32_t>>},
    {"ttm", read_with<get_time<int32_t>>},
    {"tt", read_with<get_time<int64_t>>},
    {"tD", read_with<get_duration>},
    {"+l", read_with<get_list<int32_t>>},
    {"+m", read_with<get_list<int32_t>>},
    {"+L", read_with<get_list<int64_t>>},
    {"+vl", read_with<get_list_view<int32_t>>},
    {"+vL", read_with<get_list_view<int64_t>>},
    {"+w:", read_with<get_fixed_list>},
}};

template <typename Index>
void look_up(const Array& array, int64_t first, std::span<const int64_t> table,
             std::span<int64_t> found) {
  const bool has_nulls = array.has_nulls();
  const char* indices = array.bytes(1);
  for (int64_t place = first + array.data->offset; int64_t& result : found) {
    const uint64_t null_bits = has_nulls ? static_cast<uint64_t>(array.bit(0, place)) - 1 : 0;
    Index index = 0;
    std::memcpy(&index, indices + (place++ * sizeof(Index)), sizeof(Index));
    result = table[std::min<uint64_t>(index | null_bits, table.size() - 1)];
  }
}

template <typename Index>
void index_by(Array& array) {
  array.read = read_with<get_indexed<Index>>;
  array.look_up = look_up<Index>;
}

// An index is never negative, so its sign does not matter.
void read_as_dictionary(Array& array, char format) {
  const int kind = format | ' ';
  (kind == 'c'   ? index_by<uint8_t>
   : kind == 's' ? index_by<uint16_t>
   : kind == 'i' ? index_by<uint32_t>
                 : index_by<uint64_t>)(array);
}

// Metadata is a count, and then each key and each value after its length.
bool is_uuid(const ArrowSchema& schema) {
  const char* next = schema.metadata;
  if (next == nullptr || schema.format != std::string_view("w:16")) return false;
  const auto take_length = [&] {
    int32_t length = 0;
    std::memcpy(&length, std::exchange(next, next + sizeof(length)), sizeof(length));
    return length;
  };
  for (int32_t left = 2 * take_length(); left > 0; --left) {
    const int32_t length = take_length();
    if (std::string_view(std::exchange(next, next + length), length) == "arrow.uuid") return true;
  }
  return false;
}

// The numbers after the colon of a format such as d:38,10,256.
std::vector<int64_t> parameters_of(std::string_view format) {
  std::vector<int64_t> numbers;
  for (size_t at = format.find(':'); at != kNone;) {
    const size_t start = std::exchange(at, format.find(',', at + 1)) + 1;
    numbers.push_back(parse_integer(format.substr(start, at - start)).value_or(0));
  }
  numbers.resize(3);
  return numbers;
}

std::string_view name_of(const ArrowSchema& schema) {
  return schema.name == nullptr ? "" : schema.name;
}

// Without its children.
Array array_of(const ArrowSchema& schema, const ArrowArray* data) {
  const std::string_view format = schema.format;
  const std::vector<int64_t> parameters = parameters_of(format);
  Array array{.data = data, .read = read_with<get_unknown>, .size = parameters[0]};
  array.name = name_of(schema);
  const auto* reader =
      std::ranges::find_if(kReaders, [&](auto& each) { return format.starts_with(each.first); });
  if (reader != kReaders.end()) array.read = reader->second;
  if (format.starts_with("d:")) {
    array.size = (parameters[2] == 0 ? 128 : parameters[2]) / 8;
    array.scale = parameters[1];
  } else if (format.starts_with('t') && format.size() > 2) {
    const char unit = format[2];
    array.size = unit == 's' ? 1 : unit == 'm' ? 1000 : unit == 'u' ? 1'000'000 : 1'000'000'000;
  }
  if (is_uuid(schema)) array.read = read_with<get_uuid>;
  if (schema.dictionary != nullptr) read_as_dictionary(array, format[0]);
  if (format == "+s") array.read = read_with<get_field>;
  return array;
}

struct Leaf {
  std::string name;
  Array array;
};

// polars has no map, and writes a list of these in its place.
bool is_key_and_value(const ArrowSchema& schema) {
  return schema.n_children == 2 && name_of(*schema.children[0]) == "key" &&
         name_of(*schema.children[1]) == "value";
}

// The columns within a field, by what follows its name. Without data, only their names are of use.
std::vector<Leaf> leaves_of(const ArrowSchema& schema, const ArrowArray* data) {
  const std::string_view format = schema.format;
  const Array own = array_of(schema, data);
  const auto child_leaves = [&](int64_t i) {
    return leaves_of(*schema.children[i], data == nullptr ? nullptr : data->children[i]);
  };
  std::vector<Leaf> leaves;
  const auto wrap = [&](const std::string& prefix, std::vector<Leaf> inner) {
    for (Leaf& leaf : inner) {
      leaves.push_back({prefix + leaf.name, own});
      leaves.back().array.children = {std::move(leaf.array)};
    }
  };
  if (schema.dictionary != nullptr) {
    wrap("", leaves_of(*schema.dictionary, data == nullptr ? nullptr : data->dictionary));
  } else if (format == "+s") {
    for (int64_t i = 0; i < schema.n_children; ++i) {
      wrap('.' + std::string(name_of(*schema.children[i])), child_leaves(i));
    }
  } else if (!format.starts_with('+') || own.read == read_with<get_unknown>) {
    leaves.push_back({"", own});
  } else if (format == "+m" || is_key_and_value(*schema.children[0])) {
    std::vector<Leaf> parts = child_leaves(0);
    leaves.push_back({"", own});
    if (parts.size() != 2) leaves[0].array.read = read_with<get_unknown>;
    for (Leaf& part : parts) leaves[0].array.children.push_back(std::move(part.array));
  } else {
    wrap("", child_leaves(0));
  }
  return leaves;
}

}  // namespace

Names arrow_columns(const ArrowSchema& schema) {
  Names names;
  for (const Leaf& leaf : leaves_of(schema, nullptr)) names.push_back(leaf.name.substr(1));
  return names;
}

ArrowCells::ArrowCells(ArrowBatch batch, const Names& columns) : batch_(std::move(batch)) {
  if (batch_.schema->format != std::string_view("+s")) fail("an Arrow batch must be a struct");
  const std::vector<Leaf> leaves = leaves_of(*batch_.schema, batch_.array);
  std::unordered_map<std::string_view, const Array*> arrays;
  for (const Leaf& leaf : leaves)
    arrays.emplace(std::string_view(leaf.name).substr(1), &leaf.array);
  for (const std::string& name : columns) {
    if (const auto found = arrays.find(name); found != arrays.end()) {
      columns_.push_back(found->second->children[0]);
      continue;
    }
    Array whole{.read = read_with<get_fields>};
    for (const auto& [path, array] : leaves) {
      if (!path.starts_with('.' + name + '.') || array.children[0].read != read_with<get_field>)
        continue;
      whole.data = array.children[0].data;
      whole.children.push_back(array.children[0].children[0]);
    }
    if (whole.children.empty()) fail("an Arrow batch has no column {}", shown(name));
    columns_.push_back(std::move(whole));
  }
}

ArrowCells::~ArrowCells() = default;

void ArrowCells::read(size_t column, int64_t first, std::span<Cell> cells, Arena& arena) const {
  const Array& array = columns_[column];
  array.read(array, batch_.array->offset + first, std::ssize(cells), cells.data(), 1, arena);
}

Cells ArrowCells::dictionary(size_t column, Arena& arena) const {
  const Array& array = columns_[column];
  if (array.look_up == nullptr || array.children[0].data->length > rows()) return {};
  const Array& values = array.children[0];
  Cells cells(values.data->length + 1);
  values.read(values, 0, values.data->length, cells.data(), 1, arena);
  return cells;
}

void ArrowCells::look_up(size_t column, int64_t first, std::span<const int64_t> table,
                         std::span<int64_t> found) const {
  columns_[column].look_up(columns_[column], batch_.array->offset + first, table, found);
}

}  // namespace cleave::data
