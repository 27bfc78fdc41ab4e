// usage: row_stores IDS WARM_STEPS spill|rocksdb|rocksdb-batched
// Prints the samples a second for whose rows a store can stand in: each step reads a batch's
// distinct rows, changes them and writes them back. The store has a tenth of the memory that a
// table of all rows takes, and no page cache. Its files are beside IDS.
#include <rocksdb/db.h>
#include <rocksdb/filter_policy.h>
#include <rocksdb/table.h>

#include <numeric>

#include "benchmarks/contestants/steps.h"
#include "framework/base/error.h"
#include "framework/base/host.h"
#include "framework/base/thread_pool.h"
#include "framework/ir/text.h"
#include "framework/tables/spill.h"
#include "framework/tables/table.h"

namespace cleave::benchmarks {
namespace {

namespace fs = std::filesystem;
using Ids = std::span<const int64_t>;
using Step = std::function<void(Ids)>;

constexpr size_t kRowFloats = 2 * kDim;  // with Adagrad's
constexpr int64_t kBytesInMemory = (kRowFloats * sizeof(float)) + 22;
constexpr double kMostSeconds = 15;  // to warm up, and to measure

double measure(std::span<const Tensor> steps, size_t warm_steps, int64_t rows, const Step& fill,
               const Step& step) {
  std::vector<int64_t> ids(4096);
  for (int64_t first = 0; first < rows; first += std::ssize(ids)) {
    std::iota(ids.begin(), ids.end(), first);
    fill(ids);
  }
  const auto run = [&](std::span<const Tensor> some) {
    double seconds = 0;
    size_t done = 0;
    for (; done < some.size() && seconds < kMostSeconds; ++done) {
      seconds += seconds_of([&] { step(some[done].read<int64_t>()); });
    }
    return static_cast<double>(done * kBatchSize) / seconds;
  };
  run(steps.first(warm_steps));
  return run(steps.subspan(warm_steps));
}

double with_spill(std::span<const Tensor> steps, size_t warm_steps, int64_t rows,
                  const fs::path& folder) {
  const Program program = parse_text(fmt::format(
      "cleave 1\nparameter t: table float32[?, {}] {{init = \"constant\", init_args = [0.0]}}\n",
      kRowFloats));
  ThreadPool pool(usable_cores());
  const ThreadPool::Use use(&pool);
  Spill spill(folder, rows * kBytesInMemory / 10);
  Table table(std::array{&program.var("t")}, 0, {.spill = &spill});
  std::vector<float> values;
  const Step step = [&](Ids ids) {
    values.resize(ids.size() * kRowFloats);
    table.read_for_update(ids, 0, values);
    table.update(ids, [](const Table::Part& part) {
      for (float* row : part.rows) ++*row;
    });
    spill.check();
  };
  return measure(steps, warm_steps, rows, step, step);
}

void check(const rocksdb::Status& status) {
  if (!status.ok()) throw Error(status.ToString());
}

double with_rocksdb(std::span<const Tensor> steps, size_t warm_steps, int64_t rows,
                    const fs::path& folder, bool batched) {
  const size_t limit = rows * kBytesInMemory / 10;
  rocksdb::BlockBasedTableOptions blocks;
  blocks.block_cache = rocksdb::NewLRUCache(limit / 2);
  blocks.filter_policy.reset(rocksdb::NewBloomFilterPolicy(10));
  rocksdb::Options options;
  options.create_if_missing = options.use_direct_reads =
      options.use_direct_io_for_flush_and_compaction = true;
  options.compression = rocksdb::kNoCompression;
  options.write_buffer_size = limit / 4;
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(blocks));
  rocksdb::DB* opened = nullptr;
  check(rocksdb::DB::Open(options, folder, &opened));
  const std::unique_ptr<rocksdb::DB> db(opened);
  rocksdb::WriteOptions unlogged;
  unlogged.disableWAL = true;
  // Big-endian, so that the table fills in order.
  const auto key_of = [](int64_t id) {
    const uint64_t swapped = __builtin_bswap64(id);
    return std::string(reinterpret_cast<const char*>(&swapped), sizeof(swapped));
  };
  const Step fill = [&](Ids ids) {
    rocksdb::WriteBatch batch;
    for (const int64_t id : ids)
      check(batch.Put(key_of(id), std::string(kRowFloats * sizeof(float), 0)));
    check(db->Write(unlogged, &batch));
  };
  const Step one_by_one = [&](Ids ids) {
    std::string row;
    for (const int64_t id : ids) {
      check(db->Get({}, key_of(id), &row));
      ++row[0];
      check(db->Put(unlogged, key_of(id), row));
    }
  };
  const Step together = [&](Ids ids) {
    std::vector<std::string> keys(ids.size());
    std::ranges::transform(ids, keys.begin(), key_of);
    const std::vector<rocksdb::Slice> slices(keys.begin(), keys.end());
    std::vector<rocksdb::PinnableSlice> found(ids.size());
    std::vector<rocksdb::Status> statuses(ids.size());
    db->MultiGet({}, db->DefaultColumnFamily(), ids.size(), slices.data(), found.data(),
                 statuses.data());
    rocksdb::WriteBatch batch;
    for (size_t i = 0; i < ids.size(); ++i) {
      check(statuses[i]);
      std::string row = found[i].ToString();
      ++row[0];
      check(batch.Put(keys[i], row));
    }
    check(db->Write(unlogged, &batch));
  };
  return measure(steps, warm_steps, rows, fill, batched ? together : one_by_one);
}

double measure(const fs::path& ids, size_t warm_steps, const std::string& store) {
  const std::vector<Tensor> steps = read_steps(ids);
  int64_t rows = 0;
  for (const Tensor& step : steps)
    rows = std::max(rows, 1 + std::ranges::max(step.read<int64_t>()));
  const fs::path folder = ids.parent_path() / ("store-" + unique_suffix());
  const double speed = store == "spill"
                           ? with_spill(steps, warm_steps, rows, folder)
                           : with_rocksdb(steps, warm_steps, rows, folder, store != "rocksdb");
  fs::remove_all(folder);
  return speed;
}

}  // namespace
}  // namespace cleave::benchmarks

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv, argv + argc);
  fmt::print("{}\n",
             cleave::benchmarks::measure(words.at(1), std::stoul(words.at(2)), words.at(3)));
}
