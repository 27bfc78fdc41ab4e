#include "rpc/server/served_tables.h"

#include "framework/base/error.h"
#include "framework/ir/binary.h"
#include "framework/ir/verifier.h"

namespace cleave {

std::shared_ptr<FollowedTables> ServedTables::at(uint64_t version) {
  const std::scoped_lock lock(mutex_);
  const auto found = versions_.find(version);
  if (found == versions_.end()) fail("it does not serve version {} of the tables", version);
  return found->second;
}

void ServedTables::open(uint64_t version, const std::filesystem::path& save,
                        std::span<const Value> values, const FollowOptions& options,
                        const OpRegistry& registry) {
  if (!program_) {
    if (values.empty()) fail("it has not been told which tables to serve");
    check_value(values[0], dense({kDynamic}, DType::kByte));
    Program program = parse_binary(values[0].data.as_bytes_view());
    verify(program, registry);
    program_ = std::move(program);
  }
  {
    // Any other is one that some pserver could not open.
    const std::scoped_lock lock(mutex_);
    std::erase_if(versions_, [&](const auto& entry) { return entry.second != kept_; });
  }
  if (kept_) kept_->absorb_patches();
  auto opened =
      std::make_shared<FollowedTables>(*program_, CheckpointReader(save), options, kept_.get());
  const std::scoped_lock lock(mutex_);
  versions_[version] = std::move(opened);
}

void ServedTables::keep(uint64_t version) {
  kept_ = at(version);
  {
    const std::scoped_lock lock(mutex_);
    versions_ = {{version, kept_}};
  }
  kept_->absorb_patches();
}

Tensor ServedTables::read(const wire::Serving& serving, std::span<const Value> values) {
  const std::shared_ptr<FollowedTables> tables = at(serving.version());
  const Table& table = tables->at(serving.read().table());
  if (values.empty()) fail("the request lacks its ids");
  check_value(values[0], dense({kDynamic}, DType::kInt64));
  const auto ids = values[0].data.read<int64_t>();
  Tensor rows(DType::kFloat32, {std::ssize(ids), table.width(0)});
  table.read(ids, 0,
             serving.read().zeros() ? Table::Missing::kZeros : Table::Missing::kInitialValue,
             rows.write<float>());
  return rows;
}

}  // namespace cleave
