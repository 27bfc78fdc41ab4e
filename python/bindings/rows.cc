#include "python/bindings/rows.h"

#include "python/bindings/convert.h"

namespace cleave::python {
namespace {

std::string_view utf8_of(nb::handle text) {
  Py_ssize_t size = 0;
  const char* bytes = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
  if (bytes == nullptr) throw nb::python_error();
  return {bytes, static_cast<size_t>(size)};
}

// Nothing if it holds other values.
std::optional<data::Cell> single_cell(nb::handle value, data::Arena& arena) {
  using data::Cell;
  PyObject* object = value.ptr();
  if (PyUnicode_Check(object)) return Cell::of_text(arena.keep(data::trim(utf8_of(value))));
  if (value.is_none()) return Cell();
  if (PyBool_Check(object)) return Cell::of_bool(object == Py_True);
  if (PyLong_Check(object)) {
    int overflow = 0;
    const int64_t number = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (overflow == 0) return Cell::of_integer(number);
  }
  if (PyFloat_Check(object)) return Cell::of_double(PyFloat_AS_DOUBLE(object));
  if (PyBytes_Check(object)) {
    const auto bytes = nb::borrow<nb::bytes>(value);
    return Cell::of_bytes(arena.keep({bytes.c_str(), bytes.size()}));
  }
  if (Py_TYPE(object)->tp_iter != nullptr) return std::nullopt;
  // NumPy's numbers, times, decimals and UUIDs mean what they spell.
  return single_cell(nb::str(value), arena);
}

// Nothing if it is a mapping, or has more than single cells in it.
std::optional<data::Cell> flat_cell(nb::handle value, data::Arena& arena) {
  if (const auto cell = single_cell(value, arena)) return cell;
  if (!nb::isinstance<nb::list>(value) && nb::hasattr(value, "keys")) return std::nullopt;
  data::Cells entries;
  for (const nb::handle each : value) {
    const auto entry = single_cell(each, arena);
    if (!entry) return std::nullopt;
    entries.push_back(*entry);
  }
  return arena.list(entries);
}

// Row 0 is the shared one.
void set_cells(nb::handle row, int64_t number, data::RawRows& raw) {
  const auto place = [&] { return number == 0 ? "shared" : fmt::format("row {}", number); };
  const bool is_dict = nb::isinstance<nb::dict>(row);
  if (!is_dict && !nb::hasattr(row, "keys")) {
    fail("{}: expected a dict of cells, got {}", place(), Py_TYPE(row.ptr())->tp_name);
  }
  const nb::dict cells =
      is_dict ? nb::borrow<nb::dict>(row) : nb::borrow<nb::dict>(nb::handle(&PyDict_Type)(row));
  for (const auto [key, value] : cells) {
    const nb::str name = nb::isinstance<nb::str>(key) ? nb::borrow<nb::str>(key) : nb::str(key);
    const std::string_view column = utf8_of(name);
    try {
      if (const auto cell = flat_cell(value, raw.arena())) {
        raw.set(column, *cell);
      } else {
        raw.set_json(
            utf8_of(nb::module_::import_("cleave.data._rows").attr("as_json")(name, value)));
      }
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      fail("{}, column {}: {}", place(), column, nb::str(error.value()).c_str());
    } catch (const data::BadLine& error) {
      fail("{}, column {}: {}", place(), column, error.what());
    }
  }
}

}  // namespace

void gather_rows(const nb::list& rows, nb::handle shared, data::RawRows& raw) {
  if (!shared.is_none()) {
    set_cells(shared, 0, raw);
    raw.end_shared();
  }
  raw.reserve(rows.size());
  for (const nb::handle row : rows) {
    set_cells(row, raw.size() + 1, raw);
    raw.end_row();
  }
}

}  // namespace cleave::python
