#include <fstream>
#include <future>
#include <random>
#include <set>
#include <thread>

#include "framework/checkpoints/followed_tables.h"
#include "tests/framework/saving_job.h"

namespace cleave {
namespace {

namespace fs = std::filesystem;

// For each kind of table. A job that has never saved is what all are compared with.
class Deltas : public InFolder, public testing::WithParamInterface<const char*> {
 public:
  Deltas() {
    job.save_deltas({.small_bytes = 0, .in_background = [this](std::function<void()> fold) {
                       folds.push_back(std::move(fold));
                     }});
    for (int i = 0; i < 2; ++i) train(saving::range(0, 600));
  }

  void train(const Ints& ids) {
    job.train(ids);
    twin.train(ids);
  }

  Ints draw_ids() {
    std::set<int64_t> ids;
    for (size_t left = random() % 40; left > 0; --left)
      ids.insert(random() % (1 + (random() % 900)));
    return {ids.begin(), ids.end()};
  }

  saving::State state_of(const fs::path& save, int pservers = 2) {
    saving::Job other(pservers, program);
    other.load(save);
    return other.state();
  }

  void run_folds() {
    for (const auto& fold : std::exchange(folds, {})) fold();
  }

  Program program = saving::model(GetParam());
  std::vector<std::function<void()>> folds;
  saving::Job job{2, program};
  saving::Job twin{2, program};
  std::mt19937 random{7};  // NOLINT(cert-msc32-c,cert-msc51-cpp)
};

INSTANTIATE_TEST_SUITE_P(Tables, Deltas,
                         testing::Values("", "expire_after = 60", "admit_after = 2",
                                         "max_rows = 512"));

TEST_P(Deltas, EveryKeptSaveIsTheStateAtItsSnapshot) {
  std::deque<std::pair<fs::path, saving::State>> kept;
  int deltas = 0;
  int folded = 0;
  for (int round = 0; round < 120; ++round) {
    const std::string name = new_save_name(round);
    job.freeze(folder, name);
    const saving::State frozen = twin.state();
    for (size_t steps = random() % 3; steps > 0; --steps) train(draw_ids());
    if (random() % 20 == 0) continue;  // its leader is lost
    const std::vector<std::string> records = job.write_frozen(name);
    if (random() % 2 == 0) run_folds();
    if (random() % 30 == 0) continue;
    kept.emplace_back(job.commit(folder, name, records, 2), frozen);
    if (kept.size() > 2) kept.pop_front();
    for (const auto& [save, state] : kept)
      ASSERT_EQ(state_of(save, 1 + (round % 3)), state) << round;
    const CheckpointReader reader(folder);
    deltas += reader.files()[0].size() > 1 ? 1 : 0;
    for (const OpenFile& file : reader.files()[0])
      folded += file.saved->path.find("fold") == std::string::npos ? 0 : 1;
    if (round % 10 == 0) {
      const fs::path alone = fold_checkpoint(reader, folder / "alone");
      fs::rename(alone, folder / "moved");
      EXPECT_EQ(state_of(folder / "moved"), frozen);
      fs::remove_all(folder / "moved");
      fs::remove_all(folder / "alone");
    }
  }
  EXPECT_GT(deltas, 80);
  EXPECT_GT(folded, 20);
  EXPECT_EQ(job.state(), twin.state());
}

TEST_P(Deltas, AreWrittenWhileAnotherThreadTrains) {
  for (int round = 0; round < 20; ++round) {
    const std::string name = new_save_name(round);
    job.freeze(folder, name);
    const saving::State frozen = twin.state();
    auto records = std::async(std::launch::async, [&] { return job.write_frozen(name); });
    do {
      train(draw_ids());
    } while (records.wait_for(std::chrono::seconds(0)) != std::future_status::ready);
    ASSERT_EQ(state_of(job.commit(folder, name, records.get())), frozen) << round;
    run_folds();
  }
}

TEST_P(Deltas, KeepTheDiskBounded) {
  const auto bytes = [&] {
    uintmax_t total = 0;
    for (const auto& entry : fs::recursive_directory_iterator(folder))
      total += entry.path().extension() == ".safetensors" ? entry.file_size() : 0;
    return total;
  };
  job.save(folder);
  const uintmax_t whole = bytes();
  for (int round = 0; round < 300; ++round) {
    train(saving::range(int64_t{round % 30} * 20, 20));
    job.save(folder);
    run_folds();
    ASSERT_LT(bytes(), 5 * whole) << round;
    ASSERT_LT(saving::names_in(folder).size(), 20) << round;
  }
}

TEST_P(Deltas, StartAfreshWhenAnEarlierFileIsLost) {
  const fs::path first = job.save(folder);
  train({1, 2, 3});
  job.save(folder);
  fs::remove_all(first);
  EXPECT_THAT(error_of([&] { state_of(folder); }), testing::HasSubstr("cleave fold"));
  train({4});
  EXPECT_EQ(state_of(job.save(folder)), twin.state());
}

TEST_P(Deltas, StartAfreshWhenAnEarlierFileIsChanged) {
  const fs::path first = job.save(folder) / "shard-0-of-2.safetensors";
  std::this_thread::sleep_for(std::chrono::milliseconds(20));  // a tick of the files' clock
  std::fstream file(first);
  file.seekp(-9, std::ios::end).put('x').flush();
  train({4});
  EXPECT_EQ(state_of(job.save(folder)), twin.state());
}

TEST_P(Deltas, SurviveAnotherJobsSaveWhileTheirManifestIsUnreadable) {
  job.save(folder);
  train({4});
  const fs::path save = job.save(folder);
  const std::string manifest = read_file(save / kManifestFile, kMaxManifestBytes);
  replace_file(save / kManifestFile, "?");
  saving::Job other(2, program);
  for (int step = 0; step < 3; ++step) {
    const std::string name = new_save_name(step);
    commit_checkpoint(folder, {name, program}, other.write(folder, name), {.job = "other"});
  }
  replace_file(save / kManifestFile, manifest);
  EXPECT_EQ(state_of(save), twin.state());
  EXPECT_EQ(saving::names_in(folder).size(), 4) << "two subfolders, the other's last, the list";
}

using WaitingIds = InFolder;

TEST_F(WaitingIds, AreSavedInDeltasAndForgottenInTheSameOrder) {
  // All in one shard, which they overfill.
  Ints crowd;
  for (int64_t id = 0; crowd.size() < 300; ++id) {
    if (shard_of(id) == 0) crowd.push_back(id);
  }
  const Program program = saving::model("admit_after = 6");
  saving::Job job(1, program);
  job.save_deltas({.small_bytes = 0});
  job.train(saving::range(-3000, 3000));
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  const auto draw = [&](int count) {
    Ints ids;
    std::ranges::sample(crowd, std::back_inserter(ids), count, random);
    return ids;
  };
  const uintmax_t whole = fs::file_size(job.save(folder) / "shard-0-of-1.safetensors");
  for (int round = 0; round < 60; ++round) {
    job.train(draw(25));
    const fs::path save = job.save(folder);
    EXPECT_LT(fs::file_size(save / "shard-0-of-1.safetensors"), whole / 10);
    saving::Job loaded(2, program);
    loaded.load(save);
    ASSERT_EQ(loaded.state(), job.state()) << round;
    const Ints next = draw(40);
    job.train(next);
    loaded.train(next);
    ASSERT_EQ(loaded.state(), job.state()) << round;
  }
}

TEST_P(Deltas, AreFollowedByATableThatIsBeingRead) {
  Var var = program.var("emb");
  for (const char* name : {"admit_after", "expire_after", "max_rows"}) var.attrs.erase(name);
  Program served;
  served.add_var(var);
  const Ints all = saving::range(0, 900);
  const auto rows_of = [&](const FollowedTables& from) {
    std::vector<float> rows(all.size() * 3);
    from.at("emb").read(all, 0, Table::Missing::kInitialValue, rows);
    return rows;
  };
  auto held = std::make_unique<FollowedTables>(served, CheckpointReader(job.save(folder)),
                                               FollowOptions(), nullptr);
  for (int round = 0; round < 100; ++round) {
    train(draw_ids());
    job.save(folder);
    run_folds();
    if (random() % 3 == 0 || (round > 40 && round < 70)) continue;
    const CheckpointReader save(folder);
    const Tensor saved = save.read_rows("emb", all);
    const std::vector<float> expected(saved.read<float>().begin(), saved.read<float>().end());
    const std::vector<float> before = rows_of(*held);
    auto next = std::make_unique<FollowedTables>(served, save, FollowOptions(), held.get());
    ASSERT_EQ(rows_of(*held), before);
    std::jthread absorber([&] { next->absorb_patches(); });
    for (int i = 0; i < 3; ++i) ASSERT_EQ(rows_of(*next), expected) << round;
    absorber.join();
    ASSERT_EQ(rows_of(*held), expected) << "the two share their rows, in round " << round;
    ASSERT_EQ(next->at("emb").size(), save.row_count("emb")) << round;
    held = std::move(next);
  }
}

}  // namespace
}  // namespace cleave
