#ifndef SHARDPLAN_SERVER_CODEC_SHA256_H_
#define SHARDPLAN_SERVER_CODEC_SHA256_H_

#include <openssl/evp.h>
#include <openssl/sha.h>

#include <cstdlib>
#include <memory>
#include <string>

#include "absl/types/span.h"

namespace shardplan::server {

// The digest of `pieces` put end to end.
inline std::string Sha256(absl::Span<const std::string> pieces) {
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(
      EVP_MD_CTX_new(), EVP_MD_CTX_free);
  EVP_DigestInit(context.get(), EVP_sha256());
  for (const std::string& piece : pieces) {
    EVP_DigestUpdate(context.get(), piece.data(), piece.size());
  }
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  // Were the failure ignored, all requests would have one digest and one plan.
  if (EVP_DigestFinal(context.get(),
                      reinterpret_cast<unsigned char*>(digest.data()),
                      nullptr) != 1) {
    std::abort();
  }
  return digest;
}

inline std::string Sha256(const std::string& bytes) {
  return Sha256(absl::MakeConstSpan(&bytes, 1));
}

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CODEC_SHA256_H_
