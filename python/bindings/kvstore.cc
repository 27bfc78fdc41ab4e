#include "engine/kvstore.h"

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "framework/tables/id_index.h"
#include "python/bindings/convert.h"

namespace cleave::python {
namespace {

using nb::literals::operator""_a;
using Input = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;
using Output = nb::ndarray<nb::c_contig, nb::device::cpu>;
using Ids = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// Elements of any other type are plain bytes, which only a broadcast takes.
ArrayView view_of(const Input& array) {
  const Shape shape(std::span(array.shape_ptr(), array.ndim()));
  if (array.dtype() == nb::dtype<float>()) return {DType::kFloat32, shape, array.data()};
  if (array.dtype() == nb::dtype<double>()) return {DType::kFloat64, shape, array.data()};
  if (array.dtype() == nb::dtype<int64_t>()) return {DType::kInt64, shape, array.data()};
  return {DType::kByte, {static_cast<int64_t>(array.nbytes())}, array.data()};
}

// To free an array takes the GIL, for which a network thread must not wait. So an array that was
// lent stays here until nothing else holds it. The GIL guards the list.
class Loans {
 public:
  static std::shared_ptr<const void> lend(const Input& array) {
    return all().emplace_back(std::make_shared<Input>(array));
  }
  static void take_back() {
    // Freeing one can run Python code, and so let another thread in.
    for (std::shared_ptr<Input>& loan : std::exchange(all(), {})) {
      if (loan.use_count() > 1) all().push_back(std::move(loan));
    }
  }

 private:
  static std::vector<std::shared_ptr<Input>>& all() {
    static auto* const loans = new std::vector<std::shared_ptr<Input>>;  // outlives Python
    return *loans;
  }
};

Tensor copy_of(const Input& array) {
  const ArrayView view = view_of(array);
  Tensor tensor(view.type.dtype, view.type.shape);
  std::copy_n(view.bytes.data(), view.bytes.size(), tensor.writable_bytes().data());
  return tensor;
}

std::span<std::byte> bytes_of(const Output& array) {
  return {static_cast<std::byte*>(array.data()), array.nbytes()};
}

std::span<const int64_t> list_of(const Ids& ids) { return {ids.data(), ids.size()}; }

void bind_keys(nb::class_<KVStore>& store) {
  store
      .def("shape_of",
           [](const KVStore& self, const std::string& key) {
             const Shape shape = self.type_of(key).shape;
             return Ints(shape.begin(), shape.end());
           })
      .def("is_table",
           [](const KVStore& self, const std::string& key) {
             return self.type_of(key).kind == VarKind::kTable;
           })
      .def("check_ids", [](const KVStore& self, const std::string& key,
                           const Ids& ids) { self.check_ids(key, list_of(ids)); })
      .def("contains", &KVStore::contains)
      .def("check_can_push", &KVStore::check_can_push)
      .def(
          "init",
          [](KVStore& self, const std::string& key, const Input& value) {
            self.init(key, copy_of(value));
          },
          WithoutGil())
      .def(
          "init_table",
          [](KVStore& self, const std::string& key, int64_t dim, const optim::Optimizer* optimizer,
             std::optional<int64_t> num_rows, nb::handle init, std::optional<int64_t> padding_id,
             int64_t admit_after, std::optional<int64_t> expire_after, const std::string& dtype,
             std::optional<int64_t> max_rows, int64_t seed) {
            const TableOptions options{.num_rows = num_rows,
                                       .init = to_initializer(init, key),
                                       .padding_id = padding_id,
                                       .admit_after = admit_after,
                                       .expire_after = expire_after,
                                       .dtype = dtype,
                                       .max_rows = max_rows};
            const auto own = optimizer == nullptr ? std::nullopt : std::optional(*optimizer);
            without_gil([&] { self.init_table(key, dim, own, options, seed); });
          },
          "key"_a, "dim"_a, "optimizer"_a.none(), "num_rows"_a.none(), "init"_a.none(),
          "padding_id"_a.none(), "admit_after"_a, "expire_after"_a.none(), "dtype"_a,
          "max_rows"_a.none(), "seed"_a)
      .def("set_optimizer", &KVStore::set_optimizer, "optimizer"_a, WithoutGil())
      .def("set_rate", &KVStore::set_rate, "key"_a, "rate"_a, WithoutGil())
      .def(
          "push",
          [](KVStore& self, const std::string& key, const Input& value) {
            return self.push(key, copy_of(value));
          },
          WithoutGil())
      .def(
          "push_rows",
          [](KVStore& self, const std::string& key, const Input& rows, const Ids& ids) {
            return self.push_rows(key, view_of(rows), list_of(ids));
          },
          WithoutGil())
      .def(
          "write_rows",
          [](KVStore& self, const std::string& key, const Input& rows, const Ids& ids) {
            self.write_rows(key, copy_of(rows), list_of(ids));
          },
          WithoutGil())
      .def("sit_out", &KVStore::sit_out, WithoutGil())
      .def("pull", &KVStore::pull, WithoutGil())
      .def(
          "pull_rows",
          [](KVStore& self, const std::string& key, const Ids& ids, bool inference) {
            return self.pull_rows(key, list_of(ids), inference);
          },
          WithoutGil())
      .def(
          "read_slot",
          [](KVStore& self, const std::string& key, const std::string& slot,
             const std::optional<Ids>& ids) {
            const auto listed = ids ? std::optional(list_of(*ids)) : std::nullopt;
            return to_python(without_gil([&] { return self.read_slot(key, slot, listed); }));
          },
          "key"_a, "slot"_a, "ids"_a.none())
      .def("row_count", &KVStore::row_count, WithoutGil());
}

}  // namespace

void bind_kvstore(nb::module_& module) {
  nb::class_<IdIndex>(module, "IdIndex")
      .def(nb::init<>())
      .def(
          "add",
          [](IdIndex& self, const Ids& ids) {
            const int64_t known = self.size();
            Tensor numbers(DType::kInt64, {static_cast<int64_t>(ids.size())});
            if (known == 0) self.reset(numbers.size() / 2);
            self.insert(list_of(ids), numbers.write<int64_t>());
            const auto added = self.ids().subspan(known);
            return nb::make_tuple(to_python(Tensor::of<int64_t>({std::ssize(added)}, added)),
                                  to_python(std::move(numbers)));
          },
          "Gives the ids that are new, and the number of each listed one.");
  nb::class_<Handle>(module, "Handle")
      .def(
          "wait", [](const Handle& self, const Output& out) { self.wait(bytes_of(out)); },
          "out"_a.noconvert(), WithoutGil());
  nb::enum_<KVStore::Kind>(module, "StoreKind")
      .value("local", KVStore::Kind::kLocal)
      .value("dist_sync", KVStore::Kind::kDistSync)
      .value("dist_async", KVStore::Kind::kDistAsync);
  nb::enum_<Collective::Op>(module, "CollectiveOp")
      .value("sum", Collective::Op::kSum)
      .value("mean", Collective::Op::kMean)
      .value("broadcast", Collective::Op::kBroadcast);

  nb::class_<KVStore> store(module, "KVStore");
  store.def(nb::init<KVStore::Kind, std::shared_ptr<Job>>(), "kind"_a, "job"_a.none(), WithoutGil())
      .def("rank", &KVStore::rank)
      .def("num_workers", &KVStore::num_workers)
      .def("is_returning", &KVStore::is_returning)
      .def(
          "combine",
          [](KVStore& self, const std::string& name, Collective::Op op, int root,
             const std::string& original_type, const Input& value, const Output& out) {
            ArrayView view = view_of(value);
            view.owner = Loans::lend(value);
            without_gil(
                [&] { self.combine({name, op, root, original_type}, view, bytes_of(out)); });
            view.owner.reset();
            Loans::take_back();
          },
          "name"_a, "op"_a, "root"_a, "original_type"_a, "value"_a, "out"_a.noconvert())
      .def(
          "begin_combine",
          [](KVStore& self, const std::string& name, Collective::Op op, int root,
             const std::string& original_type, const Input& value) {
            return self.begin_combine({name, op, root, original_type}, view_of(value));
          },
          "name"_a, "op"_a, "root"_a, "original_type"_a, "value"_a, WithoutGil())
      .def("flush", &KVStore::flush, WithoutGil())
      .def("barrier", &KVStore::barrier, WithoutGil())
      .def(
          "save",
          [](KVStore& own, const std::filesystem::path& folder, const nb::bytes& attachment) {
            const std::string_view bytes(attachment.c_str(), attachment.size());
            const ReleasedGil released;
            own.save(folder, bytes);
          },
          "folder"_a, "attachment"_a)
      .def(
          "load",
          [](KVStore& own, const std::filesystem::path& folder) {
            const std::string bytes = [&] {
              const ReleasedGil released;
              return own.load(folder);
            }();
            return nb::bytes(bytes.data(), bytes.size());
          },
          "folder"_a)
      .def("close", &KVStore::close, WithoutGil())
      .def("abort", &KVStore::abort, "cause"_a, WithoutGil());
  bind_keys(store);
}

}  // namespace cleave::python
