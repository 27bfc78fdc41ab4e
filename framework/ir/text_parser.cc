#include <algorithm>
#include <charconv>
#include <optional>

#include "framework/base/error.h"
#include "framework/ir/format.h"
#include "framework/ir/text.h"
#include "framework/ir/text_syntax.h"
#include "framework/ir/verifier.h"

namespace cleave {
namespace {

template <typename T, typename... Options>
std::optional<T> to_number(std::string_view word, Options... options) {
  T value{};
  const char* first = std::to_address(word.begin());
  const char* last = std::to_address(word.end());
  const auto [end, error] = std::from_chars(first, last, value, options...);
  if (error != std::errc() || end != last) return std::nullopt;
  return value;
}

// The tokens of a text. A line end is one too, so nothing but next_line() moves past it.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : text_(text) {}

  // Where the token that was looked at last starts. Errors are reported there.
  [[nodiscard]] size_t mark() const { return mark_; }
  void rewind(size_t mark) { at_ = mark_ = mark; }

  [[nodiscard]] std::string place() const {
    const std::string_view before = text_.substr(0, mark_);
    const std::string_view line = before.substr(before.rfind('\n') + 1);
    const auto starts_character = [](unsigned char c) { return (c & 0xC0U) != 0x80U; };
    return fmt::format("line {}, column {}", std::ranges::count(before, '\n') + 1,
                       std::ranges::count_if(line, starts_character) + 1);
  }

  // The next token's first character; a comment and the end of the text look like a line end.
  char peek() {
    rewind(std::min(text_.find_first_not_of(" \t\r", at_), text_.size()));
    return at_ == text_.size() || text_[at_] == '#' ? '\n' : text_[at_];
  }

  bool take(char c) {
    if (peek() != c) return false;
    ++at_;
    return true;
  }

  void expect(char c) {
    if (!take(c)) fail_expecting(fmt::format("'{}'", c));
  }

  // Empty if no word follows.
  std::string_view word() {
    peek();
    while (at_ < text_.size() && syntax::is_word_char(text_[at_])) ++at_;
    return text_.substr(mark_, at_ - mark_);
  }

  bool take_word(std::string_view wanted) {
    if (word() == wanted) return true;
    at_ = mark_;
    return false;
  }

  bool at_name() { return peek() == '"' || syntax::is_word_char(peek()); }

  std::string name() {
    if (!at_name()) fail_expecting("a name");
    check_program_parts(++parts_);
    return peek() == '"' ? quoted() : std::string(word());
  }

  // Skips blank lines and comments. False at the end of the text.
  bool next_line() {
    while (peek() == '\n' && at_ < text_.size()) {
      at_ = std::min(text_.find('\n', at_), text_.size() - 1) + 1;
    }
    return at_ < text_.size();
  }

  void end_line() {
    if (peek() != '\n') fail_expecting("the end of the line");
  }

  [[noreturn]] void fail_expecting(std::string_view what) {
    constexpr size_t kMostShown = 40;
    at_ = mark_;
    if (peek() == '\n') fail("expected {}, found the end of the line", what);
    if (syntax::is_control(peek())) fail("expected {}, found a control character", what);
    std::string_view found = word().substr(0, kMostShown);
    for (size_t bytes = 1; found.empty(); ++bytes) {
      found = text_.substr(mark_, utf8_prefix(text_.substr(mark_, bytes)));
    }
    fail("expected {}, found '{}'", what, found);
  }

 private:
  std::string quoted() {
    std::string value;
    for (++at_; at_ < text_.size() && text_[at_] != '\n';) {
      const char c = text_[at_++];
      if (c == '"') return value;
      value += c == '\\' ? escaped() : c;
    }
    fail("this string has no closing quote");
  }

  char escaped() {
    const std::string_view rest = text_.substr(at_, 3);
    if (rest.starts_with('"') || rest.starts_with('\\')) return text_[at_++];
    if (rest.size() == 3 && rest[0] == 'x') {
      if (const auto code = to_number<uint8_t>(rest.substr(1), 16); code && *code < 0x80) {
        at_ += rest.size();
        return static_cast<char>(*code);
      }
    }
    rewind(at_ - 1);
    fail(R"(the escapes are \", \\ and \x00 to \x7f)");
  }

  std::string_view text_;
  size_t at_ = 0;
  size_t mark_ = 0;
  size_t parts_ = 0;
};

class Parser {
 public:
  explicit Parser(Scanner& in) : in_(&in) {}

  Program parse() {
    in_->next_line();
    if (!in_->take_word("cleave")) in_->fail_expecting("'cleave 1', which starts a program");
    check_program_format(number<int64_t>("the format's number"));
    in_->end_line();
    if (in_->next_line() && in_->take_word("program")) {
      program_.attrs = attrs();
      in_->end_line();
    }
    while (in_->next_line()) {
      statement();
      in_->end_line();
    }
    return std::move(program_);
  }

  [[nodiscard]] size_t start_of(const Malformed::Part& part) const {
    return (part.block ? op_starts_.at(*part.block) : var_starts_).at(part.position);
  }

 private:
  // No word is reserved: a keyword is one only if a name follows it.
  bool take_keyword(std::string_view keyword) {
    if (!in_->take_word(keyword)) return false;
    const size_t start = in_->mark();
    if (in_->at_name()) return true;
    in_->rewind(start);
    return false;
  }

  void statement() {
    if (take_keyword("block")) {
      program_.blocks.push_back({.name = in_->name()});
      op_starts_.emplace_back();
      in_->expect(':');
      return;
    }
    for (size_t role = 0; role < syntax::kRoles.size(); ++role) {
      if (!take_keyword(syntax::kRoles.at(role))) continue;
      const std::string name = in_->name();
      const size_t start = in_->mark();
      in_->expect(':');
      declare(name, start, static_cast<Role>(role));
      return;
    }
    if (program_.blocks.empty()) in_->fail_expecting("input, parameter, state or block");
    program_.blocks.back().ops.push_back(op());
  }

  void declare(const std::string& name, size_t start, Role role) {
    if (program_.has_var(name)) {
      in_->rewind(start);
      fail("'{}' is already declared", name);
    }
    Var var{.name = name, .role = role, .type = type()};
    if (in_->take_word("on")) in_->name();  // format 1 allows a device, which means nothing
    var.attrs = attrs();
    program_.add_var(std::move(var));
    var_starts_.push_back(start);
  }

  Op op() {
    Op op;
    op.type = in_->name();
    size_t start = in_->mark();
    if (in_->peek() != '(') {
      in_->rewind(start);
      op.outputs.push_back(output());
      while (in_->take(',')) op.outputs.push_back(output());
      in_->expect('=');
      op.type = in_->name();
      start = in_->mark();
    }
    op_starts_.back().push_back(start);
    in_->expect('(');
    items_until(')', [&] { op.inputs.push_back(in_->name()); });
    op.attrs = attrs();
    return op;
  }

  std::string output() {
    std::string name = in_->name();
    if (const size_t start = in_->mark(); in_->take(':')) declare(name, start, Role::kTemporary);
    return name;
  }

  Type type() {
    Type type;
    for (const VarKind kind : {VarKind::kRagged, VarKind::kSparseRows, VarKind::kTable}) {
      if (type.kind == VarKind::kDense && in_->take_word(to_string(kind))) type.kind = kind;
    }
    type.dtype = dtype();
    in_->expect('[');
    items_until(']', [&] { type.shape.push_back(axis()); });
    return type;
  }

  DType dtype() {
    for (const DType dtype : {DType::kFloat32, DType::kInt64, DType::kFloat64, DType::kByte}) {
      if (in_->take_word(to_string(dtype))) return dtype;
    }
    in_->fail_expecting("a type such as float32[batch, 4]");
  }

  int64_t axis() {
    if (in_->take('?')) return kDynamic;
    if (in_->take_word("batch")) return kBatch;
    const auto length = number<int64_t>("a length, batch or ?");
    if (length < 0) in_->fail_expecting("a length, batch or ?");
    return length;
  }

  Attrs attrs() {
    Attrs attrs;
    if (!in_->take('{')) return attrs;
    items_until('}', [&] {
      const std::string name = in_->name();
      if (attrs.has(name)) fail("the attribute '{}' is given twice", name);
      check_attribute_count(attrs.end() - attrs.begin() + 1);
      in_->expect('=');
      attrs.set(name, value());
    });
    return attrs;
  }

  Attr value() {
    if (in_->take('[')) return list();
    if (in_->peek() == '"') return in_->name();
    if (in_->take_word("true")) return true;
    if (in_->take_word("false")) return false;
    if (at_integer()) return number<int64_t>("an integer of 64 bits");
    return number<double>("a number, true, false, a quoted string or a list");
  }

  Attr list() {
    if (in_->peek() == '"') {
      Names names;
      items_until(']', [&] {
        if (in_->peek() != '"') in_->fail_expecting("a quoted string");
        names.push_back(in_->name());
      });
      return names;
    }
    Ints ints;
    Reals reals;
    items_until(']', [&] {
      if (reals.empty() && at_integer()) {
        ints.push_back(number<int64_t>("an integer of 64 bits"));
        return;
      }
      if (reals.empty()) reals.assign(ints.begin(), ints.end());
      reals.push_back(number<double>("a number"));
    });
    return reals.empty() ? Attr(std::move(ints)) : Attr(std::move(reals));
  }

  bool at_integer() {
    std::string_view word = in_->word();
    in_->rewind(in_->mark());
    if (word.starts_with('-')) word.remove_prefix(1);
    return !word.empty() && word.find_first_not_of("0123456789") == std::string_view::npos;
  }

  template <typename T>
  T number(std::string_view what) {
    const std::optional<T> value = to_number<T>(in_->word());
    if (!value) in_->fail_expecting(what);
    return *value;
  }

  template <typename Item>
  void items_until(char close, Item item) {
    while (!in_->take(close)) {
      item();
      if (!in_->take(',') && in_->peek() != close) {
        in_->fail_expecting(fmt::format("',' or '{}'", close));
      }
    }
  }

  Scanner* in_;
  Program program_;
  std::vector<size_t> var_starts_;
  std::vector<std::vector<size_t>> op_starts_;
};

}  // namespace

Program parse_text(std::string_view text, const OpRegistry* registry) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  check_program_bytes(text.size());
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  Scanner in(text);
  Parser parser(in);
  Program program;
  try {
    if (const size_t valid = utf8_prefix(text); valid != text.size()) {
      in.rewind(valid);
      fail("a program's text must be UTF-8");
    }
    program = upgraded(parser.parse());
  } catch (const Error& error) {
    fail("{}: {}", in.place(), error.what());
  }
  try {
    if (registry != nullptr) verify(program, *registry);
  } catch (const Malformed& error) {
    in.rewind(parser.start_of(error.part()));
    fail("{}: {}", in.place(), error.what());
  }
  return program;
}

}  // namespace cleave
