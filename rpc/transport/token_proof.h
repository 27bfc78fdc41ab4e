#pragma once

#include <span>
#include <string>
#include <string_view>

namespace cleave {

// What proofs are made with. For a short token this is slow on purpose, as is each guess at it.
std::string key_of_token(const std::string& token);

// Shows each end of one connection that the other has the token, which stays where it is.
// docs/protocol.md lists the four messages.
class TokenProof {
 public:
  // A dialler proves the first key, and a listener takes any. They must outlive this.
  explicit TokenProof(std::span<const std::string> keys) : keys_(keys) {}

  // The first message. Whoever sends it is the dialler.
  std::string greet();
  // The next message, or none after the last. `binding` is the fingerprint of the listener's
  // certificate as this end has it, or empty without TLS. Throws what the dialler is to report,
  // after the listener's name.
  std::string answer(std::string_view message, std::string_view binding);
  [[nodiscard]] bool is_done() const { return awaits_ == Awaits::kNothing; }

 private:
  enum class Awaits { kGreeting, kChallenge, kDiallersProof, kListenersProof, kNothing };

  [[nodiscard]] std::string sign(const std::string& key, std::string_view role,
                                 std::string_view binding) const;

  std::span<const std::string> keys_;
  Awaits awaits_ = Awaits::kGreeting;
  std::string transcript_;  // the greeting and the challenge
};

}  // namespace cleave
