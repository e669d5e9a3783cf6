// Finds places in JSON text, since Protobuf's parser keeps none.
#ifndef SHARDPLAN_CLIENT_CLI_JSON_POSITION_H_
#define SHARDPLAN_CLIENT_CLI_JSON_POSITION_H_

#include <cstddef>
#include <optional>
#include <string>

#include "absl/strings/string_view.h"

namespace shardplan::cli {

// The byte offset of the field whose path starts `error`, as in
// "inputs[1].shape: got ...", or else of the nearest field around it. It is 0
// if there is none, or if `text` is a single line.
size_t OffsetOfField(absl::string_view text, absl::string_view error);

// That of the first key that its object already has, or else 0.
size_t OffsetOfRepeatedKey(absl::string_view text);

// That of the first list that lies within `depth` others.
std::optional<size_t> OffsetOfDeepList(absl::string_view text, int depth);

// `text` with the strings "inf", "-inf" and "nan" for the bare words that
// Python's json module writes in their place. Every line stays where it is.
std::string QuoteNonFinite(absl::string_view text);

}  // namespace shardplan::cli

#endif  // SHARDPLAN_CLIENT_CLI_JSON_POSITION_H_
