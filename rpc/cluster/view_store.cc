#include "rpc/cluster/view_store.h"

#include "framework/base/error.h"
#include "framework/base/file.h"
#include "rpc/cluster/view.h"
#include "rpc/wire/limits.h"

namespace cleave {
namespace {

std::filesystem::path file_of(const wire::View& view, uint64_t number) {
  return std::filesystem::path(view.folder()) / fmt::format("view-{}", number);
}

// The first file is the first to go, so one that is made after the job's end counts for nothing.
bool has_ended(const wire::View& view) { return !is_there(file_of(view, 0)); }

}  // namespace

void store_first_view(const wire::View& view) {
  make_folder(view.folder());
  create_file_once(file_of(view, 0), view.SerializeAsString());
}

void propose_view(const wire::View& view) {
  if (!has_ended(view)) create_file_once(file_of(view, view.number()), view.SerializeAsString());
}

std::optional<wire::View> latest_view(const wire::View& known) {
  wire::View view = known;
  while (const auto file = File::open_if_there(file_of(known, view.number() + 1))) {
    const uint64_t number = view.number() + 1;
    if (!view.ParseFromString(file->read_all(kMaxHeaderBytes)) || view.number() != number)
      fail("{} is damaged", file->path().native());
    check_view(view);
  }
  if (has_ended(known)) return std::nullopt;
  return view;
}

void remove_views(const wire::View& known) {
  remove_if_possible(file_of(known, 0));
  for (const std::filesystem::path& file : entries_of(known.folder())) {
    if (file.filename().native().starts_with("view-")) remove_if_possible(file);
  }
  remove_if_possible(known.folder());
}

}  // namespace cleave
