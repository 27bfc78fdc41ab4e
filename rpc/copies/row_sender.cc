#include "rpc/copies/row_sender.h"

#include "framework/base/error.h"
#include "framework/tables/row_layout.h"
#include "framework/tables/table.h"

namespace cleave {
namespace {

constexpr size_t kListsOfPiece = 3;  // ids, ages and uses come before the columns

Tensor list_of(const Ints& numbers) { return Tensor::of<int64_t>({std::ssize(numbers)}, numbers); }

}  // namespace

RowSender::RowSender(std::span<Table* const> tables, Archive& state, uint64_t window)
    : window_(window) {
  for (Table* table : tables) {
    TableSnapshot& snapshot = snapshots_.emplace_back(*table, TableSnapshot::Kind::kAside);
    const auto [ids, steps] = std::move(snapshot.waiting());
    std::tuple fields(snapshot.rows(), list_of(ids), list_of(steps));
    state(fields);
  }
}

void begin_rows(std::span<Table* const> tables, Archive& state) {
  for (Table* table : tables) {
    int64_t rows = 0;
    Tensor ids;
    Tensor steps;
    state(rows, ids, steps);
    check_value(steps, dense({ids.size()}, DType::kInt64));
    table->reserve(rows + (rows / 32));
    table->restore_admission(ids.read<int64_t>(), steps.read<int64_t>());
  }
}

bool RowSender::await_room() {
  std::unique_lock lock(mutex_);
  has_changed_.wait(lock, [&] { return is_cancelled_ || sent_ - taken_ < window_; });
  ++sent_;
  return !is_cancelled_;
}

void RowSender::run(Network& network, Link link, const wire::Log& header) {
  Message message;
  wire::Log& log = *message.header.mutable_log() = header;
  bool goes_on = true;
  try {
    for (uint32_t table = 0; TableSnapshot& snapshot : snapshots_) {
      log.set_rows(table++);
      snapshot.read([&](const RowBatch& batch) {
        if (goes_on = await_room(); !goes_on) fail("the copy is not wanted any more");
        message.values = {list_of(batch.ids), list_of(batch.ages), list_of(batch.uses)};
        for (const std::vector<float>& column : batch.columns)
          message.values.emplace_back(Tensor::of<float>({std::ssize(column)}, column));
        network.send(link, message);
      });
    }
    log.mutable_whole();
    network.send(link, {.header = message.header});
  } catch (const std::exception& error) {
    if (goes_on) failure_ = error.what();
  }
  snapshots_.clear();
  is_done_ = true;
}

void RowSender::note_taken(uint64_t pieces) {
  const std::scoped_lock lock(mutex_);
  taken_ = std::min(pieces, sent_);
  has_changed_.notify_one();
}

void RowSender::cancel() {
  const std::scoped_lock lock(mutex_);
  is_cancelled_ = true;
  has_changed_.notify_one();
}

void take_rows(Table& table, std::span<const Value> piece) {
  if (piece.size() != kListsOfPiece + table.layout().columns.size())
    fail("some rows are malformed");
  const auto ids = piece[0].data.read<int64_t>();
  const auto ages = piece[1].data.read<int64_t>();
  const auto uses = piece[2].data.read<int64_t>();
  for (const auto list : {ages, uses}) {
    if (!list.empty() && list.size() != ids.size()) fail("some rows are malformed");
  }
  std::vector<std::span<const float>> columns;
  for (int column = 0; const Value& values : piece.subspan(kListsOfPiece)) {
    check_value(values, dense({std::ssize(ids) * table.width(column++)}));
    columns.push_back(values.data.read<float>());
  }
  restore_columns(table, ids, ages, uses, columns);
}

}  // namespace cleave
