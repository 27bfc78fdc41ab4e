#include "framework/checkpoints/manifest.h"

#include <fnmatch.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <limits>
#include <nlohmann/json.hpp>

#include "framework/base/error.h"
#include "framework/base/file.h"
#include "framework/base/hash.h"

namespace cleave {
namespace {

using Json = nlohmann::json;

constexpr const char* kFormatKey = "cleave_checkpoint";
constexpr const char* kChecksumKey = "xxh3";
constexpr int kMaxDepth = 8;
constexpr int64_t kMaxCount = int64_t{1} << 60;
constexpr int64_t kMaxSteps = kMaxCount / kMostEarlierFiles;

// In the order of their enums.
constexpr std::array<std::string_view, 4> kDTypes{"F32", "I64", "F64", "U8"};
constexpr std::array<std::string_view, 7> kParts{"values",        "ids",  "ages",    "waiting_ids",
                                                 "waiting_steps", "uses", "gone_ids"};

std::string hex(uint64_t checksum) { return fmt::format("{:016x}", checksum); }

// The identity of a dataset may quote a path, which need not be UTF-8.
std::string dump(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

Json encode(const Extent& extent) {
  return {{"offset", extent.offset}, {"bytes", extent.bytes}, {kChecksumKey, hex(extent.checksum)}};
}

Json type_of(const SavedTensor& tensor) {
  return {{"dtype", kDTypes.at(static_cast<size_t>(tensor.dtype))},
          {"shape", Ints(tensor.shape.begin(), tensor.shape.end())}};
}

// What an earlier file has in common with the newest.
Json encode_contents(const SavedFile& saved) {
  Json tensors = Json::array();
  for (const SavedTensor& tensor : saved.tensors) {
    Json& out = tensors.emplace_back(encode(tensor.extent));
    out.update(type_of(tensor));
    out["name"] = tensor.name;
    out["variable"] = tensor.variable;
    out["part"] = to_string(tensor.part);
    out["first_row"] = tensor.first_row;
  }
  Json json{{"path", saved.path},
            {"bytes", saved.bytes},
            {"number", saved.number},
            {"header", encode(saved.header)},
            {"tensors", std::move(tensors)}};
  for (const auto& [table, delta] : saved.deltas)
    json["deltas"][table] = {{"steps", delta.steps}, {"rows_after", delta.rows_after}};
  return json;
}

Json encode(const SavedFile& saved) {
  Json json = encode_contents(saved);
  json["file"] = saved.file_name();
  json["pserver"] = saved.place.pserver;
  json["pservers"] = saved.place.pservers;
  json["chain"] = saved.chain;
  for (const SavedFile& earlier : saved.earlier)
    json["earlier"].push_back(encode_contents(earlier));
  return json;
}

Json encode(const DataPosition& position) {
  Json json{{"source", position.source},
            {"rank", position.rank},
            {"world_size", position.world_size},
            {"epoch", position.epoch},
            {"batch", position.batch}};
  if (position.batch_size > 0) {
    json["deal"] = position.deal;
    json["batch_size"] = position.batch_size;
    json["even_end"] = position.even_end;
  }
  if (position.first_hash != 0) {
    json["first_xxh3"] = hex(position.first_hash);
    json[kChecksumKey] = hex(position.hash);
    json["length"] = position.length;
  }
  for (const auto& [part, mark] : position.marks) {
    Json& out = json["marks"][part] = {{"offset", mark.offset}, {kChecksumKey, hex(mark.hash)}};
    if (mark.bytes > 0) out.update({{"bytes", mark.bytes}, {"finished", mark.finished}});
  }
  return json;
}

Json encode(const Manifest& manifest) {
  Json json{{kFormatKey, kCheckpointFormat}};
  if (!manifest.saves.empty()) {
    json["saves"] = manifest.saves;
    json["jobs"] = manifest.jobs;
    return json;
  }
  json["step"] = manifest.info.step;
  json["samples"] = manifest.info.samples;
  json["program"] = encode(manifest.program);
  json["positions"] = Json::array();
  for (const DataPosition& position : manifest.info.positions) {
    json["positions"].push_back(encode(position));
  }
  if (manifest.passes.bytes > 0) json["passes"] = encode(manifest.passes);
  if (manifest.attachment.bytes > 0) json["attachment"] = encode(manifest.attachment);
  if (!manifest.info.calls.empty()) json["calls"] = manifest.info.calls;
  if (manifest.info.interrupted) json["running"] = true;
  for (const SavedFile& saved : manifest.files) json["shards"].push_back(encode(saved));
  return json;
}

int64_t to_count(const Json& json, std::string_view what, int64_t most = kMaxCount) {
  if (!json.is_number_unsigned() || std::cmp_greater(json.get<uint64_t>(), most)) {
    fail("'{}' must be a whole number from 0 to {}", what, most);
  }
  return json.get<int64_t>();
}

int64_t count(const Json& json, const char* key) { return to_count(json.at(key), key); }

int small_count(const Json& json, const char* key) {
  return static_cast<int>(to_count(json.at(key), key, std::numeric_limits<int>::max()));
}

const std::string& text(const Json& json, const char* key) {
  return json.at(key).get_ref<const std::string&>();
}

const Json::array_t& list(const Json& json, const char* key) {
  return json.at(key).get_ref<const Json::array_t&>();
}

template <typename Enum>
Enum choice(const Json& json, const char* key, std::span<const std::string_view> names) {
  const auto at = std::ranges::find(names, text(json, key));
  if (at == names.end()) fail("there is no {} '{}'", key, text(json, key));
  return static_cast<Enum>(at - names.begin());
}

uint64_t checksum(const Json& json, const char* key) {
  const std::string& digits = text(json, key);
  uint64_t value = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), value, 16);
  if (hex(value) != digits) fail("'{}' is not a checksum", digits);
  return value;
}

Extent decode_extent(const Json& json) {
  return {count(json, "offset"), count(json, "bytes"), checksum(json, kChecksumKey)};
}

DataPosition decode_position(const Json& json) {
  DataPosition position{text(json, "source"), small_count(json, "rank"),
                        small_count(json, "world_size"), count(json, "epoch"),
                        count(json, "batch")};
  if (json.contains("batch_size")) {
    position.deal = small_count(json, "deal");
    position.batch_size = small_count(json, "batch_size");
    position.even_end = json.at("even_end").get<bool>();
  }
  if (json.contains("first_xxh3")) {
    position.first_hash = checksum(json, "first_xxh3");
    position.hash = checksum(json, kChecksumKey);
    position.length = count(json, "length");
  }
  if (!json.contains("marks")) return position;
  for (const auto& [part, mark] : json.at("marks").get_ref<const Json::object_t&>()) {
    position.marks[part] = {count(mark, "offset"), checksum(mark, kChecksumKey),
                            mark.contains("bytes") ? count(mark, "bytes") : 0,
                            mark.value("finished", false)};
  }
  return position;
}

SavedTensor decode_tensor(const Json& json) {
  SavedTensor tensor{.name = text(json, "name"),
                     .variable = text(json, "variable"),
                     .part = choice<Part>(json, "part", kParts),
                     .first_row = count(json, "first_row"),
                     .dtype = choice<DType>(json, "dtype", kDTypes),
                     .extent = decode_extent(json)};
  for (const Json& length : list(json, "shape")) tensor.shape.push_back(to_count(length, "shape"));
  if (std::cmp_not_equal(tensor.shape.elements() * size_of(tensor.dtype), tensor.extent.bytes)) {
    fail("the size of '{}' does not fit its shape", tensor.name);
  }
  return tensor;
}

SavedFile decode_contents(const Json& json, PserverPlace place) {
  SavedFile saved{.place = place,
                  .path = json.value("path", ""),
                  .header = decode_extent(json.at("header")),
                  .number = json.contains("number") ? count(json, "number") : 0};
  for (const Json& entry : list(json, "tensors")) saved.tensors.push_back(decode_tensor(entry));
  if (!json.contains("deltas")) return saved;
  for (const auto& [table, delta] : json.at("deltas").get_ref<const Json::object_t&>())
    saved.deltas[table] = {to_count(delta.at("steps"), "steps", kMaxSteps),
                           count(delta, "rows_after")};
  return saved;
}

SavedFile decode_earlier(const Json& json, PserverPlace place) {
  SavedFile saved = decode_contents(json, place);
  saved.bytes = count(json, "bytes");
  const std::filesystem::path path = saved.path;
  if (!is_save_name(path.parent_path().native()) || !is_pserver_file(path) ||
      saved.path.find('\0') != std::string::npos) {
    fail("'{}' is not the file of a save", saved.path);
  }
  for (const SavedTensor& tensor : saved.tensors) {
    if (tensor.extent.offset + tensor.extent.bytes > saved.bytes)
      fail("'{}' is out of place", tensor.name);
  }
  return saved;
}

SavedFile decode_file(const Json& json) {
  SavedFile saved =
      decode_contents(json, {small_count(json, "pserver"), small_count(json, "pservers")});
  saved.bytes = saved.header.offset + saved.header.bytes;
  for (const SavedTensor& tensor : saved.tensors) {
    if (tensor.extent.offset != saved.bytes) fail("'{}' is out of place", tensor.name);
    saved.bytes += tensor.extent.bytes;
  }
  saved.chain = json.value("chain", "");
  if (!json.contains("earlier")) return saved;
  if (list(json, "earlier").size() > kMostEarlierFiles)
    fail("a shard has more than {} earlier files", kMostEarlierFiles);
  for (const Json& earlier : list(json, "earlier"))
    saved.earlier.push_back(decode_earlier(earlier, saved.place));
  return saved;
}

Manifest decode(const Json& json) {
  Manifest manifest;
  if (json.contains("saves")) {
    for (const Json& name : list(json, "saves")) {
      manifest.saves.push_back(name.get<std::string>());
      if (!is_save_name(manifest.saves.back())) fail("'{}' is not a save", manifest.saves.back());
    }
    if (manifest.saves.empty()) fail("it lists no save");
    manifest.jobs = json.value("jobs", Names());
    manifest.jobs.resize(manifest.saves.size());
    return manifest;
  }
  manifest.info.step = count(json, "step");
  manifest.info.samples = count(json, "samples");
  manifest.program = decode_extent(json.at("program"));
  for (const Json& position : list(json, "positions")) {
    manifest.info.positions.push_back(decode_position(position));
  }
  if (json.contains("passes")) manifest.passes = decode_extent(json.at("passes"));
  if (json.contains("attachment")) manifest.attachment = decode_extent(json.at("attachment"));
  manifest.info.calls = json.value("calls", Names());
  manifest.info.interrupted = json.value("running", false);
  for (const Json& saved : list(json, "shards")) manifest.files.push_back(decode_file(saved));
  return manifest;
}

bool is_deeper_than(const Json& json, int depth) {
  if (!json.is_structured()) return false;
  return depth == 0 || std::any_of(json.begin(), json.end(), [&](const Json& inner) {
           return is_deeper_than(inner, depth - 1);
         });
}

// Of the content, not of the file, so that a change of spacing or line ends does no harm.
std::string checksum_of(const Json& json) { return hex(hash_bytes(dump(json))); }

}  // namespace

std::string_view to_string(Part part) { return kParts.at(static_cast<size_t>(part)); }

std::string SavedFile::file_name() const {
  return fmt::format("shard-{}-of-{}.safetensors", place.pserver, place.pservers);
}

const SavedTensor* SavedFile::find(std::string_view variable, Part part) const {
  const auto at = std::ranges::find_if(tensors, [&](const SavedTensor& tensor) {
    return tensor.part == part && tensor.variable == variable;
  });
  return at == tensors.end() ? nullptr : &*at;
}

std::optional<Manifest> read_manifest(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / kManifestFile;
  const std::optional<File> file = File::open_if_there(path);
  if (!file) return std::nullopt;
  Json json = Json::parse(file->read_all(kMaxManifestBytes), nullptr, false);
  if (!json.contains(kFormatKey) || !json[kFormatKey].is_number_unsigned()) {
    fail("{} is damaged, or is not the manifest of a Cleave checkpoint", path.string());
  }
  if (const auto format = json[kFormatKey].get<uint64_t>(); format > kCheckpointFormat) {
    fail("{} has format {}, but this version of Cleave reads up to {}: upgrade Cleave",
         path.string(), format, kCheckpointFormat);
  }
  try {
    if (is_deeper_than(json, kMaxDepth)) fail("it nests deeper than {}", kMaxDepth);
    const std::string written = text(json, kChecksumKey);
    json.erase(kChecksumKey);
    if (written != checksum_of(json)) fail("its checksum does not match");
    Manifest manifest = decode(json);
    manifest.version = file->version();
    return manifest;
  } catch (const std::exception& error) {
    fail("{} is damaged: {}", path.string(), error.what());
  }
}

void write_manifest(const std::filesystem::path& folder, const Manifest& manifest) {
  Json json = encode(manifest);
  json[kChecksumKey] = checksum_of(json);
  const std::string content = dump(json, 1) + "\n";
  if (content.size() > kMaxManifestBytes) {
    fail("the manifest would have {} bytes, over the limit of {}", content.size(),
         kMaxManifestBytes);
  }
  if (!replace_version(folder / kManifestFile, content, manifest.version))
    fail("another job has just saved there, and a checkpoint folder has one writer");
}

std::string to_record(const SavedFile& saved) { return dump(encode(saved)); }

SavedFile parse_record(std::string_view record) {
  try {
    return decode_file(Json::parse(record, nullptr, false));
  } catch (const std::exception& error) {
    fail("a pserver's record of its file is malformed: {}", error.what());
  }
}

std::string safetensors_header(const std::vector<SavedTensor>& tensors) {
  Json json = Json::object();
  int64_t end = 0;
  for (const SavedTensor& tensor : tensors) {
    const int64_t start = std::exchange(end, end + tensor.extent.bytes);
    json[tensor.name] = type_of(tensor);
    json[tensor.name]["data_offsets"] = {start, end};
  }
  std::string header = dump(json);
  header.append(-header.size() % sizeof(int64_t), ' ');  // aligns the tensors
  static_assert(std::endian::native == std::endian::little);
  const auto length = std::bit_cast<std::array<char, sizeof(uint64_t)>>(uint64_t{header.size()});
  return header.insert(0, length.data(), length.size());
}

std::string new_save_name(int64_t step) { return fmt::format("step-{}-{}", step, unique_suffix()); }

bool is_pserver_file(const std::filesystem::path& file) {
  const char* pattern = "shard-+([0-9])-of-+([0-9])?(.fold-+([0-9])).safetensors";
  return ::fnmatch(pattern, file.filename().c_str(), FNM_EXTMATCH) == 0;
}

bool is_save_name(std::string_view name) {
  constexpr std::string_view kStart = "step-";
  constexpr size_t kSuffix = 16;
  const size_t dash = name.find_first_not_of("0123456789", kStart.size());
  return name.starts_with(kStart) && dash > kStart.size() && dash < name.size() &&
         name[dash] == '-' && name.size() - dash - 1 == kSuffix &&
         name.find_first_not_of("0123456789abcdef", dash + 1) == std::string_view::npos;
}

}  // namespace cleave
