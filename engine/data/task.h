#pragma once

#include "engine/data/integers.h"
#include "engine/data/profile.h"
#include "engine/data/schema.h"

namespace cleave::data {

// Sets the schema's task and classes from its label's values. Throws where those leave it unclear.
void choose_task(Schema& schema, const Profile& label, const Roles& roles);

// Whether the values are -1 and 1, or only the first.
bool holds_signs(const Profile& label);

// A number's view is its rank, and a class's is any number.
LabelViews views_of(const Profile& label, Task task);

}  // namespace cleave::data
