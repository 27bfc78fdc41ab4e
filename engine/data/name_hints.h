#pragma once

#include <cstdint>
#include <string_view>

namespace cleave::data {

// What a column's name suggests. It counts only where the values leave the role open.
enum class NameHint : uint8_t { kNone, kId, kAmount, kTime };

NameHint hint_of(std::string_view header);
// Whether it is such as id, uuid or request_id, of which each event has its own.
bool names_an_event(std::string_view header);

}  // namespace cleave::data
