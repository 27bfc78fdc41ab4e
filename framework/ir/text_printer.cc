#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "framework/ir/format.h"
#include "framework/ir/text.h"
#include "framework/ir/text_syntax.h"

namespace cleave {
namespace {

template <typename Range, typename Print>
std::string listed(const Range& items, Print print) {
  std::string text;
  const char* separator = "";
  for (const auto& item : items) {
    text += std::exchange(separator, ", ");
    text += print(item);
  }
  return text;
}

std::string literal(bool value) { return value ? "true" : "false"; }
std::string literal(int64_t value) { return std::to_string(value); }

std::string literal(double value) {
  const std::string shortest = fmt::format("{}", value);
  const bool looks_integer = shortest.find_first_not_of("-0123456789") == std::string::npos;
  return looks_integer ? shortest + ".0" : shortest;
}

std::string literal(const std::string& value) {
  std::string text = "\"";
  for (const char c : value) {
    if (syntax::is_control(c)) {
      text += fmt::format("\\x{:02x}", static_cast<int>(c));
      continue;
    }
    if (c == '"' || c == '\\') text += '\\';
    text += c;
  }
  return text + '"';
}

template <typename T>
std::string literal(const std::vector<T>& items) {
  return "[" + listed(items, [](const T& item) { return literal(item); }) + "]";
}

std::string name_text(const std::string& name) {
  return !name.empty() && std::ranges::all_of(name, syntax::is_word_char) ? name : literal(name);
}

std::string attrs_suffix(const Attrs& attrs) {
  if (attrs.empty()) return "";
  const auto print = [](const Attrs::Entry& entry) {
    return name_text(entry.first) + " = " + to_text(entry.second);
  };
  return " {" + listed(attrs, print) + "}";
}

std::string declaration(const Var& var) {
  return fmt::format("{}: {}{}", name_text(var.name), to_string(var.type), attrs_suffix(var.attrs));
}

// Declares the temporaries among the outputs that `declared` lacks, and adds them to it.
std::string op_line(const Program& program, const Op& op, std::set<std::string_view>& declared) {
  const std::string outputs = listed(op.outputs, [&](const std::string& name) {
    const bool declares = program.has_var(name) && program.var(name).role == Role::kTemporary &&
                          declared.insert(name).second;
    return declares ? declaration(program.var(name)) : name_text(name);
  });
  return fmt::format("{}{}{}({}){}", outputs, op.outputs.empty() ? "" : " = ", name_text(op.type),
                     listed(op.inputs, name_text), attrs_suffix(op.attrs));
}

}  // namespace

std::string to_text(const Attr& attr) {
  return std::visit([](const auto& held) { return literal(held); }, attr);
}

std::string to_text(const Program& program, const Op& op) {
  std::set<std::string_view> declared;
  return op_line(program, op, declared);
}

std::string to_text(const Program& program) {
  std::set<std::string_view> declared;
  std::string blocks;
  for (const Block& block : program.blocks) {
    blocks += fmt::format("\nblock {}:\n", name_text(block.name));
    for (const Op& op : block.ops) blocks += "  " + op_line(program, op, declared) + "\n";
  }
  std::string text = fmt::format("cleave {}\n", kProgramFormat);
  if (!program.attrs.empty()) text += "program" + attrs_suffix(program.attrs) + "\n";
  const char* gap = "\n";
  for (const Var& var : program.vars()) {
    if (declared.contains(var.name)) continue;
    text += fmt::format("{}{} {}\n", std::exchange(gap, ""),
                        syntax::kRoles.at(static_cast<size_t>(var.role)), declaration(var));
  }
  return text + blocks;
}

}  // namespace cleave
