#include "engine/job/credentials.h"

#include <pwd.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <random>
#include <sstream>

#include "engine/job/task.h"
#include "framework/base/error.h"

namespace cleave {
namespace {

namespace fs = std::filesystem;

std::string read_text(const fs::path& path, const char* what) {
  if (path.empty()) return {};
  const std::ifstream file(path);
  std::ostringstream text;
  text << file.rdbuf();
  if (!file || text.view().empty()) fail("cannot read {} from {}", what, path.native());
  return text.str();
}

// NOLINTBEGIN(concurrency-mt-unsafe): Cleave changes neither the environment nor the user.
fs::path token_file() {
  const char* config = std::getenv("XDG_CONFIG_HOME");
  if (config != nullptr && config[0] == '/') return fs::path(config) / "cleave/token";
  const char* home = std::getenv("HOME");
  if (const passwd* user = home == nullptr ? getpwuid(getuid()) : nullptr) home = user->pw_dir;
  if (home == nullptr) fail("there is no home folder for a token file: set CLEAVE_TOKEN");
  return fs::path(home) / ".config/cleave/token";
}
// NOLINTEND(concurrency-mt-unsafe)

// Of several processes that start at once, one links its draft, and all read that.
void make_token_file(const fs::path& path) {
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  std::string draft = path.native() + ".XXXXXX";
  const int descriptor = mkstemp(draft.data());
  if (descriptor < 0) fail("cannot make the token file {}: set CLEAVE_TOKEN", path.native());
  std::random_device random;
  const std::string token =
      fmt::format("{:08x}{:08x}{:08x}{:08x}\n", random(), random(), random(), random());
  const bool written = write(descriptor, token.data(), token.size()) == std::ssize(token);
  if (close(descriptor) == 0 && written) fs::create_hard_link(draft, path, ignored);
  fs::remove(draft, ignored);
}

std::string users_token() {
  std::string token = Cluster::settings_from_environment().token;
  if (!token.empty()) return token;
  const fs::path path = token_file();
  if (std::error_code ignored; !fs::exists(path, ignored)) make_token_file(path);
  std::istringstream(read_text(path, "the token")) >> token;
  if (token.empty()) fail("the token file {} is blank", path.native());
  return token;
}

}  // namespace

GrpcOptions grpc_options_of(const Cluster& cluster) {
  constexpr size_t kMaxTokenBytes = 1024;
  GrpcOptions options{.token = cluster.token.empty() ? users_token() : cluster.token,
                      .encrypt = cluster.encrypt,
                      .certificate = read_text(cluster.tls_cert, "the TLS certificate"),
                      .key = read_text(cluster.tls_key, "the TLS key"),
                      .authority = read_text(cluster.tls_ca, "the TLS authority"),
                      .dead = cluster.dead_seconds};
  if (options.token.size() > kMaxTokenBytes) fail("a token has at most {} bytes", kMaxTokenBytes);
  return options;
}

GrpcOptions grpc_options_of_pserver(const Cluster& cluster, bool is_rendezvous) {
  GrpcOptions options = grpc_options_of(cluster);
  if (options.token != secret_of_mpirun()) return options;
  if (is_rendezvous) options.second_listen = rendezvous_of_mpirun();
  try {
    options.second_token = users_token();  // which `cleave status` has
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the job itself needs no token file.
  }
  return options;
}

}  // namespace cleave
