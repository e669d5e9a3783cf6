#include "client/cli/request_file.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "client/cli/json.h"
#include "client/cli/json_position.h"
#include "client/cli/slips.h"
#include "client/cli/terminal.h"
#include "core/base/status_macros.h"

namespace shardplan::cli {
namespace {

absl::StatusOr<std::string> ReadBytes(const std::string& path) {
  std::FILE* file = path == "-" ? stdin : std::fopen(path.c_str(), "rb");
  if (file == nullptr) {
    return absl::Status(errno == ENOENT ? absl::StatusCode::kNotFound
                                        : absl::StatusCode::kInvalidArgument,
                        std::strerror(errno));
  }
  const absl::Cleanup close = [file] { std::fclose(file); };
  std::string bytes;
  char buffer[1 << 16];
  while (const size_t count = std::fread(buffer, 1, sizeof buffer, file)) {
    bytes.append(buffer, count);
  }
  if (std::ferror(file))
    return absl::InvalidArgumentError(std::strerror(errno));
  return bytes;
}

// JSON starts with an ASCII character, so a wide encoding shows at once.
bool IsWideEncoding(absl::string_view bytes) {
  return absl::StartsWith(bytes, "\xff\xfe") ||
         absl::StartsWith(bytes, "\xfe\xff") ||
         absl::StrContains(bytes.substr(0, 2), '\0');
}

}  // namespace

absl::StatusOr<RequestFile> RequestFile::Read(const std::string& path,
                                              Dialect dialect) {
  const std::string name = path == "-" ? "<stdin>" : path;
  absl::StatusOr<std::string> bytes = ReadBytes(path);
  if (!bytes.ok()) return At(name, bytes.status());
  if (IsWideEncoding(*bytes)) {
    return At(name, absl::InvalidArgumentError(
                        "the text is UTF-16 or UTF-32; save it as UTF-8"));
  }
  if (dialect == Dialect::kPython) *bytes = QuoteNonFinite(*bytes);
  RequestFile file(name, *std::move(bytes));
  if (file.size() == 0) {
    return At(name, absl::InvalidArgumentError("holds no request"));
  }
  return file;
}

RequestFile::RequestFile(std::string name, std::string text)
    : name_(std::move(name)), text_(std::move(text)) {
  size_t number = 0;
  for (absl::string_view line : absl::StrSplit(text_, '\n')) {
    ++number;
    // Joining files leaves byte-order marks on later lines too.
    line = absl::StripPrefix(line, "\xef\xbb\xbf");
    line = absl::StripTrailingAsciiWhitespace(line);
    if (line.empty()) continue;
    const size_t offset = line.data() - text_.data();
    requests_.push_back({number, offset, line.size()});
  }
  // A request that spans lines neither starts nor ends with a line that is a
  // whole object. Trying both ends lets JSON Lines start with a broken one.
  if (requests_.size() > 1 && !IsJsonObject(Text(requests_.front())) &&
      !IsJsonObject(Text(requests_.back()))) {
    const size_t end = requests_.back().offset + requests_.back().bytes;
    requests_.resize(1);
    requests_[0].bytes = end - requests_[0].offset;
  }
}

absl::string_view RequestFile::Text(const Extent& extent) const {
  return absl::string_view(text_).substr(extent.offset, extent.bytes);
}

std::string RequestFile::Where(size_t index, size_t offset) const {
  const Extent& extent = requests_[index];
  if (offset == 0) return absl::StrCat(name_, ":", extent.line);
  const absl::string_view before = Text(extent).substr(0, offset);
  const size_t line =
      extent.line + std::count(before.begin(), before.end(), '\n');
  const size_t column = Columns(before.substr(before.rfind('\n') + 1)) + 1;
  return absl::StrCat(name_, ":", line, ":", column);
}

absl::Status RequestFile::Blame(size_t index, const absl::Status& error) const {
  const size_t offset = OffsetOfField(Text(requests_[index]), error.message());
  return At(Where(index, offset), error);
}

absl::Status RequestFile::Parse(size_t index,
                                google::protobuf::Message& request) const {
  const auto where = [&](size_t offset) { return Where(index, offset); };
  RETURN_IF_ERROR(ParseJson(Text(requests_[index]), where, request));
  const absl::Status slip = CheckSlips(request);
  return slip.ok() ? slip : Blame(index, slip);
}

absl::Status RequestFile::ParseOnly(google::protobuf::Message& request) const {
  RETURN_IF_ERROR(Parse(0, request));
  if (size() == 1) return absl::OkStatus();
  return At(Where(1), absl::InvalidArgumentError(
                          "expected the end: this command takes one request"));
}

Blamer BlameArguments(std::string arguments) {
  return std::bind_front(At, std::move(arguments));
}

absl::StatusOr<Blamer> ReadOneRequest(const std::string& path,
                                      google::protobuf::Message& request) {
  ASSIGN_OR_RETURN(RequestFile file, RequestFile::Read(path));
  RETURN_IF_ERROR(file.ParseOnly(request));
  return std::bind_front(&RequestFile::Blame, std::move(file), 0);
}

absl::StatusOr<Blamer> ReadWithoutMesh(absl::string_view command,
                                       absl::Span<const std::string> arguments,
                                       google::protobuf::Message& request) {
  if (arguments.size() != 1) {
    return absl::InvalidArgumentError(
        absl::StrCat("without --mesh, ", command,
                     " takes one FILE; see `shardplan ", command, " --help`"));
  }
  absl::StatusOr<Blamer> blame = ReadOneRequest(arguments[0], request);
  if (!absl::IsNotFound(blame.status())) return blame;
  return At(absl::StrCat("without --mesh, ", command, " reads a file"),
            blame.status());
}

}  // namespace shardplan::cli
