#pragma once

#include "engine/data/integers.h"
#include "engine/data/profile.h"
#include "engine/data/schema.h"

namespace cleave::data {

// A label's column with only its task and classes. Throws where its values leave those unclear.
Column choose_task(const Profile& label, const Roles& roles);

// Whether the values are -1 and 1, or only the first.
bool holds_signs(const Profile& label);

// A number's view is its rank, and a class's is any number.
LabelViews views_of(const Profile& label, Task task);

}  // namespace cleave::data
