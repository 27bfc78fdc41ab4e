#include "engine/job/networks.h"

#include <pwd.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <fstream>
#include <random>
#include <sstream>
#include <thread>

#include "engine/job/task.h"
#include "framework/base/error.h"
#include "framework/runtime/interrupt.h"
#include "rpc/transport/address.h"
#include "rpc/transport/socket_network.h"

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

// Reads the cluster's certificates, and finds its token. The user's token file is made on first
// use, with mode 0600, in $XDG_CONFIG_HOME/cleave or ~/.config/cleave.
NetworkOptions network_options_of(const Cluster& cluster) {
  constexpr size_t kMaxTokenBytes = 1024;
  NetworkOptions options{.token = cluster.token.empty() ? users_token() : cluster.token,
                         .encrypt = cluster.encrypt,
                         .certificate = read_text(cluster.tls_cert, "the TLS certificate"),
                         .key = read_text(cluster.tls_key, "the TLS key"),
                         .authority = read_text(cluster.tls_ca, "the TLS authority"),
                         .dead = cluster.dead_seconds,
                         .shared_memory = cluster.shared_memory};
  if (options.token.size() > kMaxTokenBytes) fail("a token has at most {} bytes", kMaxTokenBytes);
  return options;
}

// The same, with what a pserver adds in a job that mpirun spreads over hosts.
NetworkOptions network_options_of_pserver(const Cluster& cluster, bool is_rendezvous) {
  NetworkOptions options = network_options_of(cluster);
  if (options.token != secret_of_mpirun()) return options;
  if (is_rendezvous) options.second_listen = rendezvous_of_mpirun();
  try {
    options.second_token = users_token();  // which `cleave status` has
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the job itself needs no token file.
  }
  return options;
}

// On Kubernetes a host's name exists only once its process has been placed.
Address await_rendezvous(const PserverOptions& options) {
  constexpr std::chrono::duration<Seconds> kPause(5 * kTick);
  const Address address = Address::parse(options.rendezvous);
  const auto began = std::chrono::steady_clock::now();
  for (Seconds report_at = 0;; std::this_thread::sleep_for(kPause)) {
    try {
      std::ignore = address.resolved();
      return address;
    } catch (const Error& error) {
      const std::chrono::duration<Seconds> waited = std::chrono::steady_clock::now() - began;
      if (waited.count() >= options.limits.timeout) {
        fail("pserver {} gave up on the rendezvous after {:g} s: {}", options.index,
             options.limits.timeout, error.what());
      }
      if (waited.count() >= report_at) {
        report_at = waited.count() + options.limits.stall;
        log_line(LogLevel::kWarning,
                 fmt::format("pserver {} has waited {:.0f} s for the rendezvous: {}", options.index,
                             waited.count(), error.what()));
      }
    }
    check_interrupt();
  }
}

std::string own_host(const PserverOptions& options) {
  const Address rendezvous = await_rendezvous(options);
  return rendezvous.is_own_name_on_loopback() ? rendezvous.host : rendezvous.own_host_towards();
}

Address choose_address(const std::string& listen, const PserverOptions& options) {
  if (!listen.empty()) return Address::parse(listen);
  if (options.rendezvous.empty()) return {"127.0.0.1", 0};
  return options.is_coordinator() ? await_rendezvous(options) : Address{own_host(options), 0};
}

void announce(const std::string& pserver, const NetworkOptions& grpc) {
  constexpr size_t kShortestSafeToken = 16;
  log_line(LogLevel::kInfo,
           fmt::format(
               "{} listens beyond loopback {}", pserver,
               grpc.encrypt.value_or(true) ? "with TLS" : "without TLS, as CLEAVE_ENCRYPT=0 asks"));
  for (const std::string& token : {grpc.token, grpc.second_token}) {
    if (token.empty() || token.size() >= kShortestSafeToken) continue;
    log_line(LogLevel::kWarning,
             fmt::format("warning: {} has a token of under {} characters, which others could "
                         "guess; unset CLEAVE_TOKEN, or draw one with `openssl rand -hex 16`",
                         pserver, kShortestSafeToken));
  }
}

}  // namespace

std::unique_ptr<RealNetwork> make_dialling_network(const Cluster& cluster) {
  return make_socket_network(network_options_of(cluster));
}

std::unique_ptr<RealNetwork> listen_as_pserver(const std::string& listen, const Cluster& cluster,
                                               PserverOptions& options) {
  options.limits = limits_of(cluster);
  // A name stays a name, since a certificate may be made out to it.
  Address known_as = choose_address(listen, options);
  NetworkOptions grpc =
      network_options_of_pserver(cluster, options.is_coordinator() && !options.rendezvous.empty());
  // To decode and decrypt takes about half as long as the rest of an exchange.
  grpc.readers = std::max(options.threads / 2, 1);
  grpc.listen = known_as.for_listening().text();
  std::unique_ptr<RealNetwork> network = make_socket_network(grpc);
  const Address bound = Address::parse(network->address());
  known_as.port = bound.port;
  if (known_as.is_wildcard() && !options.rendezvous.empty()) {
    known_as.host =
        options.is_coordinator() ? Address::parse(options.rendezvous).host : own_host(options);
  }
  options.address = known_as.text();
  if (options.is_coordinator()) options.rendezvous.clear();
  if (!bound.is_loopback()) announce(options.name(options.knows_place()), grpc);
  return network;
}

}  // namespace cleave
