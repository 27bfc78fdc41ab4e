#pragma once

#include <nanobind/nanobind.h>

#include "engine/data/raw_rows.h"

namespace cleave::python {

// Copies dicts of cells. `shared` is one more, or None. It needs the GIL.
void gather_rows(const nanobind::list& rows, nanobind::handle shared, data::RawRows& raw);

}  // namespace cleave::python
