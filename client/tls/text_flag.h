#ifndef SHARDPLAN_CLIENT_TLS_TEXT_FLAG_H_
#define SHARDPLAN_CLIENT_TLS_TEXT_FLAG_H_

#include <optional>
#include <string>

#include "absl/strings/string_view.h"

namespace shardplan::tls {

// An abseil flag that tells `--flag=` from no flag, as its std::optional does
// not. An unset shell variable must not turn TLS off.
struct TextFlag {
  std::optional<std::string> text;
};

inline bool AbslParseFlag(absl::string_view text, TextFlag* flag,
                          std::string* /*error*/) {
  flag->text.emplace(text);
  return true;
}

inline std::string AbslUnparseFlag(const TextFlag& flag) {
  return flag.text.value_or("");
}

}  // namespace shardplan::tls

#endif  // SHARDPLAN_CLIENT_TLS_TEXT_FLAG_H_
