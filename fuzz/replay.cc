// Runs a fuzz target once on each file of a folder.
#include <filesystem>

#include "framework/base/file.h"
#include "fuzz/fuzzer.h"

int main(int argc, char** argv) {
  cleave::require(argc == 2, "the one argument is a folder");
  cleave::require(!std::filesystem::is_empty(argv[1]), "the folder has inputs");
  for (const auto& entry : std::filesystem::directory_iterator(argv[1])) {
    fmt::print(stderr, "{}\n", entry.path().string());
    const std::string input = cleave::read_file(entry, cleave::kMaxProgramBytes);
    LLVMFuzzerTestOneInput(reinterpret_cast<const uint8_t*>(input.data()), input.size());
  }
}
