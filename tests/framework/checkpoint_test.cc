#include "framework/checkpoints/checkpoint.h"

#include "framework/checkpoints/checkpoint_reader.h"
#include "tests/framework/saving_job.h"

namespace cleave {
namespace {

using namespace saving;  // NOLINT(google-build-using-namespace)
using testing::AllOf;
using testing::ElementsAre;
using testing::UnorderedElementsAre;

class Checkpoint : public InFolder {
 public:
  Checkpoint() { job.train({0, -1, 5, 6, 7, INT64_MIN, INT64_MAX}); }

  Job job{2};
};

TEST_F(Checkpoint, LoadsOnAnyNumberOfPserversAndReplacesWhatWasThere) {
  job.train(range(100, 300));
  job.save(folder / "new" / "folder");

  for (const int pservers : {1, 2, 3, 9}) {
    Job other(pservers);
    other.train({-99});
    other.load(folder / "new" / "folder");
    EXPECT_EQ(other.state(), job.state()) << pservers;
  }
}

TEST_F(Checkpoint, StreamsTablesOfManyPieces) {
  Job large(1, model("", 1000));
  large.train(range(0, 400));
  large.save(folder);
  Job other(2, model("", 1000));

  other.load(folder);

  EXPECT_TRUE(other.state() == large.state());
  const Tensor rows = CheckpointReader(folder).read_rows("emb", Ints{399});
  EXPECT_EQ(rows.read<float>()[999], large.state()["row 399"][999]);
}

TEST_F(Checkpoint, AdmissionAndExpiryGoOnAsIfNothingHadHappened) {
  const Program limited = model("admit_after = 3, expire_after = 2");
  Job straight(3, limited);
  for (int step = 0; step < 6; ++step) straight.train(range(step * 10, 40));
  straight.save(folder);
  Job resumed(2, limited);

  resumed.load(folder);

  for (int step = 6; step < 10; ++step) {
    ASSERT_EQ(resumed.state(), straight.state()) << step;
    straight.train(range(step * 10, 40));
    resumed.train(range(step * 10, 40));
  }
}

TEST_F(Checkpoint, KeepsTheProgramCountersAndPositions) {
  const CheckpointInfo info{new_save_name(12), model(), 12, {{"a \"b\"", 1, 2, 3, 4}}, 99};
  EXPECT_FALSE(has_checkpoint(folder));

  commit_checkpoint(folder, info, job.write(folder, info.save_name));

  EXPECT_TRUE(has_checkpoint(folder));
  for (const fs::path& path : {folder, folder / info.save_name / ""}) {
    const CheckpointInfo read = read_checkpoint_info(path);
    EXPECT_EQ(std::tie(read.save_name, read.source, read.step, read.positions, read.samples),
              std::tie(info.save_name, info.source, info.step, info.positions, info.samples));
  }
}

TEST_F(Checkpoint, LoadsOnlyWhatIsNamedAndStartsOtherSlotsAfresh) {
  job.save(folder);
  Job other(3);
  other.train({5});
  other.train({5});
  State expected = job.state();
  expected["w"] = other.state()["w"];

  other.load(folder, Names{"emb", "step"});

  for (auto& [name, row] : expected) {
    if (name.starts_with("row")) row.back() = 0.5;
  }
  EXPECT_EQ(other.state(), expected);
}

TEST_F(Checkpoint, KeepsTheLastSavesAndEachCanBeLoaded) {
  job.save(folder, 2);
  const fs::path second = job.save(folder, 2);
  const State then = job.state();
  job.train({1});
  const fs::path third = job.save(folder, 2);

  EXPECT_THAT(names_in(folder),
              UnorderedElementsAre("manifest.json", second.filename(), third.filename()));
  job.load(second);
  EXPECT_EQ(job.state(), then);
}

TEST_F(Checkpoint, AnUnfinishedSaveIsNeverChosenAndIsClearedUpLater) {
  job.save(folder);
  const State saved = job.state();
  job.train({1});
  job.write(folder, new_save_name(2));

  job.load(folder);

  EXPECT_EQ(job.state(), saved);
  const fs::path last = job.save(folder);
  EXPECT_THAT(names_in(folder), UnorderedElementsAre("manifest.json", last.filename()));
}

TEST_F(Checkpoint, DiscardingSparesACommittedSave) {
  const fs::path kept = job.save(folder);
  const std::string failed = new_save_name(2);
  job.write(folder, failed);

  discard_save(folder, failed);
  discard_save(folder, kept.filename());

  EXPECT_THAT(names_in(folder), UnorderedElementsAre("manifest.json", kept.filename()));
  EXPECT_EQ(job.load_error(folder), "no error");
}

TEST_F(Checkpoint, SavingLeavesOtherFilesAlone) {
  const fs::path first = job.save(folder);
  make_folder(folder / "step-1");
  const std::array others{folder / "notes.txt", first / "shard-mine.safetensors",
                          folder / "step-1" / "program.cleave"};
  for (const fs::path& path : others) write_to(path, "mine");
  const fs::path copied = folder / new_save_name(0);
  fs::copy(first, copied);
  fs::create_directory_symlink(folder / "step-1", folder / new_save_name(0));

  job.save(folder);

  for (const fs::path& path : others) EXPECT_EQ(content_of(path), "mine");
  EXPECT_THAT(names_in(first), ElementsAre("shard-mine.safetensors"));
  EXPECT_EQ(job.load_error(copied), "no error");
}

TEST_F(Checkpoint, SavingReplacesNoManifestButAListOfSaves) {
  const fs::path save = job.save(folder / "ours");
  write_to(folder / "manifest.json", R"({"name": "a web app"})");

  EXPECT_THAT(error_of([&] { job.save(folder); }), HasSubstr("is not the manifest of a Cleave"));
  EXPECT_THAT(error_of([&] { job.save(save); }), HasSubstr("it is itself one save"));
  EXPECT_THAT(error_of([&] { job.write(folder / "ours", "../x"); }), HasSubstr("not the name of"));
  EXPECT_EQ(content_of(folder / "manifest.json"), R"({"name": "a web app"})");
  EXPECT_THAT(names_in(folder), UnorderedElementsAre("ours", "manifest.json"));
}

TEST_F(Checkpoint, SaysWhenPserversSeeDifferentFolders) {
  const std::string name = new_save_name(1);
  const Names records = job.write(folder, name);
  fs::remove(folder / name / "shard-1-of-2.safetensors");

  EXPECT_THAT(error_of([&] { commit_checkpoint(folder, {name, model()}, records); }),
              AllOf(HasSubstr("pserver 1 wrote"), HasSubstr("must see the same folder")));
  EXPECT_THAT(names_in(folder), ElementsAre());
}

TEST_F(Checkpoint, ASaveThatLacksSomethingIsNotCommitted) {
  const auto commit_error = [&](const Program& source, size_t files) {
    const std::string name = new_save_name(1);
    Names records = job.write(folder, name);
    records.resize(files);
    return error_of([&] { commit_checkpoint(folder, {name, source}, records); });
  };
  Program larger = model();
  larger.clone_variable(larger.var("w"), "v");

  EXPECT_THAT(commit_error(larger, 2), HasSubstr("no file holds 'v'"));
  EXPECT_THAT(commit_error(model(), 1), HasSubstr("it lacks the file of some pserver"));
  EXPECT_FALSE(has_checkpoint(folder));
}

TEST_F(Checkpoint, DamageToAnyFileIsRefusedByName) {
  std::vector<fs::path> files{folder / "manifest.json"};
  for (const auto& entry : fs::directory_iterator(job.save(folder))) files.push_back(entry);
  ASSERT_EQ(files.size(), 5);
  Job other(3);

  for (const fs::path& file : files) {
    const std::string content = content_of(file);
    for (size_t at = 0; at < content.size(); at += 7) {
      std::string flipped = content;
      flipped[at] ^= 1;
      write_to(file, flipped);
      ASSERT_THAT(other.load_error(folder), HasSubstr(file)) << "byte " << at;
    }
    write_to(file, content.substr(0, content.size() - 2));
    EXPECT_THAT(other.load_error(folder), HasSubstr(file));
    fs::remove(file);
    EXPECT_THAT(other.load_error(folder), HasSubstr(file.filename()));
    write_to(file, content);
  }
  EXPECT_EQ(other.load_error(folder), "no error");
}

TEST_F(Checkpoint, AFileOfAnotherSaveIsRefused) {
  const fs::path first = job.save(folder, 2) / "shard-0-of-2.safetensors";
  job.train({});
  const fs::path second = job.save(folder, 2) / first.filename();
  write_to(second, content_of(first));

  EXPECT_EQ(job.load_error(folder), second.string() + " is damaged: its checksum does not match");
}

TEST_F(Checkpoint, AnotherModelIsRefused) {
  job.save(folder);
  Program larger = model();
  larger.clone_variable(larger.var("w"), "v");

  EXPECT_THAT(Job(1, model("", 16)).load_error(folder),
              AllOf(HasSubstr("'emb' is table float32[?, 3] in the checkpoint"),
                    HasSubstr("but table float32[?, 16] in the program")));
  EXPECT_THAT(Job(1, larger).load_error(folder), HasSubstr("has no variable 'v'"));
  EXPECT_THAT(error_of([&] { check_checkpoint(folder, {}, {}); }),
              HasSubstr("has 'w', which the program lacks"));
  EXPECT_THAT(job.load_error(folder / "typo"), HasSubstr("typo: there is no such folder"));
}

TEST_F(Checkpoint, ManifestsHaveAVersionAndLimits) {
  job.save(folder);
  const auto load_error = [&](const std::string& manifest) {
    write_to(folder / "manifest.json", manifest);
    return job.load_error(folder);
  };
  std::string from_windows = "\xEF\xBB\xBF";
  for (const char c : content_of(folder / "manifest.json")) {
    from_windows += c == '\n' ? std::string("\r\n") : std::string(1, c);
  }
  const std::string deep = std::string(100'000, '[') + std::string(100'000, ']');

  EXPECT_EQ(load_error(from_windows), "no error");
  EXPECT_THAT(load_error(R"({"cleave_checkpoint": 3})"),
              HasSubstr("has format 3, but this version of Cleave reads up to 2"));
  EXPECT_THAT(load_error(R"({"cleave_checkpoint": 1, "a": )" + deep + "}"),
              HasSubstr("nests deeper than 8"));
}

}  // namespace
}  // namespace cleave
