#include "rpc/client/remote_state.h"

#include "framework/base/error.h"
#include "framework/base/file.h"
#include "framework/checkpoints/checkpoint.h"
#include "framework/ir/binary.h"
#include "framework/runtime/routes.h"
#include "framework/runtime/variables.h"
#include "framework/tables/row_dtype.h"
#include "framework/tables/sharding.h"
#include "rpc/cluster/coordinator.h"
#include "rpc/wire/marks.h"

namespace cleave::remote {
namespace {

namespace fs = std::filesystem;

// The request that `fill` makes of an empty command, and of an empty query.
Message command(const auto& fill, std::vector<Value> values = {}) {
  Message request{.values = std::move(values)};
  fill(*request.as_request().mutable_command());
  return request;
}

Message query(const auto& fill, std::vector<Value> values = {}) {
  Message request{.values = std::move(values)};
  fill(*request.as_request().mutable_query());
  return request;
}

wire::Reply ask_ledger(PlanClient& client, const auto& fill) {
  return client.ask_coordinator(query(fill), "a query").header.reply();
}

// Gives each pserver's request its part.
void add_parts(PlanClient::Requests& requests, std::vector<Value> parts) {
  for (auto& [pserver, request] : requests) request.values.push_back(std::move(parts[pserver]));
}

void send_writes(PlanClient& client, PlanClient::Requests requests) {
  requests.emplace_back(Coordinator::kPserver, query([](auto& to) { to.mutable_note_write(); }));
  client.ask(std::move(requests), "write");
}

}  // namespace

Tensor read(PlanClient& client, const std::string& name) {
  // Copies on several pservers are equal, and count once.
  std::map<int64_t, Tensor> by_first_row;
  const Message request = command([&](auto& to) { to.set_read_slices(name); });
  for (const Message& reply : client.ask(client.to_all(request), "read")) {
    for (size_t i = 0; const int64_t first_row : reply.header.reply().slices().first_rows()) {
      by_first_row.try_emplace(first_row, reply.values.at(i++).data);
    }
  }
  if (by_first_row.empty()) fail("no pserver holds '{}'", name);
  std::vector<Tensor> slices;
  slices.reserve(by_first_row.size());
  for (const auto& [first_row, slice] : by_first_row) slices.push_back(slice);
  return concat_rows(slices);
}

static Tensor read_table(PlanClient& client, const std::string& table, uint32_t shards,
                         std::span<const int64_t> ids) {
  const Routes routes = Routes::by_hash(ids, client.session().pservers(), shards);
  auto requests = client.to_all(command([&](auto& to) { to.set_read_rows(table); }));
  add_parts(requests, routes.split(Tensor::of<int64_t>({std::ssize(ids)}, ids)));
  std::vector<Tensor> parts;
  for (const Message& reply : client.ask(std::move(requests), "read")) {
    parts.push_back(reply.values.at(0).data);
  }
  return routes.merge(parts, parts[0].row_size());
}

Tensor read_table(PlanClient& client, const std::string& table, std::span<const int64_t> ids) {
  const Message reply =
      client.ask_coordinator(command([&](auto& to) { to.set_count_shards(table); }), "read");
  const auto shards = std::clamp<int64_t>(reply.header.reply().count(), 1, kLogicalShards);
  return read_table(client, table, shards, ids);
}

Tensor read_rows(PlanClient& client, const Program& program, const std::string& name,
                 std::span<const int64_t> ids) {
  return variables::read_rows(program, name, ids, [&](const Var& var) {
    if (!var.is_table()) return read(client, name);
    return read_table(client, name, variables::like_its_table(program, var).shards(), ids);
  });
}

int64_t row_count(PlanClient& client, const std::string& table) {
  const Message request = command([&](auto& to) { to.set_count_rows(table); });
  int64_t rows = 0;
  for (const Message& reply : client.ask(client.to_all(request), "row_count")) {
    rows += reply.header.reply().count();
  }
  return rows;
}

int64_t latest_epoch(PlanClient& client) {
  return ask_ledger(client, [](auto& to) { to.mutable_latest_epoch(); }).count();
}

wire::Pass open_pass(PlanClient& client, const std::string& source, const std::string& former,
                     const wire::Deal& cut) {
  wire::OpenPass open;
  open.set_source(source);
  open.set_former_name(former);
  *open.mutable_cut() = cut;
  return ask_ledger(client, [&](auto& to) { *to.mutable_open_pass() = open; }).pass();
}

wire::Pass deal(PlanClient& client, const std::string& source, const wire::Deal& cut,
                bool restart) {
  wire::DealPass deal;
  deal.set_source(source);
  *deal.mutable_cut() = cut;
  deal.set_restart(restart);
  return ask_ledger(client, [&](auto& to) { *to.mutable_deal_pass() = deal; }).pass();
}

void begin_train(PlanClient& client, uint64_t call) {
  ask_ledger(client, [&](auto& to) { to.set_begin_train(call); });
}

void note_last_epoch(PlanClient& client, int64_t epoch) {
  ask_ledger(client, [&](auto& to) { to.set_note_last_epoch(epoch); });
}

int64_t passes_of(PlanClient& client, uint64_t hash) {
  return ask_ledger(client, [&](auto& to) { to.set_passes_of(hash); }).count();
}

std::optional<Marks> read_marks(PlanClient& client, const std::string& stream) {
  const Message reply =
      client.ask_coordinator(query([&](auto& to) { to.set_read_marks(stream); }), "a query");
  if (reply.header.reply().yes()) return std::nullopt;
  wire::Position position;
  if (!position.ParseFromString(std::string(reply.values.at(0).data.as_bytes_view()))) {
    fail("the reply has malformed marks");
  }
  Marks marks;
  move_marks(position, marks);
  return marks;
}

void note_call(PlanClient& client, const std::string& call) {
  ask_ledger(client, [&](auto& to) { to.set_note_call(call); });
}

bool recall(PlanClient& client, const std::string& call) {
  return ask_ledger(client, [&](auto& to) { to.set_recall(call); }).yes();
}

Tensor part_for(const Slice& slice, const Tensor& whole) {
  const bool is_whole = slice.suffix.empty() || whole.shape().rank() == 0;
  return is_whole ? whole : whole.slice_rows(slice.first_row, slice.rows);
}

void write(PlanClient& client, const std::string& name, const Tensor& value,
           std::span<const Slice> slices) {
  const auto request_for = [&](const Slice& slice) {
    const auto fill = [&](wire::Command& to) {
      to.mutable_write_slice()->set_variable(name);
      to.mutable_write_slice()->set_first_row(value.shape().rank() == 0 ? 0 : slice.first_row);
    };
    return command(fill, {part_for(slice, value)});
  };
  PlanClient::Requests requests;
  if (slices.empty()) requests = client.to_all(request_for({}));
  for (const Slice& slice : slices) requests.emplace_back(slice.pserver, request_for(slice));
  send_writes(client, std::move(requests));
}

void write_rows(PlanClient& client, const Var& table, const Tensor& ids, const Tensor& rows) {
  check_range(table.name, dtype_of_rows(table), rows.read<float>());
  check_quotas(table, ids.read<int64_t>());
  const Routes routes =
      Routes::by_hash(ids.read<int64_t>(), client.session().pservers(), table.shards());
  auto requests = client.to_all(command([&](auto& to) { to.set_check_room(table.name); }));
  add_parts(requests, routes.split(ids));
  client.ask(requests, "write");
  const std::vector<Value> parts = routes.split(Value::sparse(ids, rows));
  for (auto& [pserver, request] : requests) {
    request.as_request().mutable_command()->set_write_rows(table.name);
    request.values.emplace_back(parts[pserver].data);
  }
  send_writes(client, std::move(requests));
}

fs::path absolute_folder(const fs::path& folder) {
  if (folder.empty()) fail("a checkpoint's folder cannot be an empty path");
  return absolute_path(folder);
}

bool claim(PlanClient& client, const fs::path& folder) {
  const Message request = query([&](auto& to) { to.set_claim(folder.native()); });
  return client.ask_coordinator(request, "load").header.reply().yes();
}

FoundSave latest_save(PlanClient& client, const fs::path& folder) {
  const Message reply =
      client.ask_coordinator(query([&](auto& to) { to.set_find_save(folder.native()); }), "load");
  return {reply.values.at(0).data.as_bytes_view(),
          parse_binary(reply.values.at(1).data.as_bytes_view())};
}

Tensor read_saved(PlanClient& client, const FoundSave& save, const std::string& name) {
  const auto fill = [&](wire::Query& to) {
    to.mutable_read_saved()->set_folder(save.path.native());
    to.mutable_read_saved()->set_variable(name);
  };
  const Value value = client.ask_coordinator(query(fill), "load").values.at(0);
  check_value(value, save.source.var(name).type);
  return value.data;
}

std::string read_attachment(PlanClient& client, const fs::path& folder) {
  const Message request = query([&](auto& to) { to.set_read_attachment(folder.native()); });
  return std::string(client.ask_coordinator(request, "load").values.at(0).data.as_bytes_view());
}

void load(PlanClient& client, const FoundSave& save, const Program& source,
          const std::optional<Names>& only, std::span<const uint64_t> with_plans) {
  wire::Load load;
  load.set_folder(save.path.native());
  load.mutable_with_plans()->Add(with_plans.begin(), with_plans.end());
  if (only) load.mutable_only()->mutable_variables()->Add(only->begin(), only->end());
  const Message check = command([&](auto& to) { *to.mutable_check_load() = load; },
                                {Tensor::of_bytes(to_binary(source))});
  client.ask(client.to_all(check), "load");
  try {
    client.ask(client.to_all(command([&](auto& to) { *to.mutable_load() = load; })), "load");
  } catch (const Error& error) {
    // Some pservers may have loaded, and others not.
    client.session().abort_and_throw(error.what());
  }
  ask_ledger(client, [](auto& to) { to.mutable_let_go(); });
}

}  // namespace cleave::remote
