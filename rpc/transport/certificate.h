#pragma once

#include <string>
#include <string_view>

// All arguments and results are PEM text, unless they say otherwise.
namespace cleave {

inline constexpr const char* kNameInDrawnCertificates = "cleave";

struct Identity {
  std::string certificate;
  std::string key;
};

// A new key, and a certificate that only this key has signed.
Identity draw_identity();

// Throws unless TLS can use them, and they belong together.
void check_identity(const Identity& identity);

// The bytes of the first certificate's SHA-256. Throws, naming `what`, if there is none.
std::string fingerprint_of(std::string_view certificates, const char* what);

}  // namespace cleave
