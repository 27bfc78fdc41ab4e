#include "rpc/client/rpc_ops.h"

#include <array>
#include <map>

#include "framework/base/error.h"
#include "framework/ir/grad_builder.h"
#include "framework/ir/roles.h"
#include "framework/ir/structural_ops.h"

namespace cleave {
namespace {

void check_pserver(const ShapeContext& op) {
  const int64_t pserver = op.attrs().get<int64_t>("pserver");
  if (pserver < 0 || pserver > kAnyNumber) fail("there is no pserver {}", pserver);
}

int pserver_of(const KernelContext& op) {
  return static_cast<int>(op.attrs().get<int64_t>("pserver"));
}

Outbox& outbox_of(const KernelContext& op) {
  auto* outbox = dynamic_cast<Outbox*>(op.options().endpoint);
  if (outbox == nullptr) fail("only a trainer of a plan can talk to pservers");
  return *outbox;
}

void infer_send(ShapeContext& op) {
  check_pserver(op);
  if (op.attrs().get<std::string>("phase").empty()) fail("the phase cannot be empty");
  if (std::ssize(op.attrs().get<Names>("names")) != op.inputs()) {
    fail("there must be one name for each input");
  }
  for (int i = 0; i < op.inputs(); ++i) {
    if (op.input_var(i).is_table()) fail("a table cannot be sent");
  }
}

void run_send(KernelContext& op) {
  Outbox& outbox = outbox_of(op);
  const auto& phase = op.attrs().get<std::string>("phase");
  if (!outbox.sends.empty() && outbox.phase != phase) {
    fail("one exchange cannot carry both the phases '{}' and '{}'", outbox.phase, phase);
  }
  outbox.phase = phase;
  const auto& names = op.attrs().get<Names>("names");
  for (int i = 0; i < op.inputs(); ++i) {
    outbox.sends.push_back({pserver_of(op), &names[i], op.input(i)});
  }
}

void run_recv(KernelContext& op) {
  for (int i = 0; i < op.outputs(); ++i) {
    op.output(i) = {};
    outbox_of(op).recvs.push_back(
        {pserver_of(op), &op.output_var(i), op.attrs().flag("frozen"), &op.output(i)});
  }
}

constexpr OpDef kSend{
    .name = ops::kSend,
    .max_inputs = kAnyNumber,
    .traits = kHasEffect,
    .infer = infer_send,
    .kernel = run_send,
};

void run_send_ahead(KernelContext& op) {
  const Outbox& outbox = outbox_of(op);
  if (!outbox.send_ahead) return;
  std::map<int64_t, std::vector<Value>> values;
  for (int i = 0; const int64_t pserver : op.attrs().get<Ints>("pservers")) {
    values[pserver].emplace_back(op.input(i++).data);
  }
  for (auto& [pserver, own] : values) outbox.send_ahead(static_cast<int>(pserver), std::move(own));
}

constexpr OpDef kSendAhead{
    .name = ops::kSendAhead,
    .max_inputs = kAnyNumber,
    .traits = kHasEffect,
    .infer =
        [](ShapeContext& op) {
          if (std::ssize(op.attrs().get<Ints>("pservers")) != op.inputs()) {
            fail("there must be one pserver for each input");
          }
          for (int i = 0; i < op.inputs(); ++i) {
            if (op.input_var(i).is_table()) fail("a table cannot be sent");
          }
        },
    .kernel = run_send_ahead,
};

constexpr OpDef kRecv{
    .name = ops::kRecv,
    .min_inputs = 0,
    .traits = kHasEffect,
    .infer =
        [](ShapeContext& op) {
          check_pserver(op);
          std::ignore = op.attrs().flag("frozen");
          op.add_declared_outputs();
        },
    .kernel = run_recv,
};

constexpr OpDef kPrefetch{
    .name = ops::kPrefetch,
    .traits = kHasEffect,
    .infer =
        [](ShapeContext& op) {
          check_pserver(op);
          std::ignore = op.attrs().get<std::string>("table");
          if (op.input(0) != dense({kDynamic}, DType::kInt64)) fail("the ids must be int64[?]");
          op.add_declared_outputs();
          if (op.outputs().size() != 1) fail("there must be one output");
        },
    .kernel =
        [](KernelContext& op) {
          op.output() = {};
          outbox_of(op).prefetches.push_back({pserver_of(op), &op.attrs().get<std::string>("table"),
                                              op.input(0).data, op.output_var().type,
                                              &op.output()});
        },
};

constexpr OpDef kExchange{
    .name = ops::kExchange,
    .min_inputs = 0,
    .traits = kHasEffect,
    .infer = [](ShapeContext&) {},
    .kernel =
        [](KernelContext& op) {
          outbox_of(op);
          op.stop();
        },
};

constexpr OpDef kReduce{
    .name = ops::kReduce,
    .max_inputs = kAnyNumber,
    .traits = kHasEffect,
    .infer =
        [](ShapeContext& op) {
          infer_send(op);
          for (int i = 0; i < op.inputs(); ++i) op.add_output(op.input(i));
        },
    .gradient =
        [](GradBuilder& g) {
          for (int i = 0; i < g.inputs(); ++i) {
            if (std::string grad = g.grad(i); !grad.empty()) g.add_grad(i, std::move(grad));
          }
        },
    .kernel =
        [](KernelContext& op) {
          run_send(op);
          run_recv(op);
          op.stop();
        },
};

void run_all_reduce(KernelContext& op) {
  struct Scratch {
    std::string part;
    Var total;
  };
  auto& [part, total] = op.scratch<Scratch>();
  const Round round(op.attrs().get<int64_t>("round"));
  part = round.part_of(op.attrs().get<int64_t>("trainer"));
  total = {.name = round.total, .type = op.output_var().type};
  Outbox& outbox = outbox_of(op);
  outbox.phase = round.phase;
  outbox.sends.push_back({0, &part, op.input(0)});
  op.output() = {};
  outbox.recvs.push_back({0, &total, false, &op.output()});
  op.stop();
}

constexpr OpDef kAllReduce{
    .name = ops::kAllReduce,
    .traits = kHasEffect,
    .infer =
        [](ShapeContext& op) {
          for (const char* name : {"round", "trainer"}) std::ignore = op.attrs().get<int64_t>(name);
          if (op.input(0).kind != VarKind::kDense) fail("the input must be dense");
          op.add_output(op.input(0));
        },
    .gradient =
        [](GradBuilder& g) { g.add_grad(0, g.emit(ops::kAllReduce, {g.grad()}, g.attrs())); },
    .kernel = run_all_reduce,
};

// The pserver reads this op's attributes, and runs the blocks that they name.
constexpr OpDef kListenAndServe{
    .name = ops::kListenAndServe,
    .min_inputs = 0,
    .traits = kHasEffect,
    .infer =
        [](ShapeContext& op) {
          for (const char* name : {"phases", "grad_to_block", "prefetch"}) {
            std::ignore = op.attrs().get<Names>(name);
          }
        },
    .kernel = [](KernelContext&) { fail("only a pserver can run listen_and_serve"); },
};

}  // namespace

void add_rpc_ops(OpRegistry& registry) {
  registry.add(std::array{&kSend, &kSendAhead, &kRecv, &kPrefetch, &kExchange, &kReduce,
                          &kAllReduce, &kListenAndServe});
}

}  // namespace cleave
