#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "framework/checkpoints/checkpoint.h"

// The JSON of a checkpoint. See docs/checkpoints.md.
namespace cleave {

inline constexpr int64_t kCheckpointFormat = 2;
inline constexpr const char* kManifestFile = "manifest.json";
inline constexpr const char* kProgramFile = "program.cleave";
inline constexpr const char* kPassesFile = "passes.bin";
inline constexpr const char* kAttachmentFile = "attachment.bin";
inline constexpr const char* kClosedMark = "closed";  // see make_mark
inline constexpr size_t kMaxManifestBytes = size_t{256} << 20U;
inline constexpr size_t kMostEarlierFiles = 48;
// Files are written and read in pieces of this size, which stay in cache on their way.
inline constexpr size_t kPieceBytes = size_t{512} << 10U;

// Some consecutive bytes of a file.
struct Extent {
  int64_t offset = 0;
  int64_t bytes = 0;
  uint64_t checksum = 0;
};

// What a tensor tells of its variable. All but values belong to tables.
enum class Part : uint8_t { kValues, kIds, kAges, kWaitingIds, kWaitingSteps, kUses, kGoneIds };

std::string_view to_string(Part part);

struct SavedTensor {
  std::string name;      // in its file
  std::string variable;  // the whole
  Part part = Part::kValues;
  int64_t first_row = 0;
  DType dtype = DType::kFloat32;
  Shape shape;
  Extent extent;
};

// Of a table of which a file has only the rows that changed since the file before it.
struct SavedDelta {
  int64_t steps = 0;  // by which the other rows have aged
  int64_t rows_after = 0;
};

// One pserver's safetensors file: the header, then the tensors without gaps.
struct SavedFile {
  PserverPlace place;
  std::string path;  // from the folder around the saves
  int64_t bytes = 0;
  Extent header;
  std::vector<SavedTensor> tensors;
  std::map<std::string, SavedDelta> deltas;  // by table

  // A chain is one pserver's snapshots, each of which follows the last with no gap.
  std::string chain;
  int64_t number = 0;  // of the file's last snapshot in that
  // The files that the deltas build on, the newest first. Each lists only the tables that are
  // needed.
  std::vector<SavedFile> earlier;

  std::string version;  // as File had it once it was written. No manifest has it

  // In its save's subfolder.
  [[nodiscard]] std::string file_name() const;
  // Null if it has no such tensor.
  [[nodiscard]] const SavedTensor* find(std::string_view variable, Part part) const;
};

// A save's own manifest has its contents. That of the folder around it has only the first two.
struct Manifest {
  Names saves;          // the newest last
  Names jobs;           // of each
  std::string version;  // of the file that was read, if any

  CheckpointInfo info;  // but for its name, source and passes, which the JSON does not hold
  Extent program;
  // With no bytes, there is no such file.
  Extent passes;
  Extent attachment;
  std::vector<SavedFile> files;
};

// Nothing if the folder has no manifest. Throws if that file is damaged, too new, or not Cleave's.
std::optional<Manifest> read_manifest(const std::filesystem::path& folder);
// In a store, it throws unless the file still has the manifest's version.
void write_manifest(const std::filesystem::path& folder, const Manifest& manifest);

std::string to_record(const SavedFile& saved);
SavedFile parse_record(std::string_view record);

// What a safetensors file of these tensors starts with.
std::string safetensors_header(const std::vector<SavedTensor>& tensors);

// Whether new_save_name could have given this.
bool is_save_name(std::string_view name);
// The name of a pserver's file of a save, or of a fold.
bool is_pserver_file(const std::filesystem::path& file);

}  // namespace cleave
