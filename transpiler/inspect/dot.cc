#include "transpiler/inspect/dot.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <tuple>

#include "framework/ir/format.h"
#include "framework/ir/roles.h"
#include "framework/ir/service.h"
#include "transpiler/analysis/analysis.h"
#include "transpiler/inspect/explain.h"
#include "transpiler/inspect/transfers.h"
#include "transpiler/pass.h"

namespace cleave {
namespace {

constexpr int kMostPservers = 4;
constexpr size_t kMostLines = 16;
constexpr size_t kMostLineBytes = 64;

// Graphviz reads backslash escapes and HTML entities inside a quoted label.
std::string escaped(std::string_view text) {
  std::string result;
  for (const char c : text) {
    if (c == '"' || c == '\\') result += '\\';
    result += c;
    if (c == '&') result += "amp;";
  }
  return result;
}

// Left-aligned lines, in quotes.
std::string label(Names lines) {
  if (lines.size() > kMostLines) {
    const size_t hidden = lines.size() - kMostLines + 1;
    lines.resize(kMostLines);
    lines.back() = fmt::format("... {} more", hidden);
  }
  std::string text;
  for (const std::string_view line : lines) {
    const std::string_view start = line.substr(0, kMostLineBytes);
    text += escaped(start.substr(0, utf8_prefix(start)));
    text += line.size() > start.size() ? "...\\l" : "\\l";
  }
  return '"' + text + '"';
}

Names lines_of(const Block& block) {
  Names lines;
  for (const Op& op : block.ops) {
    // The line may be cut, and the op's type should survive that.
    const std::string outputs = fmt::format("{}", fmt::join(op.outputs, ", "));
    const bool too_many = op.outputs.size() > 1 && outputs.size() > kMostLineBytes / 2;
    lines.push_back(fmt::format("  {}{}{}({})", too_many ? op.outputs[0] + ", ..." : outputs,
                                op.outputs.empty() ? "" : " = ", op.type,
                                fmt::join(op.inputs, ", ")));
  }
  lines.insert(lines.begin(), block.name + ":");
  return lines;
}

// The nodes are named like trainer_b2, after the role and the block's index.
struct Drawn {
  std::string id;
  Program program;

  [[nodiscard]] std::string node(const Block* block) const {
    return fmt::format("{}_b{}", id, block - program.blocks.data());
  }

  [[nodiscard]] std::string cluster(const std::string& title, std::string_view colour) const {
    std::string text = fmt::format("  subgraph cluster_{} {{\n    label=\"{}\"; bgcolor=\"{}\";\n",
                                   id, title, colour);
    for (const Block& block : program.blocks) {
      if (block.ops.empty() || block.name == kServeBlock || block.name == kFlushBlock) continue;
      text += fmt::format("    {} [label={}];\n", node(&block), label(lines_of(block)));
    }
    return text + "  }\n";
  }
};

std::string messages(const Drawn& trainer, const std::vector<Transfer>& transfers,
                     const Drawn& pserver, int number) {
  static constexpr std::array kStyles{R"(color="#c0392b", fontcolor="#c0392b")",
                                      R"(color="#1f618d", fontcolor="#1f618d", dir=back)",
                                      R"(color="#1e8449", fontcolor="#1e8449", dir=both)"};
  std::map<std::tuple<std::string, std::string, Transfer::Kind>, Names> edges;
  const std::string constants = pserver.id + "_constants";
  const Service service(pserver.program);
  const Mentions readers(pserver.program, &Op::inputs);
  const Mentions writers(pserver.program, &Op::outputs);
  // Where on the pserver a value ends or begins. Null for a variable that no block changes.
  const auto far_end = [&](const Transfer& transfer) {
    if (transfer.kind == Transfer::kPrefetch) return service.prefetch_by_table.at(transfer.name);
    const Mentions& mentions = transfer.kind == Transfer::kSend ? readers : writers;
    const std::set<const Block*>& blocks = mentions.of(transfer.name).blocks;
    return blocks.empty() ? nullptr : *blocks.begin();
  };
  std::string text;
  for (const Transfer& transfer : transfers) {
    if (transfer.pserver != number) continue;
    const Block* block = far_end(transfer);
    if (block == nullptr && text.empty()) {
      text = fmt::format("  subgraph cluster_{} {{ {} [label=\"never updated\"]; }}\n", pserver.id,
                         constants);
    }
    edges[{trainer.node(trainer.program.find_block(transfer.block)),
           block == nullptr ? constants : pserver.node(block), transfer.kind}]
        .push_back(transfer.kind == Transfer::kPrefetch ? "rows of " + transfer.name
                                                        : transfer.name);
  }
  for (const auto& [ends, names] : edges) {
    const auto& [near, far, kind] = ends;
    text += fmt::format("  {} -> {} [label={}, {}];\n", near, far, label(names), kStyles.at(kind));
  }
  return text;
}

}  // namespace

std::string to_dot(const Plan& plan) {
  const PlanOptions& options = plan.options();
  std::string text = fmt::format(
      "digraph plan {{\n"
      "  label=\"{}\"; labelloc=t; rankdir=LR; fontname=Helvetica; nodesep=0.15;\n"
      "  node [shape=box, style=filled, fillcolor=white, fontname=Courier, fontsize=10];\n"
      "  edge [fontname=Courier, fontsize=10];\n",
      title_of(plan));
  const Drawn trainer{"trainer", plan.trainer_program(0)};
  text += trainer.cluster(fmt::format("trainer 0 of {}", options.trainers), "#eaf2f8");
  const std::vector<Transfer> transfers = transfers_of(trainer.program);
  for (int number = 0; number < std::min(options.pservers, kMostPservers); ++number) {
    const Drawn pserver{fmt::format("pserver{}", number), plan.pserver_program(number)};
    text += pserver.cluster(fmt::format("pserver {} of {}", number, options.pservers), "#fef5e7");
    text += messages(trainer, transfers, pserver, number);
  }
  return text + "}\n";
}

}  // namespace cleave
