#include "framework/checkpoints/fold.h"

#include "framework/base/error.h"

namespace cleave {

TableColumns table_columns(const Program& program) {
  TableColumns tables;
  for (const Var& var : program.vars()) {
    if (!var.is_table() || !var.persistent()) continue;
    Names& columns = tables[var.attrs.get_or("slot_of", var.name)];
    columns.insert(var.attrs.has("slot_of") ? columns.end() : columns.begin(), var.name);
  }
  return tables;
}

std::vector<FileContents::Rows> fold_tables(std::span<const OpenFile> files,
                                            const TableColumns& tables,
                                            const std::atomic<bool>& cancelled) {
  const auto check_goes_on = [&cancelled] {
    if (cancelled) fail("the fold was cancelled");
  };
  const SavedFile& newest = *files[0].saved;
  std::vector<FileContents::Rows> folded;
  for (const auto& [table, columns] : tables) {
    if (newest.find(table, Part::kIds) == nullptr) continue;
    const SavedRows saved(files, table);
    FileContents::Rows rows{.has_ages = newest.find(table, Part::kAges) != nullptr,
                            .has_uses = newest.find(table, Part::kUses) != nullptr};
    for (const std::string& name : columns) {
      check_goes_on();
      saved.check(name);
      rows.columns.emplace_back(name, newest.find(name, Part::kValues)->shape.row_size());
    }
    rows.waiting = saved.waiting();
    if (saved.is_whole()) {
      rows.count = saved.row_count();
    } else {
      Ints gone =
          saved.read([&](SavedRows::Batch& batch) { rows.count += std::ssize(batch.ids()); });
      rows.delta = {std::move(gone), saved.steps(), saved.row_count()};
    }
    rows.read = [saved, names = columns, check_goes_on](auto visit) {
      RowBatch out{.columns = std::vector<std::vector<float>>(names.size())};
      saved.read([&](SavedRows::Batch& batch) {
        check_goes_on();
        out.ids = batch.ids();
        batch.read_ages(out.ages);
        batch.read_uses(out.uses);
        for (size_t i = 0; i < names.size(); ++i) batch.read_values(names[i], out.columns[i]);
        visit(out);
      });
    };
    folded.push_back(std::move(rows));
  }
  return folded;
}

}  // namespace cleave
