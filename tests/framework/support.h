#pragma once

#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>

#include "framework/base/error.h"
#include "framework/base/file.h"
#include "framework/ir/text.h"

namespace cleave {

using testing::HasSubstr;

// The message of the Error that the call throws.
template <typename Call>
std::string error_of(Call call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

inline Program program_of(std::string_view lines) {
  return parse_text("cleave 1\n" + std::string(lines));
}

inline std::string content_of(const std::filesystem::path& path) {
  return read_file(path, size_t{1} << 30U);
}

inline void write_to(const std::filesystem::path& path, std::string_view content) {
  std::ofstream(path, std::ios::binary) << content;
}

// A fixture with an empty folder of its own.
class InFolder : public testing::Test {
 public:
  InFolder() { make_folder(folder); }
  ~InFolder() override { std::filesystem::remove_all(folder); }

  const std::filesystem::path folder = testing::TempDir() + "cleave-" + unique_suffix();
};

}  // namespace cleave
