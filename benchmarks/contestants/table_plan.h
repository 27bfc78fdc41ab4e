#pragma once

#include <string>

#include "engine/build/nn.h"
#include "engine/build/optim.h"
#include "engine/transpile.h"
#include "framework/base/error.h"
#include "framework/ir/binary.h"
#include "framework/ir/roles.h"
#include "rpc/wire/message.h"

namespace cleave::benchmarks {

// The one pserver's program for a model that is just a table, and what its trainers send it.
class TablePlan {
 public:
  TablePlan(int trainers, Mode mode, int64_t dim) : trainers_(trainers), mode_(mode), dim_(dim) {
    Builder builder;
    const Variable ids = builder.input("ids", {kBatch}, DType::kInt64);
    optim::adagrad(0.01).minimize(nn::mean(nn::lookup(builder.table("emb", dim), ids)));
    program_ =
        transpile(builder.program(), {.trainers = trainers, .mode = mode}).pserver_program(0);
  }

  [[nodiscard]] Message hello(int rank) const {
    Message message;
    wire::Hello& hello = *message.as_request().mutable_hello();
    hello.set_rank(rank);
    hello.set_trainers(trainers_);
    hello.set_pservers(1);
    return message;
  }

  [[nodiscard]] Message join() const {
    Message message{.values = {Tensor::of_bytes(to_binary(program_)), Tensor::of_bytes("")}};
    message.as_request().mutable_join()->set_fingerprint(program_.attrs.get<std::string>("plan"));
    return message;
  }

  // Pushes a gradient for some rows, and asks for the next.
  [[nodiscard]] Message step(int rank, const Tensor& ids, const Tensor& next_ids) const {
    const std::string sender = mode_ == Mode::kSync ? fmt::format(".trainer_{}", rank) : "";
    Tensor gradient;
    std::ranges::fill(gradient.reset<float>({ids.size(), dim_}), 0.01F);
    Message message{.values = {Tensor::scalar(1.0F), Value::sparse(ids, gradient), next_ids}};
    wire::Exchange& exchange = *message.as_request().mutable_exchange();
    exchange.set_phase(std::string(kStepPhase));
    exchange.set_waits(true);
    wire::Push& push = *exchange.add_pushes();
    push.add_names(kWeightVar + sender);
    push.add_names("emb@GRAD" + sender + ".pserver_0");
    exchange.add_prefetches("emb");
    return message;
  }

 private:
  int trainers_;
  Mode mode_;
  int64_t dim_;
  Program program_;
};

}  // namespace cleave::benchmarks
