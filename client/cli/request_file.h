// Files of JSON requests: one in any layout, or many as JSON Lines.
#ifndef SHARDPLAN_CLIENT_CLI_REQUEST_FILE_H_
#define SHARDPLAN_CLIENT_CLI_REQUEST_FILE_H_

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "google/protobuf/message.h"

namespace shardplan::cli {

class RequestFile {
 public:
  // Python's json module also writes Infinity and NaN.
  enum class Dialect : uint8_t { kProtobuf, kPython };

  // Reads `path`, or standard input for "-". It is UTF-8, with or without a
  // byte-order mark, and holds at least one request.
  static absl::StatusOr<RequestFile> Read(const std::string& path,
                                          Dialect dialect = Dialect::kProtobuf);

  size_t size() const { return requests_.size(); }

  // "FILE:LINE" of the start of a request, or "FILE:LINE:COLUMN" of a later
  // byte of it.
  std::string Where(size_t index, size_t offset = 0) const;

  // `error` about a request, after the place of the field that it names.
  absl::Status Blame(size_t index, const absl::Status& error) const;

  // An error starts with its place.
  absl::Status Parse(size_t index, google::protobuf::Message& request) const;

  // Likewise for a file that must hold just one.
  absl::Status ParseOnly(google::protobuf::Message& request) const;

 private:
  struct Extent {
    size_t line;
    size_t offset;
    size_t bytes;
  };

  RequestFile(std::string name, std::string text);

  absl::string_view Text(const Extent& extent) const;

  std::string name_;
  std::string text_;
  std::vector<Extent> requests_;
};

// Puts where a request came from before an error about it.
using Blamer = std::function<absl::Status(const absl::Status& error)>;

// For a request that came from `arguments`.
Blamer BlameArguments(std::string arguments);

// Reads a file of exactly one request.
absl::StatusOr<Blamer> ReadOneRequest(const std::string& path,
                                      google::protobuf::Message& request);

// For a `command` whose arguments are tensors with --mesh, and else one such
// file.
absl::StatusOr<Blamer> ReadWithoutMesh(absl::string_view command,
                                       absl::Span<const std::string> arguments,
                                       google::protobuf::Message& request);

}  // namespace shardplan::cli

#endif  // SHARDPLAN_CLIENT_CLI_REQUEST_FILE_H_
