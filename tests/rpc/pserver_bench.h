#pragma once

#include <map>
#include <string>
#include <vector>

#include "engine/build/all_ops.h"
#include "engine/build/nn.h"
#include "engine/build/optim.h"
#include "engine/transpile.h"
#include "framework/ir/binary.h"
#include "framework/ir/roles.h"
#include "rpc/server/pserver.h"

namespace cleave {

// A Pserver, to which the caller speaks as two trainers (links 1 and 2) and as strangers.
class PserverBench final : private Network {
 public:
  // For pserver 0 of a model with a matrix, a matrix that is looked up, and a bounded table.
  static Program make_program(Mode mode, std::optional<double> clip_norm = {}, int pservers = 1) {
    Builder builder;
    const Variable ids = builder.input("ids", {kBatch}, DType::kInt64);
    const Variable rows = nn::lookup(builder.table("emb", 2, {.num_rows = 100}), ids) +
                          nn::lookup(builder.parameter("small", {100, 2}), ids);
    const Variable loss = nn::mean(nn::matmul(rows, builder.parameter("w", {2, 1})));
    optim::adagrad(0.1, {}, {.clip_norm = clip_norm}).minimize(loss);
    return transpile(builder.program(), {.trainers = 2, .pservers = pservers, .mode = mode})
        .pserver_program(0);
  }

  PserverBench(const Program& program, const std::filesystem::path& storage)
      : pserver_(*this, {.address = "here", .storage = storage}, all_ops()), program_(&program) {}

  [[nodiscard]] Pserver& pserver() { return pserver_; }

  static Message hello(int rank, int pservers = 1) {
    Message message;
    wire::Hello& hello = *message.as_request().mutable_hello();
    hello.set_rank(rank);
    hello.set_trainers(2);
    hello.set_pservers(pservers);
    return message;
  }

  [[nodiscard]] Message join() const {
    Message message{.values = {Tensor::of_bytes(to_binary(*program_)), Tensor::of_bytes("")}};
    message.as_request().mutable_join()->set_fingerprint(program_->attrs.get<std::string>("plan"));
    return message;
  }

  // Pulls w, and two rows of emb.
  static Message pull() {
    Message message{.values = {Tensor::of<int64_t>({2}, {3, 7})}};
    message.as_request().mutable_exchange()->add_recvs("w");
    message.as_request().mutable_exchange()->add_prefetches("emb");
    return message;
  }

  // Gradients of ones, for those two rows.
  [[nodiscard]] Message push(int rank) const {
    Message message;
    wire::Exchange& exchange = *message.as_request().mutable_exchange();
    exchange.set_phase(std::string(kStepPhase));
    wire::Push& push = *exchange.add_pushes();
    const std::string others = fmt::format(".trainer_{}", 1 - rank);
    for (const Var& var : program_->vars()) {
      if (var.role != Role::kInput || var.name.ends_with("@IDS")) continue;
      if (var.name.find(others) != std::string::npos) continue;
      const bool sparse = var.type.kind == VarKind::kSparseRows;
      Tensor ones(var.type.dtype, sparse ? var.type.shape.with_rows(2) : var.type.shape);
      std::ranges::fill(ones.writable_bytes(), std::byte{0});
      if (ones.dtype() == DType::kFloat32) std::ranges::fill(ones.write<float>(), 1.0F);
      push.add_names(var.name);
      message.values.push_back(sparse ? Value::sparse(Tensor::of<int64_t>({2}, {3, 7}), ones)
                                      : Value(ones));
    }
    return message;
  }

  static Message write_slice(int64_t first_row, std::vector<Value> values) {
    Message message{.values = std::move(values)};
    wire::WriteSlice& write = *message.as_request().mutable_command()->mutable_write_slice();
    write.set_variable("w");
    write.set_first_row(first_row);
    return message;
  }

  // What the pserver then sends on that link, or an empty message.
  Message tell(Link link, Message message) {
    last_.erase(link);
    pserver_.handle({link, std::move(message)});
    return last_[link];
  }

  // What the pserver sends on that link once that much time has passed.
  Message wait(Link link, Seconds duration) {
    now_ += duration;
    pserver_.tick();
    return last_[link];
  }

  void silence(Link link) { silent_ = link; }

  void admit_trainers() {
    for (const int rank : {0, 1}) {
      tell(rank + 1, hello(rank, static_cast<int>(program_->attrs.get<int64_t>("pservers"))));
      tell(rank + 1, join());
    }
  }

 private:
  Link connect(const std::string& /*address*/) override { return 0; }
  void send(Link link, Message message) override { last_[link] = std::move(message); }
  void close(Link /*link*/) override {}
  LinkHealth health(Link link) override { return {.connected = link != silent_}; }
  std::optional<LinkEvent> next(Seconds /*patience*/) override { return std::nullopt; }
  Seconds now() override { return now_; }
  void report(const std::string& /*line*/) override {}

  Seconds now_ = 0;
  Link silent_ = 0;
  Pserver pserver_;
  const Program* program_;
  std::map<Link, Message> last_;
};

}  // namespace cleave
