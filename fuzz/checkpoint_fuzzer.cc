// The input is a save's manifest, a line "---", and its program's text. This target puts the
// checksums right and makes files of the listed sizes, or nothing would get past them.
#include <fstream>
#include <nlohmann/json.hpp>

#include "engine/checkpoint.h"
#include "framework/base/file.h"
#include "framework/base/hash.h"
#include "framework/checkpoints/manifest.h"
#include "framework/ir/binary.h"
#include "framework/ir/text.h"
#include "fuzz/fuzzer.h"

namespace cleave {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kDivider = "\n---\n";
constexpr size_t kMostFiles = 8;
constexpr size_t kMostFileBytes = 1 << 16;

constexpr std::string_view kLiveProgram = R"(cleave 1
parameter w.block1: float32[2, 2] {init = "constant", init_args = [0.0], slice_of = "w", first_row = 1}
parameter emb: table float32[?, 2] {init = "constant", init_args = [0.0], admit_after = 2, expire_after = 5}
state emb.sum: table float32[?, 1] {init = "constant", init_args = [0.0], slot_of = "emb"}
state step: int64[] {init = "constant", init_args = [0.0]})";

struct ScratchFolder {
  ScratchFolder() { fs::create_directory(path); }
  ~ScratchFolder() { fs::remove_all(path); }

  fs::path path = fs::temp_directory_path() / ("cleave-fuzz-" + unique_suffix());
};

void write_to(const fs::path& path, std::string_view content) {
  std::ofstream(path, std::ios::binary) << content;
}

std::string checksum_of(std::string_view bytes) {
  return fmt::format("{:016x}", hash_bytes(bytes));
}

void write_sealed(nlohmann::json manifest, const std::string& program, const fs::path& folder) {
  if (!manifest.is_object()) return;
  manifest["program"] = {{"offset", 0}, {"bytes", program.size()}, {"xxh3", checksum_of(program)}};
  manifest.erase("xxh3");
  manifest["xxh3"] = checksum_of(manifest.dump());
  write_to(folder / kManifestFile, manifest.dump());
  write_to(folder / kProgramFile, program);
}

void save_pservers(const fs::path& folder, std::string_view filler) {
  const std::optional<Manifest> manifest = read_manifest(folder);
  if (!manifest || manifest->files.size() > kMostFiles) return;
  for (const SavedFile& saved : manifest->files) {
    std::string content(filler);
    content.resize(std::min<size_t>(saved.bytes, kMostFileBytes), '\xFF');
    write_to(folder / saved.file_name(), content);
  }
}

void read_in_every_way(const fs::path& folder) {
  static const Program live = parse_text(kLiveProgram);
  Scope scope(live);
  accepts([&] { check_checkpoint(folder, read_checkpoint_info(folder).source, {}); });
  accepts([&] { load_pserver(std::array{&scope}, {1, 3}, folder); });
  const Checkpoint checkpoint(folder);
  for (const std::string& name : checkpoint.names()) {
    accepts([&] { std::ignore = checkpoint.read(name); });
    accepts([&] { std::ignore = checkpoint.read(name, Ints{0, 1}); });
    accepts([&] { std::ignore = checkpoint.ids(name); });
  }
}

}  // namespace
}  // namespace cleave

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view input = cleave::as_text(data, size);
  const cleave::ScratchFolder folder;
  const size_t divider = input.find(cleave::kDivider);
  cleave::accepts([&] {
    cleave::write_to(folder.path / cleave::kManifestFile, input);
    if (divider != std::string_view::npos) {
      const auto program = cleave::parse_text(input.substr(divider + cleave::kDivider.size()));
      cleave::write_sealed(nlohmann::json::parse(input.substr(0, divider), nullptr, false),
                           cleave::to_binary(program), folder.path);
      cleave::save_pservers(folder.path, input);
    }
    cleave::read_in_every_way(folder.path);
  });
  return 0;
}
