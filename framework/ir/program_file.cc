#include "framework/ir/program_file.h"

#include "framework/base/error.h"
#include "framework/ir/binary.h"
#include "framework/ir/format.h"
#include "framework/ir/text.h"
#include "framework/storage/file.h"

namespace cleave {

Program parse_program(std::string_view bytes) {
  return is_binary_program(bytes) ? parse_binary(bytes) : parse_text(bytes);
}

void save_program(const Program& program, const std::filesystem::path& path) {
  const std::string bytes = path.extension() == ".txt" ? to_text(program) : to_binary(program);
  check_program_bytes(bytes.size());
  replace_file(path, bytes);
}

Program load_program(const std::filesystem::path& path) {
  const std::string bytes = read_file(path, kMaxProgramBytes);
  try {
    return parse_program(bytes);
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

}  // namespace cleave
