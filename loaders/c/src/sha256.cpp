#include "sha256.h"

#include <mbedtls/md.h>

#include <array>
#include <new>

namespace trainexport {

std::string sha256(const std::vector<std::string_view>& parts) {
  mbedtls_md_context_t context;
  mbedtls_md_init(&context);
  bool done = mbedtls_md_setup(&context, mbedtls_md_info_from_type(MBEDTLS_MD_SHA256), 0) == 0 &&
              mbedtls_md_starts(&context) == 0;
  for (const std::string_view part : parts) {
    done = done && mbedtls_md_update(&context, reinterpret_cast<const unsigned char*>(part.data()), part.size()) == 0;
  }
  std::array<unsigned char, 32> digest{};
  done = done && mbedtls_md_finish(&context, digest.data()) == 0;
  mbedtls_md_free(&context);
  if (!done) throw std::bad_alloc();

  std::string text;
  for (const unsigned char byte : digest) text += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
  return text;
}

}  // namespace trainexport
