#include "framework/ir/program_file.h"

#include "framework/base/drafts.h"
#include "framework/base/error.h"
#include "framework/base/file.h"
#include "framework/ir/binary.h"
#include "framework/ir/format.h"
#include "framework/ir/text.h"
#include "framework/ir/verifier.h"

namespace cleave {

Program parse_program(std::string_view bytes, const OpRegistry* registry) {
  if (!is_binary_program(bytes)) return parse_text(bytes, registry);
  Program program = parse_binary(bytes);
  if (registry != nullptr) verify(program, *registry);
  return program;
}

void save_program(const Program& program, const std::filesystem::path& path) {
  const std::string bytes = path.extension() == ".txt" ? to_text(program) : to_binary(program);
  check_program_bytes(bytes.size());
  const Drafts drafts(path.parent_path());
  const std::string name = path.filename();
  if (name.empty()) fail("cannot save a program as {}, which names a folder", path.string());
  File::create(drafts.path_of(name)).write(0, std::as_bytes(std::span(bytes)));
  drafts.publish({&name, 1});
}

Program load_program(const std::filesystem::path& path, const OpRegistry* registry) {
  const std::string bytes = read_file(path, kMaxProgramBytes);
  try {
    return parse_program(bytes, registry);
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

}  // namespace cleave
