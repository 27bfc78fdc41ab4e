#pragma once

#include <cstdint>
#include <string_view>

namespace cleave::data {

// What a column's name suggests. It counts only where the values leave the role open.
enum class NameHint : uint8_t { kNone, kId, kAmount, kTime };

NameHint hint_of(std::string_view header);

}  // namespace cleave::data
