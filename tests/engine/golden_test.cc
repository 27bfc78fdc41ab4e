// The C++ interface gives the texts in tests/golden, which Python wrote.
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "engine/transpile.h"
#include "framework/ir/program_file.h"
#include "framework/ir/text.h"

namespace cleave {
namespace {

// From a line such as "trainers=2 pservers=2 mode=sync".
PlanOptions parse_options(const std::string& line) {
  PlanOptions options;
  std::istringstream words(line);
  for (std::string name, value; std::getline(words >> std::ws, name, '=') >> value;) {
    if (name == "trainers") options.trainers = std::stoi(value);
    if (name == "pservers") options.pservers = std::stoi(value);
    if (name == "max_lead") options.max_lead = std::stoll(value);
    if (name == "mode") options.mode = parse_mode(value);
    if (name == "placement") options.placement = parse_placement(value);
    if (name == "min_block_size") options.min_block_size = std::stoll(value);
  }
  return options;
}

std::string lines_that_differ(const std::string& text, const std::string& usual) {
  std::istringstream lines(text);
  std::istringstream usual_lines(usual);
  std::string result;
  for (std::string line, usual_line; std::getline(lines, line);) {
    if (!std::getline(usual_lines, usual_line) || line != usual_line) result += line + "\n";
  }
  return result;
}

std::string roles_text(const Plan& plan) {
  const std::string first = to_text(plan.trainer_program(0));
  std::string text = "\n==== trainer 0\n" + first;
  for (int t = 1; t < plan.options().trainers; ++t) {
    text += "\n==== trainer " + std::to_string(t) + ", where it differs\n" +
            lines_that_differ(to_text(plan.trainer_program(t)), first);
  }
  for (int p = 0; p < plan.options().pservers; ++p) {
    text += "\n==== pserver " + std::to_string(p) + "\n" + to_text(plan.pserver_program(p));
  }
  return text;
}

TEST(Golden, EveryPlanHasTheTextThatPythonGave) {
  int plans = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(CLEAVE_GOLDEN_FOLDER)) {
    const std::filesystem::path& path = entry.path();
    if (path.extension() != ".txt" || path.stem() == "program") continue;
    std::ifstream file(path);
    std::string options;
    std::getline(file, options);
    std::ostringstream kept;
    kept << file.rdbuf();

    const Program program = load_program(path.parent_path() / "program.txt");

    const Plan plan = transpile(program, parse_options(options));
    const bool is_optimized = path.stem() == "optimized";
    EXPECT_EQ(
        is_optimized ? to_text(plan.optimized_program(0, {.fetch = {"loss"}})) : roles_text(plan),
        kept.str())
        << path;
    ++plans;
  }
  EXPECT_GT(plans, 0);
}

}  // namespace
}  // namespace cleave
