#include "rpc/transport/token_proof.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>

#include "framework/base/error.h"
#include "rpc/wire/limits.h"

namespace cleave {
namespace {

constexpr std::string_view kMark = "cleave";
constexpr int kBytes = 32;  // of a nonce, a proof and a stretched key

const unsigned char* bytes_of(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

// `fill` is a call of OpenSSL's, and says whether it succeeded.
std::string filled_by(const char* what, const auto& fill) {
  std::string bytes(kBytes, '\0');
  if (!fill(reinterpret_cast<unsigned char*>(bytes.data()))) fail("OpenSSL cannot make {}", what);
  return bytes;
}

std::string draw_nonce() {
  return filled_by("a nonce", [](unsigned char* out) { return RAND_bytes(out, kBytes) == 1; });
}

bool is_same(std::string_view a, std::string_view b) {
  return a.size() == b.size() && CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0;
}

}  // namespace

std::string key_of_token(const std::string& token) {
  constexpr size_t kLengthOfDrawnTokens = 32;
  if (token.size() >= kLengthOfDrawnTokens) return token;
  // 32 MiB, and about a tenth of a second.
  constexpr uint64_t kCost = 1U << 15U;
  constexpr uint64_t kBlockSize = 8;
  constexpr uint64_t kMostBytes = 64U << 20U;
  return filled_by("a key of the token", [&](unsigned char* out) {
    return EVP_PBE_scrypt(token.data(), token.size(), bytes_of(kMark), kMark.size(), kCost,
                          kBlockSize, 1, kMostBytes, out, kBytes) == 1;
  });
}

std::string TokenProof::sign(const std::string& key, std::string_view role,
                             std::string_view binding) const {
  const std::string text = fmt::format("{}{}{}", role, transcript_, binding);
  return filled_by("a proof", [&](unsigned char* out) {
    return HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()), bytes_of(text), text.size(),
                out, nullptr) != nullptr;
  });
}

std::string TokenProof::greet() {
  awaits_ = Awaits::kChallenge;
  return transcript_ = std::string(kMark) + draw_nonce();
}

// The dialler proves first, so a stranger who dials gets nothing to test guesses against.
std::string TokenProof::answer(std::string_view message, std::string_view binding) {
  if (awaits_ == Awaits::kGreeting) {
    if (message.size() != kMark.size() + kBytes || !message.starts_with(kMark)) {
      fail("speaks protocol version {}, but this process speaks another", kProtocolVersion);
    }
    std::string challenge = draw_nonce();
    transcript_ = std::string(message) + challenge;
    awaits_ = Awaits::kDiallersProof;
    return challenge;
  }
  if (awaits_ == Awaits::kDiallersProof) {
    for (const std::string& key : keys_) {
      if (!is_same(message, sign(key, "dialler", binding))) continue;
      awaits_ = Awaits::kNothing;
      return sign(key, "listener", binding);
    }
    fail("refused the token, so it serves another job (see CLEAVE_TOKEN)");
  }
  if (awaits_ == Awaits::kChallenge && message.size() == kBytes) {
    transcript_ += message;
    awaits_ = Awaits::kListenersProof;
    return sign(keys_.front(), "dialler", binding);
  }
  if (awaits_ != Awaits::kListenersProof ||
      !is_same(message, sign(keys_.front(), "listener", binding))) {
    fail("cannot prove that it has the token, so it is no pserver of this job");
  }
  awaits_ = Awaits::kNothing;
  return {};
}

}  // namespace cleave
