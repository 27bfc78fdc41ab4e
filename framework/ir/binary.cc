#include "framework/ir/binary.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include "framework/base/error.h"
#include "framework/ir/format.h"
#include "framework/ir/program.pb.h"

namespace cleave {
namespace {

using google::protobuf::internal::WireFormatLite;
using google::protobuf::io::CodedInputStream;
using AttrMessages = google::protobuf::RepeatedPtrField<proto::Attr>;

constexpr uint64_t kMagic = 0x00657661656C6300;
constexpr std::string_view kStart("\x09\0cleave\0", 9);  // the magic field, serialized

void fill(proto::Attr& out, bool value) { out.set_flag(value); }
void fill(proto::Attr& out, int64_t value) { out.set_integer(value); }
void fill(proto::Attr& out, double value) { out.set_real(value); }
void fill(proto::Attr& out, const std::string& value) { out.set_text(value); }
void fill(proto::Attr& out, const Ints& all) {
  out.mutable_integers()->Add(all.begin(), all.end());
}
void fill(proto::Attr& out, const Reals& all) { out.mutable_reals()->Add(all.begin(), all.end()); }
void fill(proto::Attr& out, const Names& all) { out.mutable_texts()->Add(all.begin(), all.end()); }

void encode(const Attrs& attrs, AttrMessages* out) {
  for (const auto& [name, value] : attrs) {
    proto::Attr& message = *out->Add();
    message.set_name(name);
    std::visit([&](const auto& held) { fill(message, held); }, value);
  }
}

void encode(const Var& var, proto::Var* out) {
  out->set_name(var.name);
  out->set_role(static_cast<uint32_t>(var.role));
  out->set_kind(static_cast<uint32_t>(var.type.kind));
  out->set_dtype(static_cast<uint32_t>(var.type.dtype));
  out->mutable_shape()->Add(var.type.shape.begin(), var.type.shape.end());
  out->set_device("cpu");
  encode(var.attrs, out->mutable_attrs());
}

void encode(const Op& op, proto::Op* out) {
  out->set_type(op.type);
  out->mutable_inputs()->Add(op.inputs.begin(), op.inputs.end());
  out->mutable_outputs()->Add(op.outputs.begin(), op.outputs.end());
  encode(op.attrs, out->mutable_attrs());
}

// Checked here, so that no message ever quotes bytes that are not text.
std::string text(std::string bytes) {
  if (utf8_prefix(bytes) != bytes.size()) fail("the program has a string that is not UTF-8");
  return bytes;
}

Names texts(const google::protobuf::RepeatedPtrField<std::string>& all) {
  Names names;
  names.reserve(all.size());
  for (const std::string& bytes : all) names.push_back(text(bytes));
  return names;
}

Attr decode(const proto::Attr& attr) {
  if (attr.has_flag()) return attr.flag();
  if (attr.has_integer()) return attr.integer();
  if (attr.has_real()) return attr.real();
  if (attr.has_text()) return text(attr.text());
  if (!attr.reals().empty()) return Reals(attr.reals().begin(), attr.reals().end());
  if (!attr.texts().empty()) return texts(attr.texts());
  return Ints(attr.integers().begin(), attr.integers().end());
}

Attrs decode(const AttrMessages& messages) {
  check_attribute_count(messages.size());
  Attrs attrs;
  for (const proto::Attr& attr : messages) {
    if (attrs.has(text(attr.name()))) fail("the attribute '{}' is given twice", attr.name());
    attrs.set(attr.name(), decode(attr));
  }
  return attrs;
}

template <typename Enum>
Enum decode_enum(uint32_t number, Enum last, std::string_view what) {
  if (number > static_cast<uint32_t>(last)) fail("there is no {} number {}", what, number);
  return static_cast<Enum>(number);
}

Var decode(const proto::Var& var) {
  Type type{.kind = decode_enum(var.kind(), VarKind::kTable, "kind"),
            .dtype = decode_enum(var.dtype(), DType::kByte, "dtype")};
  for (const int64_t dim : var.shape()) {
    if (dim < kDynamic) fail("an axis cannot have the length {}", dim);
    type.shape.push_back(dim);
  }
  return {.name = text(var.name()),
          .role = decode_enum(var.role(), Role::kState, "role"),
          .type = type,
          .attrs = decode(var.attrs())};
}

[[noreturn]] void fail_damaged() { fail("the program is damaged or cut short"); }

// Two bytes of input can cost a hundred of memory, so the parts are counted before they are parsed.
void count_parts(CodedInputStream& in, size_t& parts) {
  constexpr int kFirstMessageField = 10;
  while (const uint32_t tag = in.ReadTag()) {
    const bool delimited =
        WireFormatLite::GetTagWireType(tag) == WireFormatLite::WIRETYPE_LENGTH_DELIMITED;
    if (delimited) check_program_parts(++parts);
    if (delimited && WireFormatLite::GetTagFieldNumber(tag) >= kFirstMessageField) {
      if (!in.IncrementRecursionDepth()) fail_damaged();
      const CodedInputStream::Limit outer = in.ReadLengthAndPushLimit();
      count_parts(in, parts);
      if (!in.DecrementRecursionDepthAndPopLimit(outer)) fail_damaged();
    } else if (!WireFormatLite::SkipField(&in, tag)) {
      fail_damaged();
    }
  }
}

void check_outline(std::string_view bytes) {
  constexpr int kDepth = 3;  // block, op, attribute
  check_program_bytes(bytes.size());
  if (!is_binary_program(bytes)) fail("this is not a Cleave program");
  bytes.remove_prefix(kStart.size());
  CodedInputStream in(reinterpret_cast<const uint8_t*>(bytes.data()),
                      static_cast<int>(bytes.size()));
  // The format comes first, because the rest of a newer one may mean anything.
  uint64_t format = 0;
  if (WireFormatLite::GetTagFieldNumber(in.ReadTag()) != proto::Program::kFormatFieldNumber ||
      !in.ReadVarint64(&format)) {
    fail_damaged();
  }
  check_program_format(static_cast<int64_t>(format));
  in.SetRecursionLimit(kDepth);
  size_t parts = 0;
  count_parts(in, parts);
}

}  // namespace

bool is_binary_program(std::string_view bytes) { return bytes.starts_with(kStart); }

std::string to_binary(const Program& program) {
  proto::Program message;
  message.set_magic(kMagic);
  message.set_format(kProgramFormat);
  encode(program.attrs, message.mutable_attrs());
  for (const Var& var : program.vars()) encode(var, message.add_vars());
  for (const Block& block : program.blocks) {
    proto::Block* out = message.add_blocks();
    out->set_name(block.name);
    for (const Op& op : block.ops) encode(op, out->add_ops());
  }
  message.set_complete(true);
  check_program_bytes(message.ByteSizeLong());
  return message.SerializeAsString();
}

Program parse_binary(std::string_view bytes) {
  check_outline(bytes);
  proto::Program message;
  if (!message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())) ||
      !message.complete()) {
    fail_damaged();
  }
  Program program;
  program.attrs = decode(message.attrs());
  for (const proto::Var& var : message.vars()) program.add_var(decode(var));
  for (const proto::Block& block : message.blocks()) {
    std::vector<Op>& ops = program.blocks.emplace_back(Block{.name = text(block.name())}).ops;
    for (const proto::Op& op : block.ops()) {
      ops.push_back({text(op.type()), texts(op.inputs()), texts(op.outputs()), decode(op.attrs())});
    }
  }
  return upgraded(std::move(program));
}

}  // namespace cleave
